"""A Lightning that lacks an undocumented name, and a machine with only torch and Lightning."""

import os
import sys
from functools import partial
from importlib import metadata
from pathlib import Path

import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loops import _FitLoop
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector
from packaging.requirements import Requirement
from torch.optim.lr_scheduler import StepLR

from tests.modules import Regressor, fit, loader, trainer
from tests.processes import ROOT, python
from toolkit import Optimization, Refusal
from toolkit.callbacks import SafeCheckpoint

sgd = partial(torch.optim.SGD, lr=0.1)


def rename(monkeypatch, kind, name, caller):
    """Rename a method, in the class and in the code that calls it, as a new Lightning might."""
    monkeypatch.setattr(kind, f"{name}_2", getattr(kind, name), raising=False)
    monkeypatch.delattr(kind, name)
    code = getattr(kind, caller).__code__
    names = tuple(f"{name}_2" if known == name else known for known in code.co_names)
    monkeypatch.setattr(getattr(kind, caller), "__code__", code.replace(co_names=names))


def test_an_exact_resume_names_its_off_switch_and_the_rest_trains(monkeypatch):
    rename(monkeypatch, _FitLoop, "_load_combined_loader_states", "setup_data")
    with pytest.raises(Refusal, match=r"_load_combined_loader_states.*exact_resume=False"):
        fit(Optimization(sgd), max_epochs=1)
    settings = {"max_epochs": 1, "enable_checkpointing": True, "callbacks": [SafeCheckpoint(".")]}
    fit(Optimization(sgd, exact_resume=False), **settings)
    assert torch.load("last.ckpt")["global_step"] == 4


def test_so_does_saving_on_a_signal(monkeypatch):
    rename(monkeypatch, _SignalConnector, "_sigterm_notifier_fn", "register_signal_handlers")
    run = partial(fit, Optimization(sgd), max_epochs=1, enable_checkpointing=True)
    with pytest.raises(Refusal, match=r"_sigterm_notifier_fn.*handle_signals=False"):
        run(callbacks=[SafeCheckpoint(".")])
    run(callbacks=[SafeCheckpoint(".", handle_signals=False)])
    assert torch.load("last.ckpt")["global_step"] == 4


def test_a_leftover_configure_optimizers_is_an_error_unless_it_calls_ours():
    class Leftover(Regressor):
        def configure_optimizers(self):
            return sgd(self.parameters())

    class Extending(Regressor):
        def configure_optimizers(self):
            return super().configure_optimizers()

    with pytest.raises(Refusal, match="its own configure_optimizers takes its place"):
        trainer(max_steps=1).fit(Leftover(Optimization(sgd)), loader())
    for model in (Leftover(None), Extending(Optimization(sgd))):
        (runner := trainer(max_steps=1)).fit(model, loader())
        assert runner.global_step == 1


class ForCLI(Regressor):
    def __init__(self, scheduler: dict | None = None):
        super().__init__(Optimization(sgd))

    def train_dataloader(self):
        return loader()


class Linking(LightningCLI):
    def add_arguments_to_parser(self, parser):
        parser.add_lr_scheduler_args((StepLR,), link_to="model.scheduler")


@pytest.mark.filterwarnings("ignore:.*will be overridden by")
@pytest.mark.parametrize("settings", [{}, {"save_config_callback": None}])
def test_a_clis_own_optimizer_or_scheduler_is_an_error_unless_it_is_linked(settings, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    words = ["fit", "--trainer.max_steps=1", "--trainer.accelerator=cpu"]
    scheduler = ["--lr_scheduler=StepLR", "--lr_scheduler.step_size=1"]
    for given, cause in (
        (scheduler, "--lr_scheduler"),
        (["--optimizer=torch.optim.Adam"], "--optimizer"),
    ):
        with pytest.raises(Refusal, match=cause):
            LightningCLI(ForCLI, args=[*words, *given], **settings)
    assert Linking(ForCLI, args=[*words, *scheduler], **settings).trainer.global_step == 1


def link_only(requirements, folder):
    """Fill a folder with links to these packages and to all that they require."""
    seen, waiting = set(), list(map(Requirement, requirements))
    while waiting:
        package = metadata.distribution((wanted := waiting.pop()).name)
        if (key := (package.name, *wanted.extras)) in seen:
            continue
        seen.add(key)
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (folder / name).exists():
                (folder / name).symlink_to(package.locate_file(name))
        extras = [{"extra": extra} for extra in ("", *wanted.extras)]
        needs = map(Requirement, package.requires or ())
        waiting += [one for one in needs if not one.marker or any(map(one.marker.evaluate, extras))]


ALONE = """
from importlib.util import find_spec
from functools import partial

import torch
from lightning.pytorch import Trainer

from tests.modules import Regressor, dataset, loader
from toolkit import Optimization, WarmupCosine, callbacks, optim

assert not any(find_spec(name) for name in ("rich", "numba", "timm", "torchvision", "PIL"))
for name in ("LARS", "LAMB", "LaProp", "Adamax", "Muon"):
    for epochs in (1, 2):
        ours = [callbacks.SafeCheckpoint(name), callbacks.CollapseMonitor(dataset())]
        ours += [callbacks.NonFiniteGuard(), callbacks.TrustRatioMonitor()]
        runner = Trainer(max_epochs=epochs, accelerator="cpu", callbacks=ours)
        model = Regressor(Optimization(partial(getattr(optim, name), lr=0.1), WarmupCosine()))
        runner.fit(model, loader(), ckpt_path="last")
    Regressor.load_from_checkpoint(f"{name}/last.ckpt")
    print(name, "reached", runner.global_step)
"""


@pytest.mark.slow
def test_the_toolkit_trains_where_only_torch_and_lightning_can_be_imported():
    (folder := Path("packages").absolute()).mkdir()
    link_only(["torch", "lightning"], folder)
    output = python("-S", "-c", ALONE, PYTHONPATH=f"{ROOT}{os.pathsep}{folder}")
    assert output.count("reached 8") == 5
