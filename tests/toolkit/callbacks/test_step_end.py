"""Stops, checkpoints and monitors refer to the end of a step, in any order of callbacks."""

import signal
from functools import partial
from itertools import permutations
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, seed_everything
from lightning.pytorch.callbacks import EMAWeightAveraging, LambdaCallback, ModelCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException

from tests.modules import Regressor, dataset, loader, trainer
from tests.processes import quick_spawn
from toolkit import Optimization
from toolkit.callbacks import CollapseMonitor, NonFiniteGuard, SafeCheckpoint

pytestmark = pytest.mark.filterwarnings("ignore")


class Student(Regressor):
    def __init__(self, bad_step=None):
        super().__init__(Optimization(partial(torch.optim.SGD, lr=0.1)), "BatchNorm1d")
        self.register_buffer("teacher", torch.zeros(6, 6))
        self.bad_step, self.updates = bad_step, 0

    def training_step(self, batch):
        loss = super().training_step(batch) * (1 + torch.rand(()))
        return loss * torch.nan if self.global_step == self.bad_step else loss

    def on_train_batch_end(self, *_):
        self.teacher.lerp_(self.net[0].weight.detach(), 0.5)
        self.updates += 1

    def validation_step(self, batch):
        pass


def run(*callbacks, ckpt_path=None, model=None, **settings):
    seed_everything(0, verbose=False)
    model, settings = model or Student(), {"max_epochs": 3, "num_sanity_val_steps": 0} | settings
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    runner = trainer(callbacks=list(callbacks), enable_checkpointing=saves, **settings)
    runner.fit(model, loader(shuffle=True), loader(), ckpt_path=ckpt_path)
    return model


def assert_same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def at(hook, step, action):
    """A callback that acts once, at that step."""

    def act(runner, *_):
        if runner.global_step == step and actions:
            actions.pop()()

    actions = [action]
    return LambdaCallback(**{hook: act})


def interrupt():
    raise KeyboardInterrupt


def saved_step():
    return torch.load("last.ckpt")["global_step"]


terminate = partial(signal.raise_signal, signal.SIGTERM)
ctrl_c = partial(signal.raise_signal, signal.SIGINT)


@pytest.fixture(autouse=True)
def _ctrl_c():
    """Lightning leaves Ctrl-C ignored after one, and a test's worker may start with it so."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


class Swap(Callback):
    """Other weights for the length of a validation, by a user's own callback."""

    def on_validation_start(self, runner, module):
        module.net[0].weight.data.neg_()

    on_validation_end = on_validation_start


@pytest.mark.parametrize("average", [partial(EMAWeightAveraging, decay=0.9), Swap])
def test_a_monitor_measures_the_models_own_weights_in_any_order(average):
    def spread(order):
        callbacks = [CollapseMonitor(dataset()), average()]
        return run(*(callbacks[n] for n in order)).trainer.callback_metrics["val/feature_std"]

    assert spread([0, 1]) == spread([1, 0]) == spread([0])


@pytest.mark.parametrize("order", list(permutations(range(3))))
@pytest.mark.parametrize("action", [terminate, interrupt])
def test_a_stop_in_a_validation_saves_at_once_with_the_models_own_weights(action, order):
    stop = at("on_validation_batch_start", 8, action)
    callbacks = [EMAWeightAveraging(decay=0.9), SafeCheckpoint("."), stop]
    with pytest.raises(SystemExit):
        run(*(callbacks[n] for n in order))
    assert saved_step() == 8
    resumed = run(EMAWeightAveraging(decay=0.9), ckpt_path="last.ckpt")
    assert_same(resumed, run(EMAWeightAveraging(decay=0.9)))


def test_a_swap_that_it_cannot_undo_lets_the_validation_finish():
    with pytest.raises(SystemExit, match="143"):
        run(Swap(), SafeCheckpoint("."), at("on_validation_batch_start", 8, terminate))
    assert saved_step() == 8
    assert_same(run(Swap(), ckpt_path="last.ckpt"), run())


