"""Pieces, the blockwise loss and the noise scale, as the recipes use them."""

import json
import re

import pytest
import torch
from lightning.pytorch import Callback
from torch import nn

from recipes.augment import Augment
from recipes.cli import main
from recipes.data import ImageData
from recipes.methods import mocov3, simclr
from recipes.methods.base import info_nce as contrast
from recipes.run.report import read_metrics
from tests.images import folder_of, run, tiny, write_splits
from tests.modules import trainer
from tests.optimizer_cases import assert_same
from tests.recipes.method_cases import METHODS, build
from tests.toolkit.test_micro_batching import Peak
from toolkit.optim import Adamax, Muon


class Watch(Callback):
    """The step's gradients, and how many images the ViTs and the heads took at a time."""

    def on_train_start(self, trainer, module):
        self.micro_batches, self.heads = set(), set()
        for name, layer in module.named_modules():
            sizes = self.micro_batches if name.endswith(("blocks", "decoder")) else None
            sizes = self.heads if name in ("projector", "teacher.1", "classifier") else sizes
            if sizes is not None:
                layer.register_forward_pre_hook(lambda _, x, sizes=sizes: sizes.add(len(x[0])))

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.grads = [param.grad.clone() for param in module.parameters() if param.grad is not None]


def fit(model, images, views=None, **settings):
    views = views or [Augment(copies=model.view_count or 3)]
    settings = {"max_steps": 1, "limit_val_batches": 0, "callbacks": [watch := Watch()]} | settings
    trainer(**settings).fit(model, ImageData(str(images), None, 16, views, batch_size=8))
    return watch


@pytest.mark.parametrize("name", METHODS)
def test_gradients_with_micro_batches_equal_those_of_the_whole_batch(name, images):
    whole, split = (
        fit(build(name, micro_batch_size=size), images, precision="64-true") for size in (None, 3)
    )
    assert_same(split.grads, whole.grads, 1e-10)
    assert split.micro_batches == {3, 2} and split.heads == {8}


def test_so_do_those_of_local_crops(images):
    views = [Augment(copies=2), Augment(8)]
    whole, split = (
        fit(build("DINO", micro_batch_size=size), images, views, precision="64-true").grads
        for size in (None, 3)
    )
    assert_same([split.pop(1)], [whole.pop(1)], 1e-7)  # timm resizes the positions in float32
    assert_same(split, whole, 1e-10)


def test_batch_norm_moves_once_for_each_micro_batch_and_the_run_says_so(images):
    fit(model := build("BYOL", "resnet_mini", micro_batch_size=2), images, precision="bf16-mixed")
    for backbone, head in ((model.backbone, model.projector), model.teacher):
        assert (backbone.bn1.num_batches_tracked, head[1].num_batches_tracked) == (2 * 4, 2)
    assert "micro-batches of 2, each of which its BatchNorm sees" in model.describe()["Method"]
    with pytest.raises(ValueError, match="micro_batch_size must be 2 or more"):
        fit(build("BYOL", "resnet_mini", micro_batch_size=1), images)


class Greedy(nn.Sequential):
    """Asks for more memory than any machine has."""

    def __init__(self, in_backward: bool = False):
        super().__init__(nn.Flatten(), nn.LazyLinear(4))
        self.in_backward = in_backward

    def forward(self, images):
        rows = super().forward(images)
        if self.training and self.in_backward:
            rows.register_hook(lambda grad: grad.new_empty(1 << 55))
        elif self.training:
            rows.new_empty(1 << 55)
        return rows


@pytest.mark.parametrize("in_backward", [False, True])
def test_running_out_of_memory_names_the_setting(in_backward, images):
    with pytest.raises(RuntimeError, match="allocate") as caught:
        fit(build("SimCLR", Greedy(in_backward), micro_batch_size=4), images)
    assert "model.micro_batch_size below 4" in caught.value.__notes__[0]


def test_the_command_says_that_in_one_line(images, capsys, no_report):
    backbone = f"--model.backbone={__name__}.Greedy", "--model.backbone_args=null"
    with pytest.raises(SystemExit, match="2"):
        main(["fit", *tiny(images, *backbone, "--data.views=[{copies: 2}]")])
    error = capsys.readouterr().err
    assert re.search("error: .*out of memory. Set model.micro_batch_size to", error)


