"""`fit` in a script or a notebook."""

import os
import signal
from datetime import timedelta
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from lightning.pytorch import Callback
from lightning.pytorch.loggers import CSVLogger

from recipes.augment import Augment
from recipes.cli import main
from recipes.embed import embed
from recipes.encoder import Encoder
from recipes.export import export
from recipes.fit import fit
from recipes.methods import BYOL, SimCLR
from tests.backbones import Broken, Quadrants, Unpooled
from tests.images import tiny
from tests.modules import Record
from tests.optimizer_cases import assert_same
from tests.processes import Forked, last_json
from toolkit import Optimization, Refusal, Rule, WarmupLinear
from toolkit.optim import LARS

pytestmark = pytest.mark.usefixtures("no_report")
SHORT = {"accelerator": "cpu", "enable_progress_bar": False, "max_epochs": 1}


@pytest.fixture
def short_fit(images):
    def call(config="quickstart", data=None, trainer=None, **sections):
        data = {"root": images, "batch_size": 8} | (data or {})
        return fit(config, data=data, trainer=SHORT | (trainer or {}), **sections)

    return call


def weights(checkpoint):
    return torch.load(checkpoint, weights_only=True)["state_dict"].values()


@pytest.mark.slow
def test_it_is_the_command_lines_run_whatever_ran_before(images, short_fit):
    main(["fit", *tiny(images, "--run_dir=command")])
    settings = yaml.safe_load(Path("command/config.yaml").read_text())
    before = dict(os.environ), torch.backends.cudnn.benchmark
    other = short_fit(seed_everything=1, trainer={"deterministic": True})
    assert (dict(os.environ), torch.backends.cudnn.benchmark) == before
    assert not torch.are_deterministic_algorithms_enabled()

    runs = [short_fit(), fit(tiny(images)), fit(settings)]
    for run in runs:
        assert_same(weights(run.checkpoint), weights("command/last.ckpt"))
        assert yaml.safe_load((run.folder / "config.yaml").read_text()) == settings
        assert run.checkpoint == run.folder / "last.ckpt" and run.folder.is_absolute()
        assert run.metrics == runs[0].metrics != other.metrics
    assert len({run.folder for run in runs}) == 3 and runs[0].metrics["val/knn_top1"] == 1
    assert {type(value) for value in runs[0].metrics.values()} == {float}


def test_a_finished_run_returns_what_it_left(short_fit):
    first, again = Quadrants(), Quadrants()
    runs = [short_fit(model={"backbone": module}, run_dir=Path("run")) for module in (first, again)]
    assert runs[0].checkpoint == runs[1].checkpoint == Path("run/last.ckpt").resolve()
    assert runs[0].metrics["val/probe_top1"] == runs[1].metrics["val/probe_top1"]
    assert_same(again.state_dict().values(), first.state_dict().values())
    assert short_fit(trainer={"enable_checkpointing": False}).checkpoint is None


def test_objects_replace_the_configs_settings_whole(short_fit):
    optimization = Optimization(
        partial(LARS, lr=np.float32(0.5)), WarmupLinear(), rules=[Rule(torch.nn.Linear, lr_scale=2)]
    )
    rates, decays = Record(), Record("weight_decay")
    run = short_fit(
        model={"class_path": BYOL, "hidden_dim": 8, "optimization": optimization},
        data={"views": [Augment(16), Augment(blur=0.5)]},
        trainer={"callbacks": [rates, decays], "logger": CSVLogger("logs")},
    )
    assert rates.first == pytest.approx([0.5, 1 / 3, 1 / 6]) and max(rates.rows[0]) == 1
    assert decays.first == [0] * 3  # the quickstart's is not 0
    logged = yaml.safe_load(Path("logs/lightning_logs/version_0/hparams.yaml").read_text())
    assert (
        logged["model"]["init_args"]["hidden_dim"] == 8 and logged["data"]["views"][0]["size"] == 16
    )
    assert logged["trainer"]["logger"] is None
    with pytest.warns(UserWarning, match="without the trainer.callbacks, trainer.logger"):
        longer = fit(ckpt_path=run.checkpoint, trainer={"max_epochs": 2})
    assert BYOL.load_from_checkpoint(longer.checkpoint).optimization.rules == optimization.rules


@pytest.mark.slow
def test_a_module_trains_in_place_resumes_and_is_asked_for_again(images, short_fit):
    def train(**sections):
        torch.manual_seed(1)
        model = {"backbone": (module := Quadrants().eval()), "optimization": {"total_steps": 6}}
        return module, short_fit(
            "cifar10/simclr_resnet18", model=model | {"hidden_dim": 8}, **sections
        )

    module, unbroken = train(trainer={"max_epochs": 2})
    assert module[3].num_batches_tracked == 12
    resumed = Quadrants()
    fit(ckpt_path=train()[1].checkpoint, model={"backbone": resumed}, trainer={"max_epochs": 2})
    assert_same(resumed.state_dict().values(), module.state_dict().values())

    export(path := unbroken.checkpoint, "encoder")
    for opening in (SimCLR.load_from_checkpoint, Encoder.load, lambda path: fit(ckpt_path=path)):
        with pytest.raises(
            ValueError, match=r"tests\.backbones\.Quadrants object.*give one like it"
        ):
            opening(path)
    for loaded in (
        SimCLR.load_from_checkpoint(path, backbone=Quadrants()).backbone,
        Encoder.load("encoder", Quadrants()).model,
        SimCLR(Optimization(LARS), Quadrants(), pretrained=path).backbone,
    ):
        assert_same(loaded.state_dict().values(), module.state_dict().values())
    main(["embed", str(path), str(images), "a.npz", "--backbone=tests.backbones.Quadrants"])
    embed(path, images, "b.npz", backbone=Quadrants())
    assert np.array_equal(np.load("a.npz")["features"], np.load("b.npz")["features"])


