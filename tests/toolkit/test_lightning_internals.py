"""What `lightning_internals` and `lightning_arguments` assume of the installed Lightning."""

import re
import signal
import subprocess
import sys
from functools import partial
from unittest.mock import MagicMock

import pytest
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.trainer.connectors import data_connector

from tests.modules import Regressor, loader, trainer
from tests.processes import ROOT
from toolkit import Optimization
from toolkit.support import lightning_arguments
from toolkit.support import lightning_internals as internals


def regressor():
    return Regressor(Optimization(partial(torch.optim.SGD, lr=0.1)))


def fit(hooks, **settings):
    runner = trainer(callbacks=[LambdaCallback(**hooks)], **{"max_epochs": 2} | settings)
    runner.fit(regressor(), loader())
    return runner


def test_no_other_module_reaches_inside():
    inside = re.compile(
        r"(trainer|strategy|launcher)\._|fit_loop|\.procs\b|from lightning.* _[a-z]"
    )
    sources = [path for name in ("toolkit", "recipes") for path in (ROOT / name).rglob("*.py")]
    found = [path.name for path in sources if inside.search(path.read_text(encoding="utf-8"))]
    assert sorted(found) == ["lightning_internals.py", "lightning_loop.py", "lightning_names.py"]


def test_lightnings_classes_are_known_by_name_and_only_they():
    class Timer:
        pass

    runner = trainer(max_time={"seconds": 1})
    (timer,) = internals.lightnings_callbacks(runner, "Timer")
    assert timer.time_remaining() == 1 and not internals.is_lightnings(Timer(), "Timer")


def test_the_loaded_checkpoint_and_the_count_of_batches():
    fit({}, max_epochs=1).save_checkpoint("one.ckpt")
    seen = []

    def note(trainer, *_):
        seen.append(
            (
                internals.loaded_checkpoint(trainer).get("global_step"),
                internals.batches_done(trainer),
            )
        )

    hooks = LambdaCallback(on_fit_start=note, on_train_batch_start=note)
    trainer(max_steps=6, callbacks=[hooks]).fit(regressor(), loader(), ckpt_path="one.ckpt")
    assert seen == [(4, 0), (None, 4), (None, 5)]


def test_a_skipped_prepare_data_starts_no_barrier(monkeypatch):
    class Data(LightningDataModule):
        def prepare_data(self):
            pass

        def train_dataloader(self):
            return loader()

    monkeypatch.setattr(data_connector, "_InfiniteBarrier", barrier := MagicMock())
    trainer(max_steps=1).fit(regressor(), data := Data())
    assert barrier.call_count == 1
    internals.skip_prepare_data(data)
    trainer(max_steps=1).fit(regressor(), data)
    assert barrier.call_count == 1


def test_the_trainers_callbacks_data_and_validation_loaders():
    class Validating(Regressor):
        def validation_step(self, batch):
            pass

    class Data(LightningDataModule):
        train_dataloader = val_dataloader = lambda _: batches

    seen, batches = [], loader()
    note = LambdaCallback(on_train_start=lambda t, _: seen.append(internals.validation_loaders(t)))
    runner, model = (
        trainer(max_steps=1, num_sanity_val_steps=0),
        Validating(regressor().optimization),
    )
    assert internals.attached_trainer(model) is internals.datamodule_of(runner) is None
    internals.callbacks_of(runner).append(note)
    runner.fit(model, data := Data())
    assert seen == [batches] and internals.datamodule_of(runner) is data
    assert internals.attached_trainer(model) is runner


def test_our_sigterm_handler_takes_the_place_of_lightnings():
    calls, hooks = (
        [],
        LambdaCallback(on_train_batch_start=lambda *_: signal.raise_signal(signal.SIGTERM)),
    )
    runner = trainer(max_steps=2, callbacks=[hooks])
    with internals.sigterm_taken_over(runner, lambda *_: calls.append(runner.global_step)):
        runner.fit(regressor(), loader())
    assert calls == [0, 1] and not runner.received_sigterm
    assert runner._signal_connector._sigterm_notifier_fn.__self__ is runner._signal_connector


