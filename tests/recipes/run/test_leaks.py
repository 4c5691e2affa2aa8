"""The files that people share give away no image, name, label or secret."""

import hashlib
import json
import os
import shutil
import stat
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.loggers import Logger
from PIL import Image
from safetensors.torch import load_file
from torch import nn

from recipes.evaluate import evaluate
from recipes.export import export
from recipes.fit import fit
from recipes.support.secrets import WITHHELD, without_secrets
from tests.images import blocks, run, tiny
from tests.processes import ROOT
from toolkit.errors import BadValue

ENCODER = ROOT / "tests/released/0.1.0/encoder"
COUNT, SECRET = 53, "made-up-4711"
PRIVATE = {"config.yaml", "pictures.html"}


class Tracker(Logger):
    name, version, keys = "tracker", "0", []

    def __init__(self, account: str = ""):
        super().__init__()
        self.keys.append(account)

    def log_metrics(self, *_, **__):
        pass

    def log_hyperparams(self, *_, **__):
        pass


class Notifier(Callback):
    def __init__(self, hook: str = "", every: int = 1):
        self.hook = hook


class Net(nn.Sequential):
    def __init__(self, token: str = ""):
        super().__init__(nn.Conv2d(3, 8, 3, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def spec(kind, **arguments):
    return {"class_path": f"{__name__}.{kind.__name__}", "init_args": arguments}


def write_cases(labels=None):
    """A table, with a row that lacks its image and an image that lacks its row."""
    Path("scans").mkdir(exist_ok=True)
    for number in range(COUNT + 1):
        blocks(number).save(f"scans/planted_{number}.png")
    labels = labels or [("healthy", "ill")[number % 2] for number in range(COUNT)]
    rows = [f"planted_{number}.png,{label}" for number, label in enumerate(labels)]
    Path("labels.csv").write_text("\n".join(["path,label", *rows, "planted_lost.png,ill"]))


def digest_of(path):
    values = np.asarray(Image.open(path))
    content = values.tobytes() + ascii(str(values.shape)).encode()
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), signed=True)


def lists_in(content, path=""):
    """Every tensor that is no part of a model or its optimizer, by its place."""
    if isinstance(content, torch.Tensor):
        yield path, content
    elif isinstance(content, dict | list | tuple):
        items = content.items() if isinstance(content, dict) else enumerate(content)
        for key, value in items:
            if key == "state_dict" and not path:
                yield from lists_in(value._metadata[""], "metadata")
            elif key != "optimizer_states":
                yield from lists_in(value, f"{path}.{key}".lstrip("."))


def lists_of(file):
    if file.suffix == ".ckpt":
        return dict(lists_in(torch.load(file, weights_only=True)))
    return load_file(file) if file.name == "trained_on.safetensors" else {}


def short_run(*more, **sections):
    data = {"root": "scans", "labels": "labels.csv", "image_size": 16, "batch_size": 8}
    trainer = {"max_epochs": 1, "enable_progress_bar": False, "accelerator": "cpu"}
    sections["trainer"] = trainer | sections.get("trainer", {})
    return fit(["--config=finetune", *more], data=data | {"num_workers": 0}, **sections)


@pytest.mark.filterwarnings("ignore")
def test_what_each_file_holds_of_an_image():
    write_cases()
    extras = {"logger": spec(Tracker, account=SECRET), "callbacks": [spec(Notifier, hook=SECRET)]}
    model = {"pretrained": str(ENCODER)}
    short_run("--run_dir=run", "--tensorboard=true", model=model, trainer=extras)
    export("run/last.ckpt", "export")
    evaluate(ENCODER, "scans", labels="labels.csv", save="classifier")

    files = [f for top in ("run", "export", "classifier") for f in Path(top).rglob("*")]
    parts = ("backbone", "classifier")
    learnt = {f"{at}.trained_on.{part}.digests" for at in ("encoder", "metadata") for part in parts}
    split = {f"ImageData.split.{name}" for name in ("digests", "validates", "copies")}
    held = {str(file): lists_of(file) for file in files}
    assert {name.partition(".out.")[0]: set(lists) for name, lists in held.items()} == {
        "run/last.ckpt": learnt | split,
        "run/best.ckpt": learnt,
        "export/trained_on.safetensors": set(parts),
        "classifier/trained_on.safetensors": {"classifier"},
        **{f"run/{name}": set() for name in (*PRIVATE, "report.html", "metrics.csv", ".finished")},
        **{f"run/{name}": set() for name in ("hparams.yaml", "events")},
        **{
            f"{top}/{name}": set()
            for top in ("export", "classifier")
            for name in ("config.json", "model.safetensors")
        },
    }

    in_order = [digest_of(f"scans/planted_{number}.png") for number in range(COUNT)]
    for lists in held.values():
        for name, values in lists.items():
            if name.endswith(("validates", "copies")):  # a side, and the number of a set
                assert values.shape == (COUNT,) and 0 <= values.min() <= values.max() <= COUNT
            elif name.endswith("split.digests"):
                assert sorted(values.tolist()) == sorted(in_order)
            else:
                assert values.tolist() == sorted(set(values.tolist()) & set(in_order)) != []

    checksums = [zlib.crc32(f"planted_{n}.png".encode()).to_bytes(4, "little") for n in range(9)]
    for file in files:
        content = file.read_bytes()
        assert b"planted" not in content and not all(one in content for one in checksums)
        assert (SECRET.encode() in content) == (file.name == "config.yaml")
        if file.name in PRIVATE:
            assert stat.S_IMODE(file.stat().st_mode) == 0o600
    # Its pictures are charts, which this test leaves empty.
    assert "base64,i" not in Path("run/report.html").read_text()
    assert "base64,i" in Path("run/pictures.html").read_text()


