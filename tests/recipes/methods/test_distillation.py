"""Distillation, its cache, and what stays out of its checkpoints."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
import transformers as hf
from lightning.pytorch import Callback
from PIL import Image
from torch.nn.functional import interpolate, mse_loss

from recipes.augment import MEAN, STD
from recipes.evaluate import evaluate
from recipes.export import export
from recipes.fit import fit
from recipes.methods import Distillation
from tests.images import (
    DAMAGE,
    cached_count,
    folder_of,
    names,
    packs,
    run,
    tiny,
    write_bands,
    write_clothes,
    write_image,
)
from tests.pretrained import DINOV2, VIT
from tests.processes import ROOT, Forked, on_two_ranks
from toolkit.errors import BadValue

pytestmark = pytest.mark.usefixtures("hub")
TEACHER = ROOT / "tests/released/0.1.0/encoder"
SMALL = ["--model.backbone=resnet_mini", "--data.image_size=20", "--data.num_workers=0"]
UNCHANGED = "--data.views=[{crop_scale: [1.0, 1.0], flip: 0.0, jitter_probability: 0.0}]"


def distil(root, *more):
    return tiny(root, *SMALL, "--model.teacher_cache=cache", *more, config="distil")


@torch.no_grad()
def dinos_features(paths):
    images = [Image.open(path) for path in paths]
    inputs = hf.AutoImageProcessor.from_pretrained(DINOV2)(images, return_tensors="pt")
    return hf.AutoModel.from_pretrained(DINOV2)(**inputs).last_hidden_state[:, 0]


@pytest.fixture
def taught():
    """The number of images in each batch that a DINOv2 has seen, but for its trials."""
    counts = []

    def count(layer, inputs):
        is_stem = type(layer).__name__ == "Dinov2PatchEmbeddings"
        if is_stem and len(inputs[0]) > 1 and inputs[0].any():
            counts.append(len(inputs[0]))

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        yield counts


class FirstLoss(Callback):
    """Keeps the first batch, with what the student made of it and the method's loss."""

    def on_train_batch_start(self, trainer, method, batch, index):
        if trainer.global_step == 0:
            self.batch = batch
            self.predictions = [method.head(method(view)).detach() for view in batch[0]]

    def on_train_batch_end(self, trainer, method, outputs, *_):
        self.loss = getattr(self, "loss", outputs["loss"].item())


def as_targets(features, of_all):
    return (features - of_all.mean(0)) / (of_all - of_all.mean(0)).square().mean().sqrt()


@pytest.mark.parametrize("storage", ["device", "stream"])
@pytest.mark.usefixtures("no_report")
def test_each_image_gets_the_teachers_features_of_that_image(storage, images):
    cli = run(distil(images, UNCHANGED, f"--data.storage={storage}"), first := FirstLoss())
    paths = names(cli.datamodule.splits.train)
    originals = torch.tensor(np.stack([Image.open(path) for path in paths])).permute(0, 3, 1, 2)
    (view,), _, cached = first.batch
    pixels = view * torch.tensor(STD)[:, None, None] + torch.tensor(MEAN)[:, None, None]
    shown = torch.cdist(pixels.flatten(1), originals.flatten(1) / 255).argmin(dim=1)
    features = dinos_features(paths)
    assert torch.equal(torch.cdist(cached, features).argmin(dim=1), shown)
    expected = mse_loss(first.predictions[0], as_targets(features[shown], features))
    assert first.loss == pytest.approx(expected.item(), rel=0.01)


@pytest.mark.usefixtures("no_report")
def test_online_it_sees_every_view_with_its_own_normalisation(images):
    more = ["--model.online=true", "--data.views=[{copies: 2}]"]
    cli = run(distil(images, *more), first := FirstLoss())
    teacher, losses = hf.AutoModel.from_pretrained(DINOV2), []
    mean, std, own_mean, own_std = torch.tensor([MEAN, STD, [0.3, 0.4, 0.5], [0.2, 0.3, 0.4]])[
        ..., None, None
    ]
    of_all = dinos_features(names(cli.datamodule.splits.train))
    for view, predictions in zip(first.batch[0], first.predictions, strict=True):
        pixels = interpolate(view * std + mean, size=28, mode="bicubic", antialias=True).clamp(0, 1)
        features = teacher((pixels - own_mean) / own_std).last_hidden_state[:, 0]
        losses.append(mse_loss(predictions, as_targets(features, of_all)).item())
    assert first.loss == pytest.approx(np.mean(losses), rel=0.01)


@pytest.mark.usefixtures("no_report")
@pytest.mark.slow
def test_the_teacher_sees_an_image_once_until_it_changes(images, taught):
    shutil.copytree(images, "d")
    run(distil("d", "--trainer.max_epochs=3"))
    assert sum(taught) == 24 + 9
    taught.clear()
    write_image("d/train/red/0.png", seed=77)
    write_image("d/train/red/new.png", seed=78)
    run(distil("d", "--seed_everything=1"))
    assert sum(taught) == 2
    run(distil("d", "--model.teacher_size=42"))
    assert sum(taught) == 2 + 25 + 9


