import errno
import os
import signal
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins import TorchCheckpointIO
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.modules import Regressor, dataset, fit, loader, trainer
from tests.optimizer_cases import assert_same
from toolkit import Optimization, WarmupCosine
from toolkit.callbacks import SafeCheckpoint
from toolkit.callbacks import checkpoint as source
from toolkit.optim import LARS


def run(*callbacks, folder=".", **settings):
    optimization = Optimization(partial(LARS, lr=1), WarmupCosine())
    settings = {"max_epochs": 3, "enable_checkpointing": True} | settings
    data = StatefulDataLoader(dataset(), 4)
    return fit(optimization, data, callbacks=[SafeCheckpoint(folder), *callbacks], **settings)[0]


def saved_step():
    return torch.load("last.ckpt", weights_only=True)["global_step"]


class Terminate(Callback):
    def __init__(self, batch):
        self.batch = batch

    def on_train_batch_start(self, trainer, *_):
        if trainer.fit_loop.epoch_loop.total_batch_idx == self.batch:
            os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize(("batch", "step"), [(10, 6), (7, 4)])
def test_sigterm_finishes_the_step_and_saves(batch, step):
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        run(Terminate(batch), accumulate_grad_batches=2)
    assert saved_step() == step and signal.getsignal(signal.SIGTERM) == handler
    resumed = run(ckpt_path="last.ckpt", accumulate_grad_batches=2)
    assert_same(resumed.parameters(), run(folder="other", accumulate_grad_batches=2).parameters())


def test_a_full_disk_leaves_the_previous_checkpoint():
    class FillsUp(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            if checkpoint["global_step"] > 8:
                Path(path).write_bytes(b"half a checkpoint")
                assert saved_step() == 8  # as a kill at this moment would leave it
                raise OSError(errno.ENOSPC, "No space left on device", str(path))
            super().save_checkpoint(checkpoint, path)

    with pytest.raises(OSError, match=r"No space.*last\.ckpt'"):
        run(plugins=FillsUp())
    assert saved_step() == 8 and [path.name for path in Path().iterdir()] == ["last.ckpt"]


def test_another_runs_checkpoint_is_not_overwritten():
    run(max_epochs=1)
    with pytest.raises(FileExistsError, match="another run"):
        run()
    assert saved_step() == 8


class Validated(Regressor):
    """Sends itself SIGTERM in the second of its validation batches after `step`."""

    def __init__(self, step=None):
        super().__init__(Optimization(partial(LARS, lr=1), WarmupCosine()))
        self.step, self.batches_after, self.epochs_ended = step, 0, 0

    def validation_step(self, batch, index):
        if self.global_step == self.step:
            self.batches_after += index > 1
            if index == 1:
                os.kill(os.getpid(), signal.SIGTERM)

    def on_train_epoch_end(self):
        self.epochs_ended += 1


@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_steps": 24}], ids=str)
@pytest.mark.parametrize(("step", "interval"), [(16, 1.0), (12, 0.5)])
def test_sigterm_in_a_validation_saves_at_once(step, interval, limit):
    def fitted(module, folder, ckpt_path=None):
        settings = {"enable_checkpointing": True, "val_check_interval": interval, **limit}
        trainer(callbacks=[SafeCheckpoint(folder)], **settings).fit(
            module, StatefulDataLoader(dataset(), 4), loader(2), ckpt_path=ckpt_path
        )
        return module

    with pytest.raises(SystemExit, match="143"):
        fitted(stopped := Validated(step), ".")
    assert saved_step() == step and stopped.batches_after == 0
    resumed = fitted(Validated(), ".", "last.ckpt")
    assert_same(resumed.parameters(), fitted(Validated(), "other").parameters())
    assert stopped.epochs_ended + resumed.epochs_ended == 3


def test_saves_go_beside_their_target_and_not_through_tmpdir(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    run(folder="~/out", max_epochs=1)
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "last.ckpt"]


class Saves(Callback):
    def __init__(self):
        self.steps = []

    def on_save_checkpoint(self, trainer, *_):
        self.steps.append(trainer.global_step)


def saves(callback, *others, **limits):
    optimization, noted = Optimization(partial(LARS, lr=1)), Saves()
    callbacks = [callback, noted, *others]
    fit(optimization, loader(4), callbacks=callbacks, enable_checkpointing=True, **limits)
    return noted.steps


@pytest.mark.parametrize(
    ("every", "steps"), [(None, [8, 13]), (3, [3, 6, 8, 9, 12, 13]), (1, list(range(1, 14)))]
)
def test_it_saves_at_its_interval_after_each_epoch_and_at_the_end(every, steps):
    assert saves(SafeCheckpoint("a/b", every_n_steps=every), max_steps=13) == steps


def test_it_saves_when_the_last_checkpoint_is_old(monkeypatch):
    seconds = []
    monkeypatch.setattr(source, "time", SimpleNamespace(monotonic=lambda: sum(seconds)))
    clock = LambdaCallback(on_train_batch_start=lambda *_: seconds.append(40))
    assert saves(SafeCheckpoint(".", every_n_minutes=2), clock, max_epochs=1) == [3, 6, 8]


def test_its_own_checkpoint_is_no_obstacle_to_a_further_fit():
    callback = SafeCheckpoint(".")
    assert [saves(callback, max_steps=steps) for steps in (1, 2)] == [[1], [2]]


@pytest.mark.parametrize("setting", ["every_n_steps", "every_n_minutes"])
def test_an_interval_is_positive(setting):
    with pytest.raises(ValueError, match=setting):
        SafeCheckpoint(**{setting: 0})
