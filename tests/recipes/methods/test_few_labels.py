"""Starting from trained weights, with few labels or few steps."""

import warnings
from pathlib import Path

import pytest
import timm
import torch
from lightning.pytorch import Callback
from torch import nn

from recipes.encoder import Encoder
from recipes.evaluate import evaluate
from recipes.fit import fit
from recipes.support.catalogue import find_config
from tests.images import (
    Batches,
    folder_of,
    run,
    runner_for,
    tiny,
    weights_file,
    write_classes,
    write_clothes,
)
from tests.pretrained import CONVNET, DINOV2, RESNET
from tests.recipes.method_cases import build
from toolkit.errors import BadValue
from toolkit.optim import Muon

# One group, or each worker would train an encoder of its own.
pytestmark = [pytest.mark.usefixtures("hub"), pytest.mark.xdist_group("few labels")]
SMALL = ["--data.image_size=24", "--data.num_workers=0", "--data.eval_crop=1"]


@pytest.fixture(scope="module")
def clothes(tmp_path_factory):
    root = tmp_path_factory.mktemp("clothes")
    write_clothes(root / "train", 128)
    write_clothes(root / "val", 200, first=128)
    return root


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A small encoder that knows something."""
    trainer = {"max_steps": 60, "limit_val_batches": 0, "enable_progress_bar": False}
    folder = tmp_path_factory.mktemp("trained")
    return fit("quickstart", trainer=trainer, pixel_baseline=False, run_dir=folder).checkpoint


def statistics(module):
    return {key: value.clone() for key, value in module.state_dict().items() if "running_" in key}


@pytest.mark.parametrize("name", ["SimCLR", "BYOL", "Supervised"])
def test_frozen_statistics_stay_and_the_heads_move(name):
    method = build(name, "resnet_mini", freeze_batch_norm=True)
    before = statistics(method)
    if name == "Supervised":
        method.set_classes(["a", "b"])
    method.eval().train()
    method.loss(list(torch.randn(2, 4, 3, 16, 16)), torch.tensor([0, 1, 0, 1]))[0].backward()
    moved = {
        key for key, value in statistics(method).items() if not torch.equal(value, before[key])
    }
    assert moved == {key for key in before if not key.startswith(("backbone.", "teacher.0."))}
    assert method.backbone.bn1.weight.grad.any()


def test_only_a_supervised_method_has_a_classifier_to_solve():
    with pytest.raises(BadValue, match="solve_classifier is for supervised"):
        build("SimCLR", solve_classifier=True)


@pytest.mark.usefixtures("no_report")
@pytest.mark.slow
def test_adapt_moves_the_head_first_and_the_stem_least(clothes, capsys):
    class Rates(Callback):
        def on_before_optimizer_step(self, trainer, method, optimizer):
            if trainer.global_step == 0:
                groups = optimizer.param_groups
                self.of = {name: g["lr"] for g in groups for name in g["param_names"]}

    cli = run(tiny(clothes, *SMALL, "--data.batch_size=16", config="adapt"), rates := Rates())
    top = rates.of["backbone.layer4.1.conv1.weight"]
    assert rates.of["projector.0.weight"] > 30 * top > 60 * rates.of["backbone.conv1.weight"]
    torch.testing.assert_close(
        statistics(cli.model.backbone), statistics(Encoder.load(RESNET).model)
    )
    printed = capsys.readouterr().out
    assert "kNN top-1, at the start" in printed and "untrained" not in printed


class FirstGuesses(Callback):
    def on_train_batch_start(self, trainer, method, *_):
        if trainer.global_step == 0:
            images, labels = map(torch.cat, zip(*trainer.datamodule.val_dataloader(), strict=True))
            guesses = method.eval().classifier(method(images)).argmax(1)
            self.accuracy = (guesses == labels).float().mean().item()
            method.train()


@pytest.mark.parametrize("config", ["finetune", "cifar10/finetune", "cifar10/linear"])
@pytest.mark.usefixtures("no_report")
@pytest.mark.slow
def test_a_short_run_starts_from_the_logistic_regression(config, clothes, trained):
    words = tiny(clothes, *SMALL, f"--model.pretrained={trained}", config=config)
    with pytest.warns(UserWarning, match="only 16 steps on its 128 images"):
        cli = run(words, first := FirstGuesses())
    more = run([f"--ckpt_path={folder_of(cli)}/last.ckpt", "--trainer.max_epochs=2"]).model.backbone
    if config != "cifar10/finetune":  # which is for many labels, and lets them move
        torch.testing.assert_close(statistics(more), statistics(Encoder.load(trained).model))
    assert first.accuracy == pytest.approx(evaluate(trained, clothes)["linear_top1"], abs=0.006)
    run([*words, "--model.solve_classifier=false"], first := FirstGuesses())
    assert first.accuracy < 0.3


@pytest.mark.usefixtures("no_report")
def test_whoever_cuts_a_run_short_is_not_warned(images):
    with pytest.warns(UserWarning, match=r"only 3 steps .* raise trainer\.max_epochs"):
        run(tiny(images))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*too few to learn")
        run(tiny(images, "--trainer.max_steps=2"))


@pytest.mark.usefixtures("no_report")
def test_a_supervised_run_spends_its_steps_on_the_labelled_images():
    paths = sorted(write_classes("d", 40).rglob("*.png"))
    rows = [f"{path.relative_to('d')},{path.parent.name}\n" for path in paths[::4]]
    Path("labels.csv").write_text("image,label\n" + "".join(rows))
    words = tiny(
        "d",
        "--data.labels=labels.csv",
        "--model.backbone=resnet_mini",
        "--run_dir=run",
        config="cifar10/finetune",
    )
    run(words, batches := Batches())
    assert len(batches.seen) == 3 and all(labels.min() >= 0 for _, labels in batches.seen.values())
    # A run of format 2 that trained on all images keeps the length of its epochs.
    checkpoint = torch.load("run/last.ckpt", weights_only=True)
    del checkpoint["ImageData"]["skips_unlabelled"]
    checkpoint["layerwise_format"] = 2
    torch.save(checkpoint, "run/last.ckpt")
    run([*words, "--trainer.max_epochs=2"], batches := Batches())
    assert len(batches.seen) == 14
    run([*words, "--data.batch_size=32", "--run_dir=larger"], batches := Batches())
    assert len(batches.seen) == 3


@pytest.mark.usefixtures("no_report")
def test_an_untrained_backbone_of_ones_own_keeps_learning_its_statistics(images):
    net = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    )
    model, data = {"backbone": net, "layer_decay": None}, {"root": images, "batch_size": 8}
    fit("cifar10/finetune", model=model, data=data, trainer={"max_epochs": 1})
    assert net[1].num_batches_tracked == 3


class Wreck(Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, method, *_):
        if trainer.global_step == self.step:
            method.backbone.conv1.weight.data.zero_()
            method.backbone.conv1.weight.requires_grad_(False)


@pytest.mark.slow
def test_a_run_that_ends_below_its_start_says_so_and_keeps_the_start(clothes, trained, capsys):
    words = tiny(clothes, f"--model.pretrained={trained}", "--data.batch_size=64")
    with pytest.warns(UserWarning, match="This run ends below its start"):
        folder = folder_of(run(words, Wreck(0)))
    for text in (capsys.readouterr().out, (folder / "report.html").read_text()):
        assert "ends below its start" in text and "best.ckpt holds the weights of step 0" in text
    best, start = (
        Encoder.load(path).model.state_dict() for path in (folder / "best.ckpt", trained)
    )
    torch.testing.assert_close(best, start, atol=0, rtol=0)


@pytest.mark.parametrize("how", ["--run_dir=run", "--ckpt_path=run/last.ckpt"])
@pytest.mark.usefixtures("no_report")
@pytest.mark.slow
def test_the_best_weights_outlast_a_resume(how, clothes):
    words = tiny(clothes, "--trainer.check_val_every_n_epoch=1", "--data.batch_size=16")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "This run ends below")
        first = run([*words, "--trainer.max_epochs=2", "--run_dir=run"])
    best = evaluate("run/best.ckpt", clothes)["knn_top1"]
    assert best >= first.trainer.callback_metrics["val/knn_top1"] - 1e-6
    second = run([*words, "--trainer.max_epochs=3", how], Wreck(16))
    assert second.trainer.callback_metrics["val/knn_top1"] < best - 0.2
    assert evaluate(folder_of(second) / "best.ckpt", clothes)["knn_top1"] == best


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
@pytest.mark.parametrize(
    "words",
    [
        ["adapt", f"--model.pretrained={DINOV2}", "--model.micro_batch_size=4"],
        ["finetune", f"--model.pretrained={DINOV2}"],
        ["distil", "--model.backbone=vit_mini", "--model.patch_size=7"],
        ["distil", "--model.backbone=vit_mini", "--model.patch_size=7", "--model.online=true"],
    ],
    ids=["adapt", "finetune", "distil", "online"],
)
@pytest.mark.usefixtures("no_report")
@pytest.mark.slow
def test_each_config_takes_a_vit_in_half_precision(words, precision, images):
    config, *more = words
    more += [*SMALL, "--data.image_size=28", f"--trainer.precision={precision}"]
    cli = run(tiny(images, *more, config=config))
    assert cli.trainer.callback_metrics["train/loss"].isfinite()
    assert evaluate(folder_of(cli) / "best.ckpt", images)["linear_top1"] > 0.8


def optimizer_of(config, *words, **sections):
    """Its name and its lr, as the run stores them."""
    runner = runner_for(["--config", config, "--data.root=.", *words], **sections)
    optimizer = runner.settings["model"]["init_args"]["optimization"]["optimizer"]
    return optimizer["class_path"].rpartition(".")[2], optimizer["init_args"]["lr"]


FOR_A_RESNET = {"adapt": ("AdamW", 4e-4), "finetune": ("AdamW", 1e-4)}
FOR_A_VIT = {"adapt": ("Muon", 5e-4), "finetune": ("AdamW", 2e-5)}


@pytest.mark.parametrize("config", ["adapt", "finetune"])
def test_the_optimizer_suits_the_kind_of_model(config):
    for name in (RESNET, "resnet18.a1_in1k", CONVNET):
        assert optimizer_of(config, f"--model.pretrained={name}") == FOR_A_RESNET[config]
    weights = weights_file("vit_mini", 16)
    for model in (
        {"pretrained": DINOV2},
        {"pretrained": weights, "backbone": "vit_mini"},
        {"pretrained": False, "backbone": timm.create_model("test_vit", num_classes=0)},
    ):
        size = {"image_size": 160 if model["pretrained"] is False else None}
        assert optimizer_of(config, model=model, data=size) == FOR_A_VIT[config]


def test_the_users_optimizer_wins_over_that_for_a_vit():
    vit, option = f"--model.pretrained={DINOV2}", "--model.optimization.optimizer"
    assert optimizer_of("adapt", vit, f"{option}.lr=0.5", f"{option}.momentum=0.8") == ("Muon", 0.5)
    assert optimizer_of("adapt", vit, f"{option}=LAMB") == ("LAMB", FOR_A_VIT["adapt"][1])
    Path("mine.yaml").write_text("model: {optimization: {optimizer: {lr: 0.25}}}")
    assert optimizer_of("finetune", vit, "--config=mine.yaml") == ("AdamW", 0.25)
    Path("mine.yaml").write_text("if_transformer: true")
    with pytest.raises(BadValue, match="if_transformer must hold settings"):
        optimizer_of("finetune", "--config=mine.yaml")


@pytest.mark.usefixtures("no_report")
@pytest.mark.slow
def test_a_vit_keeps_its_optimizer_through_a_resume_with_ones_own_config(images):
    Path("mine.yaml").write_text(find_config("adapt").read_text())
    more = [f"--model.pretrained={DINOV2}", "--data.image_size=28", "--run_dir=run"]
    run(words := tiny(images, *more, config="mine.yaml"))
    trainer = run([*words, "--trainer.max_epochs=2"]).trainer
    assert type(trainer.optimizers[0]) is Muon and trainer.global_step == 6
    assert optimizer_of("finetune", "--model.pretrained=run/last.ckpt") == FOR_A_VIT["finetune"]