@pytest.mark.usefixtures("no_report")
def test_the_order_of_a_checkpoints_digests_does_not_tell_their_classes():
    for number in range(200):
        (folder := Path("d", "ab"[number % 2])).mkdir(parents=True, exist_ok=True)
        blocks(number).save(folder / f"{number}.png")
    classes = {digest_of(path): path.parent.name for path in Path("d").glob("*/*")}
    run(tiny("d", "--run_dir=run", "--trainer.max_steps=1"))
    stored = lists_of(Path("run/last.ckpt"))["ImageData.split.digests"].tolist()
    labels = np.array([classes[digest] for digest in stored])
    assert 0.35 < np.mean(labels[1:] == labels[:-1]) < 0.65


@pytest.mark.usefixtures("no_report")
@pytest.mark.filterwarnings("ignore")
def test_a_resume_finds_the_secrets_in_the_config_or_says_what_it_lacks():
    write_cases()
    longer = {"max_epochs": 2, "enable_progress_bar": False}
    extras = {"logger": spec(Tracker, account=SECRET), "callbacks": [spec(Notifier, hook=SECRET)]}
    short_run("--run_dir=run", model={"pretrained": str(ENCODER)}, trainer=extras)
    for config in (None, "finetune"):
        Tracker.keys.clear()
        fit(config, ckpt_path="run/last.ckpt", trainer=longer)
        assert Tracker.keys == [SECRET]

    shutil.copy("run/last.ckpt", "alone.ckpt")
    with pytest.raises(BadValue, match=r"does not keep the texts in trainer\.callbacks"):
        fit(ckpt_path="alone.ckpt", trainer=longer)
    with pytest.warns(UserWarning, match="goes on without a logger"):
        done = fit(ckpt_path="alone.ckpt", trainer=longer | {"callbacks": [spec(Notifier)]})
    assert done.checkpoint.exists() and Tracker.keys == [SECRET]


@pytest.mark.usefixtures("no_report")
def test_a_backbones_token_is_in_no_checkpoint_and_no_export(images):
    own = f"--model.backbone={__name__}.Net", f"--model.backbone_args={{token: {SECRET}}}"
    run(tiny(images, *own, "--run_dir=run"))
    export("run/last.ckpt", "export")
    for file in [*Path("run").glob("*.ckpt"), *Path("export").iterdir()]:
        assert SECRET.encode() not in file.read_bytes()
    assert run(["--run_dir=run", "--trainer.max_epochs=2"]).trainer.current_epoch == 2


@pytest.mark.parametrize(
    ("kind", "text", "is_kept"),
    [
        ("lightning.pytorch.callbacks.EarlyStopping", "val/knn_top1", True),
        ("lightning.pytorch.loggers.CSVLogger", "logs", True),
        ("lightning.pytorch.loggers.TensorBoardLogger", "s3://me:pass@bucket/logs", False),
        ("lightning.pytorch.loggers.CometLogger", "anything", False),
        ("lightning.pytorch.loggers.wandb.WandbLogger", "anything", False),
        ("mine.Callback", "anything", False),
    ],
)
def test_which_texts_are_withheld(kind, text, is_kept):
    def settings(value):
        arguments = {"init_args": {"a": value, "n": 3}, "dict_kwargs": {"b": [{"c": value}]}}
        return {"trainer": {"logger": [{"class_path": kind, **arguments}], "precision": "32"}}

    assert without_secrets(settings(text)) == settings(text if is_kept else WITHHELD)


def test_a_transformers_tokens_are_no_secrets():
    arguments = {"token": "cls", "pool_token": "the_first_register", "class_token": True}
    assert without_secrets({"args": arguments | {"hf_token": "x"}}, False) == {"args": arguments}


@pytest.mark.filterwarnings("ignore")
def test_an_error_leaves_no_name_in_the_report():
    class Fails(Callback):
        def on_train_batch_end(self, *_):
            raise OSError(f"planted_1.png, with the key {SECRET}")

    write_cases()
    with pytest.raises(OSError, match="planted"):
        model = {"pretrained": str(ENCODER)}
        short_run("--run_dir=run", model=model, trainer={"callbacks": [Fails()]})
    page = Path("run/report.html").read_text()
    assert "interrupted by OSError" in page and "planted" not in page and SECRET not in page


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("existed", [False, True])
def test_a_cache_folder_that_we_make_is_private(images, existed):
    folder = Path("c/layerwise-cache")
    before = os.umask(0o022)
    try:
        if existed:  # as one does to share it
            folder.mkdir(parents=True)
        run(tiny(images, "--data.cache_dir=c"))
    finally:
        os.umask(before)
    assert list(folder.glob("*.pack"))
    assert stat.S_IMODE(folder.stat().st_mode) == (0o755 if existed else 0o700)


def test_a_saved_classifier_lists_its_images_the_same_whatever_their_labels():
    for name, shift in (("one", 0), ("other", 1)):
        write_cases([("healthy", "ill")[(number + shift) % 3 > 0] for number in range(COUNT)])
        with pytest.warns(UserWarning, match="missing"):
            evaluate(ENCODER, "scans", labels="labels.csv", save=name)
    one, other = (json.loads(Path(name, "config.json").read_text()) for name in ("one", "other"))
    assert one["trained_on"] == other["trained_on"]
