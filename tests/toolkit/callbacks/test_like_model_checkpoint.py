"""SafeCheckpoint beside a plain ModelCheckpoint, on the local disk and at an address."""

import io
import pickle
import sys
import time
import uuid
from functools import partial
from pathlib import Path

import fsspec
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import AsyncCheckpointIO, CheckpointIO, TorchCheckpointIO

from tests.modules import Regressor, loader, trainer
from tests.optimizer_cases import assert_same
from tests.processes import quick_spawn
from toolkit import Optimization
from toolkit.callbacks import SafeCheckpoint

pytestmark = pytest.mark.filterwarnings("ignore")
KINDS = (partial(ModelCheckpoint, save_last=True), SafeCheckpoint)


class Scored(Regressor):
    """Its score is best after 8 steps."""

    def __init__(self):
        super().__init__(Optimization(partial(torch.optim.SGD, lr=0.1, momentum=0.9)))

    def validation_step(self, batch):
        self.log("score", abs(self.global_step - 8.0))

    def test_step(self, batch):
        self.log("loss", self.training_step(batch))


class Slow(TorchCheckpointIO):
    def save_checkpoint(self, *args, **kwargs):
        time.sleep(0.05)
        super().save_checkpoint(*args, **kwargs)


class OwnFormat(TorchCheckpointIO):
    """It writes a pickle, and a note beside it."""

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        for name, content in ((path, pickle.dumps(checkpoint)), (f"{path}.note", b"saved")):
            with fsspec.open(str(name), "wb", auto_mkdir=True) as file:
                file.write(content)

    def load_checkpoint(self, path, *_, **__):
        with fsspec.open(str(path), "rb") as file:
            return pickle.load(file)


class Elsewhere(CheckpointIO):
    stored = {}

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        torch.save(checkpoint, content := io.BytesIO())
        self.stored[str(path)] = content.getvalue()

    def load_checkpoint(self, path, *_, **__):
        return torch.load(io.BytesIO(self.stored[str(path)]))

    def remove_checkpoint(self, path):
        del self.stored[str(path)]


@pytest.fixture(params=["local", "memory"])
def root(request):
    return f"memory://{uuid.uuid4().hex}" if request.param == "memory" else str(Path.cwd())


def fitted(*callbacks, ckpt_path=None, **settings):
    settings = {"max_epochs": 3, "enable_checkpointing": True} | settings
    runner = trainer(callbacks=list(callbacks), **settings)
    runner.fit(Scored(), loader(), loader(), ckpt_path=ckpt_path)
    return runner


def names(folder):
    files, path = fsspec.core.url_to_fs(folder)
    return sorted(Path(name).name for name in files.find(path))


def outcome(saver, runner):
    """The files, and the step and the weights in the last and in the best."""
    read = runner.strategy.checkpoint_io.load_checkpoint
    paths = filter(None, (saver.last_model_path, saver.best_model_path))
    stored = [(Path(path).name, read(path)) for path in paths]
    weights = [
        (
            name,
            one["global_step"],
            [w.tolist() for w in one["state_dict"].values()],
            "optimizer_states" in one,
        )
        for name, one in stored
    ]
    return names(saver.dirpath), weights, saver.best_model_score


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_steps": 6},
        {"accumulate_grad_batches": 2},
        {"val_check_interval": 2},
        {"check_val_every_n_epoch": 3},
        {"limit_train_batches": 2},
        {"overfit_batches": 2},
        {"num_sanity_val_steps": -1},
        {"precision": "bf16-mixed"},
        {"reload_dataloaders_every_n_epochs": 1},
    ],
    ids=str,
)
def test_under_each_trainer_option(root, settings):
    savers = [kind(f"{root}/{n}", monitor="score", save_top_k=-1) for n, kind in enumerate(KINDS)]
    plain, safe = (outcome(saver, fitted(saver, **settings)) for saver in savers)
    assert plain == safe and len(plain[0]) > 1


@pytest.mark.parametrize(
    "options",
    [
        {"filename": "{step}"},
        {"save_top_k": -1, "every_n_train_steps": 3},
        {"save_top_k": -1, "every_n_epochs": 3},
        {"monitor": "score", "mode": "max", "save_top_k": 2},
        {"filename": "weights", "save_weights_only": True},
    ],
    ids=str,
)
def test_with_each_of_its_options(root, options):
    savers = [kind(dirpath=f"{root}/{n}", **options) for n, kind in enumerate(KINDS)]
    plain, safe = (outcome(saver, fitted(saver)) for saver in savers)
    assert plain == safe