@pytest.mark.parametrize(
    "saver",
    [
        partial(SafeCheckpoint, ".", every_n_steps=1),
        partial(ModelCheckpoint, ".", "last", every_n_train_steps=1),
    ],
)
def test_a_checkpoint_has_what_the_modules_hook_did_and_that_runs_once(saver):
    def compare(runner, module, *_):
        if runner.global_step % 4:
            checked.append(torch.load("last.ckpt")["state_dict"]["teacher"].equal(module.teacher))

    checked = []
    model = run(saver(), LambdaCallback(on_train_batch_start=compare))
    assert checked == [True] * 9 and model.updates == 12
    assert "on_train_batch_end" not in vars(model) and "save_checkpoint" not in vars(model.trainer)


def test_a_module_may_save_from_its_own_hook():
    class Saving(Student):
        def on_train_batch_end(self, *given):
            super().on_train_batch_end(*given)
            self.trainer.save_checkpoint(f"{self.global_step}.ckpt")

    unbroken = run(model=Saving())
    assert unbroken.updates == 12
    assert_same(run(ckpt_path="6.ckpt"), unbroken)


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize(
    ("hook", "action", "saved"),
    [
        ("on_before_backward", ctrl_c, 4),
        ("on_before_backward", interrupt, 3),
        ("on_before_backward", lambda: ctrl_c() or ctrl_c(), 3),
        ("on_train_batch_start", interrupt, 3),
        ("on_train_batch_end", interrupt, 3),
    ],
)
def test_ctrl_c_saves_the_last_whole_step(hook, action, saved, accumulation):
    settings = {"accumulate_grad_batches": accumulation}
    with pytest.raises(SystemExit, match="1"):
        run(at(hook, 3, action), SafeCheckpoint("."), **settings)
    assert saved_step() == saved and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert_same(run(ckpt_path="last.ckpt", **settings), run(**settings))


def test_weights_that_were_being_changed_are_not_saved():
    class Interrupted(Student):
        def optimizer_step(self, *args, **kwargs):
            super().optimizer_step(*args, **kwargs)
            if self.global_step == 7:
                raise KeyboardInterrupt

    with pytest.raises(SystemExit):
        run(SafeCheckpoint("."), model=Interrupted())
    assert saved_step() == 4


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_guards_stop_saves_the_last_whole_step(accumulation):
    settings = {"accumulate_grad_batches": accumulation}
    with pytest.raises(FloatingPointError):
        run(NonFiniteGuard(), SafeCheckpoint("."), model=Student(bad_step=5), **settings)
    assert saved_step() == 5
    assert_same(run(ckpt_path="last.ckpt", **settings), run(**settings))


@pytest.mark.slow
def test_and_on_two_spawned_ranks():
    callbacks, ranks = (NonFiniteGuard(), SafeCheckpoint(".")), {"devices": 2}
    with pytest.raises(Exception, match="NaN or infinity"):
        run(*callbacks, model=Student(bad_step=3), strategy=quick_spawn(), **ranks)
    assert saved_step() == 3 and len(torch.load("last.ckpt")["layerwise_resume"]["ranks"]) == 2


def test_two_safe_checkpoints_both_save_at_a_stop():
    with pytest.raises(SystemExit, match="143"):
        run(SafeCheckpoint("a"), SafeCheckpoint("b"), at("on_before_backward", 1, terminate))
    assert [torch.load(f"{name}/last.ckpt")["global_step"] for name in "ab"] == [2, 2]


def test_without_handle_signals_sigterm_is_lightnings():
    with pytest.raises(SIGTERMException):
        run(SafeCheckpoint(".", handle_signals=False), at("on_before_backward", 1, terminate))
    assert not Path("last.ckpt").exists()


def test_sigterm_ends_with_143_where_its_exception_takes_no_argument(monkeypatch):
    """That is the constructor on Lightning's main branch."""
    monkeypatch.setattr(SIGTERMException, "__init__", lambda self: SystemExit.__init__(self, 143))
    with pytest.raises(SIGTERMException) as stop:
        run(SafeCheckpoint("."), at("on_before_backward", 1, terminate))
    assert stop.value.code == 143 and saved_step() == 2