@pytest.mark.usefixtures("no_report")
@pytest.mark.slow
def test_a_cache_that_a_kill_cut_short_is_finished(images, taught):
    whole = run(distil(images)).model.state_dict()
    train = max(packs("cache"), key=lambda pack: pack.stat().st_size)
    os.truncate(train, train.stat().st_size // 24 * 10 + 17)
    taught.clear()
    torch.testing.assert_close(run(distil(images)).model.state_dict(), whole, atol=1e-3, rtol=0)
    assert sum(taught) == 14 and cached_count("cache") == 33


class Targets(Callback):
    """Keeps each step's targets, and damages the cache after the first."""

    def __init__(self, damage=lambda pack: None):
        self.seen, self.damage = [], damage

    def on_train_batch_start(self, trainer, method, batch, index):
        self.seen.append(batch[2])
        if trainer.global_step == 0:
            for pack in packs("cache"):
                self.damage(pack)


@pytest.mark.usefixtures("no_report")
@pytest.mark.slow
def test_a_cache_that_is_damaged_in_mid_run_or_too_small_gives_the_same_targets(images):
    words = distil(images, f"--model.teacher={TEACHER}", "--trainer.limit_val_batches=0")
    run(words, whole := Targets())
    for damage in DAMAGE.values():
        run(words, damaged := Targets(damage))
        torch.testing.assert_close(damaged.seen, whole.seen)
    with pytest.warns(UserWarning, match=r"holds 0 of 24 rows of the teacher's.*cache_gb"):
        run([*words, "--data.cache_gb=1e-7"], uncached := Targets())
    torch.testing.assert_close(uncached.seen, whole.seen)
    assert not packs("cache")


@pytest.mark.usefixtures("no_report")
@pytest.mark.filterwarnings("ignore:.*made anew at every use")
@pytest.mark.slow
def test_teachers_and_images_share_one_limit_and_the_teacher_comes_first(images, taught):
    words = distil(images, "--data.cache_dir=cache", "--data.cache_gb=3e-5")
    for size in (28, 42, 56, 56):
        taught.clear()
        run([*words, f"--model.teacher_size={size}"])
        assert 25_000 < sum(pack.stat().st_size for pack in packs("cache")) <= 30_000
    assert not taught


@pytest.mark.parametrize("online", [False, True])
@pytest.mark.usefixtures("no_report")
@pytest.mark.slow
def test_a_checkpoint_lacks_the_teacher_and_resumes_exactly(online, images, monkeypatch):
    shutil.copytree(TEACHER, "teacher")
    words = distil(
        images, "--model.teacher=teacher", f"--model.online={online}", "--trainer.max_epochs=2"
    )
    unbroken = run(words).model

    class Stop(Callback):
        def on_train_batch_start(self, trainer, *_):
            trainer.should_stop = trainer.global_step == 3

    checkpoint = (folder_of(run(words, Stop())) / "last.ckpt").resolve()
    weights = torch.load(checkpoint, weights_only=True)["state_dict"]
    assert {key.partition(".")[0] for key in weights} == {"backbone", "head", "mean", "spread"}
    with pytest.raises(BadValue, match="teacher had other weights"):
        fit(ckpt_path=checkpoint, model={"teacher_size": 16})
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    resumed = fit(ckpt_path=checkpoint)
    shutil.rmtree("../teacher")
    loaded = Distillation.load_from_checkpoint(resumed.checkpoint)
    torch.testing.assert_close(loaded.state_dict(), unbroken.state_dict(), atol=0, rtol=0)
    with pytest.raises(BadValue, match="holds no teacher"):
        export(resumed.checkpoint, "out", network="teacher")


@pytest.mark.slow
def test_the_student_learns_and_the_report_shows_the_teacher(capsys):
    write_clothes("d/train", 400)
    write_clothes("d/val", 200, first=400)
    cli = run(
        distil("d", f"--model.teacher={VIT}", "--trainer.max_epochs=3", "--data.batch_size=32")
    )
    printed, teachers = capsys.readouterr().out, evaluate(VIT, "d")["knn_top1"]
    assert cli.trainer.callback_metrics["train/loss"] < 0.6
    assert f"{'kNN top-1, teacher':<32}{teachers:>7.2%}" in printed
    page = (folder_of(cli) / "report.html").read_text()
    assert f"<dt>kNN top-1, teacher</dt><dd>{teachers:.1%}" in page and "kNN top-1, trained" in page


@pytest.mark.parametrize("online", [False, True])
@pytest.mark.usefixtures("no_report")
def test_high_depth_grey_images_reach_an_rgb_teacher_in_the_runs_range(online):
    write_bands("d", bands=1)
    more = [f"--model.online={online}", "--data.intensity=[0,4000]", "--data.labelled=false"]
    cli = run(distil("d", *more))
    for number, path in enumerate(paths := names(cli.datamodule.splits.train)):
        grey = (tifffile.imread(path) / 4000 * 255).round().astype(np.uint8)
        Image.fromarray(grey).convert("RGB").save(f"{number}.png")
    expected = dinos_features(f"{number}.png" for number in range(len(paths))).mean(0)
    assert cli.model.inputs.channels == 1
    torch.testing.assert_close(cli.model.mean, expected, atol=0.02, rtol=0)


def test_bands_that_the_teacher_cannot_take_are_errors():
    write_bands("d", bands=5)
    with pytest.raises(BadValue, match="the teacher cannot be used"):
        run(distil("d"))


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
@pytest.mark.slow
def test_two_ranks_share_the_teachers_work(strategy, images):
    ranks = ["--trainer.devices=2", f"--trainer.strategy={strategy}", "--run_dir=run"]
    student = ["--model.backbone=null", f"--model.pretrained={DINOV2}", "--data.image_size=28"]
    words = distil(images, f"--model.teacher={TEACHER}", *ranks, *student)
    command = "-m", "recipes.cli", "fit", *words
    output = on_two_ranks(*command) if strategy == "ddp" else Forked(*command).output()
    assert output.count("with its features kept in") == 1
    assert cached_count("cache") == 33
    assert Path("run/best.ckpt").exists() and "teacher</dt>" in Path("run/report.html").read_text()