def test_muon_by_its_short_name_is_ours_in_a_rule_too(images, no_report):
    rules = "--model.optimization.rules=[{match: projector.0.weight, optimizer: Muon}]"
    cli = run(tiny(images, "--model.optimization.optimizer=Muon", rules, "--trainer.max_steps=1"))
    assert [type(part) for part in cli.trainer.optimizers[0].parts] == [Muon, Muon]


@pytest.mark.parametrize("kind", [Muon, Adamax])
@pytest.mark.parametrize("option", ["--model=WHOLE", "--model=FILE", "--model.init_args=ARGS"])
def test_a_short_name_holds_inside_a_whole_model_section(kind, option, images, no_report, tmp_path):
    optimizer = {"class_path": kind.__name__, "init_args": {"lr": 0.0123}}
    arguments = {"optimization": {"optimizer": optimizer}}
    whole = json.dumps({"class_path": "SimCLR", "init_args": arguments})
    (file := tmp_path / "model.yaml").write_text(whole)
    flag, form = option.split("=")
    value = {"WHOLE": whole, "FILE": file, "ARGS": json.dumps(arguments)}[form]
    (built,) = run(tiny(images, f"{flag}={value}", "--trainer.max_steps=1")).trainer.optimizers
    assert type(built) is kind and built.defaults["lr"] == 0.0123


def of_three_views(first, second, temperature):
    return simclr.nt_xent_loss(first, second, first + second.square(), temperature=temperature)


@pytest.mark.parametrize("loss", [simclr.nt_xent_loss, of_three_views, mocov3.contrastive_loss])
@pytest.mark.parametrize("temperature", [0.2, 1e-3])
@pytest.mark.parametrize("trained", [(True, True), (True, False), (False, True)])
def test_blocks_give_the_loss_and_gradients_of_the_whole_square(
    loss, temperature, trained, monkeypatch
):
    sides = [torch.randn(23, 5, dtype=torch.float64, requires_grad=flag) for flag in trained]

    def outcome():
        value = loss(*sides, temperature=temperature)
        return [value, *torch.autograd.grad(3 * value, [s for s in sides if s.requires_grad])]

    whole = outcome()
    monkeypatch.setattr(contrast, "BLOCK", 200)
    assert_same(outcome(), whole, 1e-10)


@pytest.mark.parametrize("block", [1, 1000])
def test_one_image_alone_has_no_contrastive_loss_and_no_gradient(block, monkeypatch):
    monkeypatch.setattr(contrast, "BLOCK", block)
    views = torch.randn(3, 1, 4, requires_grad=True)
    loss = simclr.nt_xent_loss(*views, temperature=0.1)
    assert loss == 0 and not torch.autograd.grad(loss, views)[0].any()


def test_the_losss_memory_is_linear_in_the_batch(monkeypatch):
    monkeypatch.setattr(contrast, "BLOCK", 4096)

    def peak(count):
        sides = torch.randn(2, count, 4, requires_grad=True)
        with Peak() as mode:
            simclr.nt_xent_loss(*sides, temperature=0.2).backward()
        return mode.bytes

    assert peak(512) < 2 * peak(256) < 512 * 512 * 4


@pytest.mark.slow
def test_the_report_shows_the_noise_scale_or_what_it_needs(images):
    parts = "--trainer.accumulate_grad_batches=3", "--trainer.log_every_n_steps=1"
    folder = folder_of(run(tiny(images, *parts, "--trainer.max_epochs=3")))
    page = (folder / "report.html").read_text()
    assert "suggests a global batch" in page and "noise scale by step" in page
    assert read_metrics([(folder, None)])["noise_scale"][0][-1] == 2
    assert (
        "set accumulate_grad_batches" in (folder_of(run(tiny(images))) / "report.html").read_text()
    )


def test_muon_gives_a_supervised_classifier_adamws_step():
    optimizer = '--model.optimization.optimizer={"class_path": "Muon"}'
    more = ("--model.backbone=resnet_mini", "--model.pretrained=null", "--data.image_size=16")
    runner = run(tiny(write_splits("d"), optimizer, *more, config="finetune"))
    state = runner.trainer.optimizers[0].state
    assert "exp_avg" in state[runner.model.classifier.weight]
    assert any("momentum_buffer" in state[p] for p in runner.model.backbone.parameters())
