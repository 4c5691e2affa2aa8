"""predict, and how it and embed go on after a kill."""

import csv
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision.transforms.functional import normalize, to_tensor

from recipes.augment import MEAN, STD
from recipes.cli import main
from recipes.downstream.exporting import write_export
from recipes.embed import embed
from recipes.encoder import Encoder
from recipes.evaluate import evaluate
from recipes.predict import predict
from recipes.support.csv_text import as_text
from recipes.support.outputs import claim_export
from tests.images import (
    DAMAGE,
    folder_of,
    packs,
    run,
    run_on_random_weights,
    tiny,
    write_classes,
    write_image,
)
from tests.processes import ROOT, Forked
from toolkit.errors import BadValue

pytestmark = pytest.mark.usefixtures("no_report")
ENCODER = ROOT / "tests/released/0.1.0/encoder"


@pytest.fixture(scope="module")
def classifier(images, tmp_path_factory):
    evaluate(ENCODER, images, save=(folder := tmp_path_factory.mktemp("classifier")))
    return str(folder)


def rows_of(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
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


@pytest.mark.parametrize("name", ["=1+1", "+1+1", "-x", "-1-A1", "@a", "\t=1", " =1"])
def test_what_a_spreadsheet_would_run_gets_an_apostrophe(name):
    assert as_text(name) == f"'{name}"


@pytest.mark.parametrize("name", ["cat", "00", "3-9", "-1", "+1.5", "1e5", "a=b", "'a", "007.jpg"])
def test_other_names_stay(name):
    assert as_text(name) == name


def test_odd_names_come_back_from_the_csv():
    for name, colour in {"=cmd|x": "red", 'a,"b";\nc': "green", "café": "blue"}.items():
        (write_classes("d", 4, [colour]) / colour).rename(Path("d", name))
    evaluate(ENCODER, "d", save="model")
    Path("d/broken.png").touch()
    with pytest.warns(UserWarning, match="skipped an image"):
        predict("model", "d", "out.csv")
    assert Path("out.csv").read_bytes().startswith(b"path,class,probability\r\n")
    assert {(Path(row["path"]).parent.name, row["class"]) for row in rows_of("out.csv")} == {
        ("=cmd|x", "'=cmd|x"),
        ('a,"b";\nc', 'a,"b"; c'),
        ("café", "café"),
    }


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such names")
def test_names_that_are_not_utf_8_stop_no_command():
    odd = os.fsdecode(b"caf\xe9")
    (write_classes(odd, 4) / "red").rename(Path(odd, odd))
    Path("link").symlink_to(odd)
    with pytest.raises(BadValue, match="which is not UTF-8: rename it"):
        run(tiny(odd))
    fit = ["fit", *tiny("link"), "--run_dir=run"]
    commands = [fit, ["evaluate", "run/last.ckpt", odd, f"--save={odd}-model"]]
    commands += [
        ["predict", f"{odd}-model", odd, f"{odd}.csv"],
        ["embed", f"{odd}-model", odd, odd * 2],
    ]
    for command in commands:
        Forked("-m", "recipes.cli", *command).output()
    assert ("caf\\udce9/caf\\udce9/0.png", "caf\\udce9") in {
        (row["path"], row["class"]) for row in rows_of(f"{odd}.csv")
    }


def test_logits_that_overflow_are_an_error(classifier, images):
    encoder = Encoder.load(classifier)
    encoder.classifier.weight.fill_(3e38)
    with claim_export("huge") as output:
        write_export(output, encoder)
    with pytest.raises(BadValue, match="NaN or infinity"):
        predict("huge", images, "out.csv")
    assert [path.name for path in Path().iterdir()] == ["huge"]


def test_a_small_set_may_have_a_bad_file_but_not_only_those():
    write_classes("d", 3)
    Path("d/red/0.png").write_bytes(b"")
    Path("bad").mkdir()
    Path("bad/0.png").touch()
    with pytest.warns(UserWarning, match="skipped an image"):
        embed(ENCODER, "d", "a.npz")
        with pytest.raises(BadValue, match="none of the images can be read"):
            embed(ENCODER, "bad", "b.npz")
    assert len(features("a.npz")) == 8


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
    (progress,) = packs("out")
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


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("when", ["between runs", "in mid-run"])
def test_damaged_progress_is_made_again(damage, when, images):
    spoilt = []

    def spoil(*_):
        if counted.images >= 16 and not spoilt:
            spoilt.extend(map(DAMAGE[damage], packs("out")))

    if when == "between runs":
        with Counting(limit=14) as counted:
            embed(ENCODER, images, "out/a.npz", batch_size=4)
        spoil()
    with Counting() as counted, nn.modules.module.register_module_forward_hook(spoil):
        embed(ENCODER, images, "out/a.npz", batch_size=4)
    assert spoilt
    embed(ENCODER, images, "fresh.npz", batch_size=4)
    ours, fresh = np.load("out/a.npz"), np.load("fresh.npz")
    assert list(ours["paths"]) == list(fresh["paths"]) and len(list(Path("out").iterdir())) == 1
    np.testing.assert_allclose(ours["features"], fresh["features"], atol=1e-5)


def test_a_backbone_with_the_same_weights_and_other_code_starts_anew(images):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.pool = nn.Conv2d(3, 4, 3), torch.mean

        def forward(self, pixels):
            return self.pool(self.stem(pixels), (2, 3))

    torch.save((net := Net()).state_dict(), "w.pth")
    with Counting(limit=20):
        embed("w.pth", images, "a.npz", batch_size=4, backbone=net, image_size=16)
    assert packs(".")
    net.pool = torch.amax
    for name in ("a.npz", "fresh.npz"):
        embed("w.pth", images, name, batch_size=4, backbone=net, image_size=16)
    assert features("a.npz") == features("fresh.npz")