@pytest.mark.slow
def test_a_class_path_in_yaml_is_built_again_from_its_checkpoint(images):
    spec = "{class_path: tests.backbones.Quadrants, init_args: {width: 5}}"
    Path("mine.yaml").write_text(f"model: {{init_args: {{backbone: {spec}}}}}")
    run = fit(tiny(images, "--config=mine.yaml"))
    by_name = ["--model.backbone=tests.backbones.Quadrants", "--model.backbone_args={width: 5}"]
    assert_same(weights(fit(tiny(images, *by_name)).checkpoint), weights(run.checkpoint))
    assert SimCLR.load_from_checkpoint(run.checkpoint).width == 5
    tuned = fit(tiny(images, f"--model.pretrained={run.checkpoint}", config="cifar10/linear"))
    longer = fit(ckpt_path=tuned.checkpoint, trainer={"max_epochs": 2})
    assert Encoder.load(longer.checkpoint).model[2].out_features == 5


@pytest.mark.parametrize(
    ("sections", "cause"),
    [
        ({"model": {"backbone": Unpooled()}}, r"gave \[1, 4, 22, 22\]: end it with pooling"),
        ({"model": {"backbone": Quadrants(), "small_stem": True}}, "built already"),
        ({"model": {"backbone": Quadrants(), "pretrained": True}}, "no pretrained weights"),
        ({"model": {"backbone": "tests.backbones.Quadrant"}}, "has no Quadrant"),
        ({"model": {"backbone_args": {"act_layer": torch.nn.GELU}}}, "must be plain data"),
        ({"model": {"optimization": Optimization(lambda groups: None)}}, "optimizer is a <lambda>"),
        ({"lr": 0.1}, "--model.optimization.optimizer.lr"),
        ({"trainer": {"accelerator": "abacus"}}, "abacus"),
        ({"config": 3}, "config must be"),
    ],
)
def test_refusals(sections, cause, short_fit):
    with pytest.raises(Refusal, match=cause):
        short_fit(**sections)


def test_a_users_own_error_comes_as_it_is(short_fit):
    with pytest.raises(ValueError, match="invalid literal") as raised:
        short_fit(model={"backbone": Broken})
    assert (
        not isinstance(raised.value, Refusal) and raised.traceback[-1].path.name == "backbones.py"
    )


def test_a_lazy_module_takes_its_shapes_from_the_images_or_the_checkpoint(short_fit):
    first, second = (torch.nn.Sequential(torch.nn.Flatten(), torch.nn.LazyLinear(4)) for _ in "12")
    run = short_fit(model={"backbone": first}, trainer={"max_time": timedelta(hours=1)})
    assert_same(Encoder.load(run.checkpoint, second).model.parameters(), first.parameters())


def test_ctrl_c_interrupts_the_caller_and_works_again(short_fit):
    class Interrupt(Callback):
        def on_train_batch_start(self, *_):
            raise KeyboardInterrupt

    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        short_fit(trainer={"callbacks": Interrupt()})
    assert signal.getsignal(signal.SIGINT) is handler


SCRIPT = """
import json, os, sys, torch
from recipes.fit import fit
from tests.backbones import Quadrants

if __name__ == "__main__":
    rows = []
    for strategy in ("ddp_spawn", "ddp", "ddp")["LOCAL_RANK" in os.environ :]:
        torch.manual_seed(0)
        module = Quadrants()
        trainer = {"max_epochs": 1, "accelerator": "cpu", "devices": 2, "strategy": strategy}
        data = {"root": sys.argv[1], "batch_size": 4}
        run = fit("quickstart", data=data, model={"backbone": module}, trainer=trainer)
        assert run.checkpoint.exists()
        rows.append([module[2].weight.tolist(), run.metrics["val/effective_rank"]])
    if os.environ["LOCAL_RANK"] == "0":
        alone = {"max_epochs": 1, "accelerator": "cpu"}
        run = fit("quickstart", data=data, trainer=alone, run_dir="alone")
        assert {"val/knn_top1", "val/probe_top1"} <= run.metrics.keys()
        print(json.dumps(rows))
"""


@pytest.mark.slow
def test_a_script_trains_on_two_devices_several_times_and_then_on_one(images):
    Path("script.py").write_text(SCRIPT)
    spawned, *launched = last_json(Forked("script.py", images).output())
    assert launched == [spawned] * 2 and len(list(Path("runs").iterdir())) == 3