def test_a_loader_can_tell_which_batch_it_is_asked_for():
    class Batches:
        def __len__(self):
            return 3

        def __iter__(self):
            for _ in range(3):
                asked.append(internals.next_batch_index(runner))
                yield next(iter(loader()))

    asked = []
    (runner := trainer(max_epochs=2)).fit(regressor(), Batches())
    assert asked == [0, 1, 2] * 2


def test_a_checkpoint_can_be_given_an_earlier_position():
    positions = []
    runner = fit({"on_train_epoch_end": lambda t, _: positions.append(internals.loop_position(t))})
    runner.save_checkpoint("usual.ckpt")
    ours, usual = internals.checkpoint_without_barrier(runner), torch.load("usual.ckpt")
    assert ours.keys() == usual.keys() and ours["loops"] == usual["loops"]
    assert internals.epochs_done(ours) == 2
    internals.set_loop_position(ours, positions[0])
    assert internals.epochs_done(ours) == 1


def test_a_closed_epoch_resumes_with_the_next_ones_first_batch():
    def save(runner, _):
        internals.close_ended_epoch(checkpoint := internals.checkpoint_without_barrier(runner))
        torch.save(checkpoint, "epoch.ckpt")

    fit({"on_train_epoch_end": save}, max_epochs=1)
    seen = []
    note = LambdaCallback(on_train_batch_start=lambda t, *a: seen.append((t.current_epoch, a[-1])))
    trainer(max_steps=6, callbacks=[note]).fit(regressor(), loader(), ckpt_path="epoch.ckpt")
    assert seen == [(1, 0), (1, 1)]


def test_launchers_and_their_processes():
    spawning, launching = (trainer(devices=3, strategy=s).strategy for s in ("ddp_spawn", "ddp"))
    for strategy in (spawning, launching):
        strategy._configure_launcher()
    launcher = launching.launcher
    assert internals.spawns_all_ranks(spawning.launcher) and not internals.spawns_all_ranks(
        launcher
    )
    observed = launcher.procs
    for started in (1, 2):
        observed.append(process := subprocess.Popen([sys.executable, "-c", ""]))
        process.wait()
        assert len(internals.adopt_ranks(launcher)) == (started == 2) * 2
    assert observed == [] and len(internals.launched_ranks(launcher)) == 2


def test_the_form_in_which_a_lightning_cli_stores_arguments(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    words = ["--model=tests.modules.Regressor", "--model.optimization.optimizer=torch.optim.SGD"]
    stored = dict(LightningCLI(args=words, run=False).model.hparams)
    plain = lightning_arguments.without_parser_marks(stored)
    assert plain.keys() == {"optimization", "norm"} and lightning_arguments.goes_through_a_parser(
        stored
    )
    assert (
        lightning_arguments.as_parsed_arguments(
            lightning_arguments.stored_class_path(stored, object), plain
        )
        == stored
    )


def test_load_from_checkpoint_reads_the_older_keys_and_rejects_an_instance():
    checkpoint = internals.checkpoint_without_barrier(fit({}, max_steps=1))
    del checkpoint["hyper_parameters"]["norm"]
    for key in ("hparams", "module_arguments"):
        torch.save(older := checkpoint | {key: {"norm": "RMSNorm"}}, "older.ckpt")
        with pytest.warns(UserWarning, match="net.1.bias"):
            model = Regressor.load_from_checkpoint("older.ckpt", strict=False)
        assert (
            model.hparams.norm == lightning_arguments.stored_arguments(older)["norm"] == "RMSNorm"
        )
    with pytest.raises(TypeError, match="cannot be called on an instance"):
        model.load_from_checkpoint("older.ckpt")