@pytest.mark.parametrize(
    "plugin",
    [
        TorchCheckpointIO,
        OwnFormat,
        Elsewhere,
        AsyncCheckpointIO,
        lambda: AsyncCheckpointIO(Slow()),
        lambda: AsyncCheckpointIO(OwnFormat()),
        lambda: AsyncCheckpointIO(Elsewhere()),
    ],
)
def test_through_each_checkpoint_io(root, plugin):
    outcomes, unbroken = [], fitted(enable_checkpointing=False, max_epochs=4).lightning_module
    for number, kind in enumerate(KINDS):
        make = partial(kind, f"{root}/{number}", filename="{step}", save_top_k=-1)
        outcomes.append(outcome(saver := make(), fitted(saver, plugins=[plugin()])))
        earlier = f"{saver.dirpath}/step=4.ckpt"  # so that last.ckpt must be known by its id
        resumed = fitted(make(), plugins=[plugin()], ckpt_path=earlier, max_epochs=4)
        assert_same(resumed.lightning_module.parameters(), unbroken.parameters())
    assert outcomes[0] == outcomes[1]


def test_fast_dev_run_saves_nothing_and_minds_no_other_run(root):
    fitted(SafeCheckpoint(f"{root}/a"))
    for folder in ("a", "b"):
        fitted(SafeCheckpoint(f"{root}/{folder}"), fast_dev_run=True)
    assert names(root) == ["last.ckpt"]


@pytest.mark.parametrize("kind", KINDS)
def test_checkpoints_that_are_turned_off_are_an_error(kind):
    with pytest.raises(Exception, match="enable_checkpointing=False"):
        fitted(kind("run"), enable_checkpointing=False)


@pytest.mark.parametrize("order", [1, -1])
def test_best_is_that_of_the_callback_with_a_monitor(root, order):
    best = ModelCheckpoint(f"{root}/best", monitor="score")
    runner = fitted(*[SafeCheckpoint(f"{root}/run"), best][::order])
    runner.test(dataloaders=loader(), ckpt_path="best", verbose=False)
    assert runner.ckpt_path == best.best_model_path and runner.ckpt_path.endswith("step=8.ckpt")


def test_best_is_the_latest_without_a_monitor(root):
    runners = [fitted(kind(f"{root}/{number}")) for number, kind in enumerate(KINDS)]
    plain, safe = (
        one.test(dataloaders=loader(), ckpt_path="best", verbose=False) for one in runners
    )
    assert plain == safe


@pytest.mark.parametrize("is_given", [True, False])
def test_last_starts_a_run_and_then_continues_it(root, is_given):
    for epochs, start in ((1, None), (2, f"{root}/last.ckpt")):
        saver = SafeCheckpoint(root if is_given else None)
        runner = fitted(saver, default_root_dir=root, ckpt_path="last", max_epochs=epochs)
        assert runner.ckpt_path == start and runner.global_step == 4 * epochs
    assert names(root) == ["last.ckpt"] and (root.startswith("/") or not list(Path().iterdir()))


def test_lightnings_requeue_goes_on_and_another_run_is_refused(root):
    class Requeue(Callback):
        def on_train_batch_end(self, runner, *_):
            if runner.global_step == 6:
                runner.save_checkpoint(f"{root}/hpc_ckpt_1.ckpt")
                sys.exit()

    with pytest.raises(SystemExit):
        fitted(SafeCheckpoint(), Requeue(), default_root_dir=root)
    assert fitted(SafeCheckpoint(), default_root_dir=root, ckpt_path="hpc").global_step == 12
    fitted(SafeCheckpoint(f"{root}/other"), max_epochs=1)
    with pytest.raises(FileExistsError, match="another run"):
        fitted(SafeCheckpoint(root), ckpt_path=f"{root}/other/last.ckpt")


def test_loggers_are_told_of_the_last_file():
    class Uploading(CSVLogger):
        def after_save_checkpoint(self, saver):
            told.append(torch.load(saver.last_model_path)["global_step"])

    told = []
    fitted(SafeCheckpoint(), logger=Uploading("logs"))
    assert told == [4, 8, 12] and Path("logs/lightning_logs/version_0/last.ckpt").is_file()


@pytest.mark.slow
def test_best_is_known_after_spawned_ranks():
    savers = SafeCheckpoint("run"), ModelCheckpoint("best", monitor="score")
    runner = fitted(*savers, strategy=quick_spawn())
    assert runner.checkpoint_callback.best_model_path.endswith("step=8.ckpt")


@pytest.mark.parametrize("options", [{"save_last": False}, {"save_last": "link"}, {"dirpath": "b"}])
def test_options_that_it_cannot_follow_are_errors(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        SafeCheckpoint("a", **options)
