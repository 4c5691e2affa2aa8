"""predict, and how it and embed go on after a kill."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision.transforms.functional import normalize, to_tensor

from recipes.augment import MEAN, STD
from recipes.cli import main
from recipes.embed import embed
from recipes.evaluate import evaluate
from recipes.inference.rows import RowFile
from recipes.predict import as_text, predict
from tests.images import folder_of, run_on_random_weights, tiny, write_classes, write_image
from tests.processes import ROOT, Forked
from toolkit.errors import BadValue

pytestmark = pytest.mark.usefixtures("no_report")
ENCODER = ROOT / "tests/released/0.1.0/encoder"


@pytest.fixture(scope="module")
def classifier(images, tmp_path_factory):
    evaluate(ENCODER, images, save=(folder := tmp_path_factory.mktemp("classifier")))
    return str(folder)


def rows_of(path):
    with Path(path).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("config", ["cifar10/finetune", "cifar10/linear", "quickstart"])
@pytest.mark.slow
def test_a_run_predicts_as_its_own_classifier_does(config, images):
    words = tiny(images, "--model.backbone=resnet_mini", "--data.image_size=20", config=config)
    cli = run_on_random_weights(words)
    main(["predict", f"{folder_of(cli)}/last.ckpt", str(images / "val"), "out.csv"])
    rows, method = rows_of("out.csv"), cli.model.eval()
    pixels = torch.stack([to_tensor(Image.open(row["path"])) for row in rows])
    best = method.classifier(method(normalize(pixels, MEAN, STD))).softmax(1).max(1)
    assert len(rows) == 9 and list(rows[0]) == ["path", "class", "probability"]
    assert [row["class"] for row in rows] == [method.classes[number] for number in best.indices]
    assert [float(row["probability"]) for row in rows] == pytest.approx(best.values.tolist(), 1e-4)


def test_an_encoder_alone_is_told_how_to_get_a_classifier(images):
    with pytest.raises(BadValue, match=r"layerwise evaluate .* --save"):
        predict(ENCODER, images, "out.csv")


@pytest.mark.parametrize(
    "name", ["=1+1", "+1", "-x", "@a", "\t=1", " =1", "007", "1e5", "1.10", "3-4", "1" * 16, "'a"]
)
def test_what_a_spreadsheet_would_change_gets_an_apostrophe(name):
    assert as_text(name) == f"'{name}"


@pytest.mark.parametrize("name", ["cat", "0", "17", "007.jpg", "a=b", "1e5/x.png", "3d"])
def test_other_names_stay(name):
    assert as_text(name) == name


def test_odd_names_come_back_from_the_csv():
    for name, colour in {"=cmd|x": "red", 'a,"b";\nc': "green", "café": "blue"}.items():
        (write_classes("d", 4, [colour]) / colour).rename(Path("d", name))
    evaluate(ENCODER, "d", save="model")
    Path("d/broken.png").touch()
    with pytest.warns(UserWarning, match="skipped an image"):
        predict("model", "d", "out.csv")
    assert Path("out.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    assert {(Path(row["path"]).parent.name, row["class"]) for row in rows_of("out.csv")} == {
        ("=cmd|x", "'=cmd|x"),
        ('a,"b";\nc', 'a,"b";\nc'),
        ("café", "café"),
    }


class Counting:
    """How many images have gone through a stem. It can fail after some, as a kill would."""

    def __init__(self, limit=None):
        self.images, self.limit = 0, limit

    def __call__(self, layer, inputs):
        if isinstance(layer, nn.Conv2d) and layer.in_channels == 3 and inputs[0].any():
            self.images += len(inputs[0])
            if self.limit and self.images > self.limit:
                raise KeyboardInterrupt

    def __enter__(self):
        self.hook = nn.modules.module.register_module_forward_pre_hook(self)
        return self

    def __exit__(self, kind, *_):
        self.hook.remove()
        return kind is KeyboardInterrupt


KILLED = """
import os, signal, sys
from torch import nn
from recipes.cli import main
batches = []
def kill(layer, inputs):
    if getattr(layer, "in_channels", 0) == 3 and len(inputs[0]) == 4:
        batches.append(0)
        if len(batches) == 4:
            os.kill(os.getpid(), signal.SIGKILL)
nn.modules.module.register_module_forward_pre_hook(kill)
main(sys.argv[1:])
"""


@pytest.mark.parametrize(("command", "suffix"), [("predict", "csv"), ("embed", "npz")])
@pytest.mark.slow
def test_the_same_command_goes_on_after_a_kill(command, suffix, classifier, images):
    words = [command, classifier, str(images), "--batch_size=4"]
    killed = Forked("-c", KILLED, *words, f"out/a.{suffix}")
    assert killed.wait() == -9 and not Path(f"out/a.{suffix}").exists()
    (progress,) = Path("out").glob(".*.rows")
    with progress.open("ab") as file:
        file.write(b"torn")
    with Counting() as counted:
        main([*words, f"out/a.{suffix}"])
    assert counted.images == 33 - 12
    assert [path.name for path in Path("out").iterdir()] == [f"a.{suffix}"]
    main([*words, f"whole.{suffix}"])
    assert Path(f"out/a.{suffix}").read_bytes() == Path(f"whole.{suffix}").read_bytes()


def features(path):
    with np.load(path) as saved:
        return dict(zip(saved["paths"], map(tuple, saved["features"].round(4)), strict=True))


@pytest.mark.parametrize(("settings", "anew"), [({}, 12 - 8 + 2), ({"image_size": 16}, 13)])
def test_nothing_stale_is_taken_over(settings, anew):
    write_classes("d", 4)
    with Counting(limit=8):
        embed(ENCODER, "d", "out/a.npz", batch_size=1)
    write_image("d/blue/0.png", seed=50)
    write_image("d/a.png", seed=51)
    with Counting() as counted:
        embed(ENCODER, "d", "out/a.npz", batch_size=1, **settings)
    embed(ENCODER, "d", "fresh.npz", batch_size=1, **settings)
    assert counted.images == anew and features("out/a.npz") == features("fresh.npz")
    assert len(list(Path("out").iterdir())) == 1


def test_a_dataset_without_paths_goes_on_too():
    data = torch.utils.data.TensorDataset(torch.randint(256, (10, 3, 20, 20), dtype=torch.uint8))
    with Counting(limit=6):
        embed(ENCODER, data, "a.npz", batch_size=2)
    with Counting() as counted:
        embed(ENCODER, data, "a.npz", batch_size=2)
    embed(ENCODER, data, "fresh.npz", batch_size=2)
    assert counted.images == 4 and features("a.npz") == features("fresh.npz")


def test_a_damaged_row_counts_as_absent():
    file, keys = RowFile(Path("a.rows"), 2), np.array([9, 3, 5], np.uint64)
    file.append(keys, values := np.arange(6, dtype=np.float32).reshape(3, 2))
    content = bytearray(file.path.read_bytes())
    content[file.record.itemsize + 9] ^= 1
    file.path.write_bytes(content + bytes(file.record.itemsize + 3))  # as a power cut leaves it
    assert file.index().find(keys).tolist() == [0, -1, 2]
    file.append(keys[1:2], values[1:2])
    assert np.array_equal(file.read(file.index().find(keys)), values)
