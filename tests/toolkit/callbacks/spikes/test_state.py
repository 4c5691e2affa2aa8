"""All that a run holds goes back, and a resume decides as the unbroken run does."""

import math
import random
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EMAWeightAveraging
from lightning.pytorch.plugins import MixedPrecision
from schedulefree import AdamWScheduleFree
from timm.optim import MADGRAD, Adan, Lookahead
from torch import nn

from tests.modules import SaveAt
from tests.toolkit.callbacks.spikes.runs import (
    ADAM,
    SGD,
    Corrupt,
    Net,
    RaiseLR,
    Taught,
    actions,
    assert_equal_runs,
    batches,
    fit,
    poisoned,
    without,
)
from toolkit import Optimization, OptimizerMixin, WarmupCosine
from toolkit.callbacks import SpikeGuard
from toolkit.optim import LAMB, LARS, LaProp, LARSWrapper, Muon

DATA, UNDONE = batches(90), range(50, 69)  # by a corruption before batch 64


def schedule_free(params):
    (optimizer := AdamWScheduleFree(params, lr=0.01)).train()
    return optimizer


@pytest.mark.parametrize(
    "optimizer",
    [
        ADAM,
        partial(ADAM, fused=True),
        partial(LARS, lr=1.0),
        partial(LAMB, lr=0.01),
        partial(LaProp, lr=0.01, backend="foreach"),
        partial(Adan, lr=0.01),
        partial(MADGRAD, lr=0.003),
        partial(torch.optim.Rprop, lr=0.003, step_sizes=(1e-6, 0.01)),
        partial(torch.optim.LBFGS, lr=0.05, max_iter=2, history_size=3),
        schedule_free,
        lambda params: Lookahead(ADAM(params)),
        lambda params: LARSWrapper(SGD(params, lr=1.0)),
    ],
    ids=lambda one: getattr(one, "func", one).__name__,
)
def test_any_optimizer_skips_and_goes_back_whole(optimizer):
    guarded = fit(poisoned(DATA, [80]), Corrupt(64), SpikeGuard(), module=Net(optimizer))
    assert_equal_runs(guarded, fit(without(DATA, UNDONE, [80]), module=Net(optimizer)))


def test_going_back_to_the_start_forgets_the_optimizers_state():
    guarded = fit(DATA, Corrupt(20), SpikeGuard(), module=Net(ADAM))
    assert_equal_runs(guarded, fit(DATA[25:], module=Net(ADAM)))


def test_a_check_at_the_start_gives_the_state_back():
    guarded = fit(poisoned(DATA, [20, 21]), SpikeGuard(), module=Net(ADAM))
    assert_equal_runs(guarded, fit(without(DATA, range(20, 24)), module=Net(ADAM)))


class Average(Callback):
    def on_train_start(self, trainer, module):
        self.shadow = {name: p.detach().clone() for name, p in module.named_parameters()}

    def on_train_batch_end(self, trainer, module, *_):
        for name, param in module.named_parameters():
            self.shadow[name].lerp_(param.detach(), 0.1)


@pytest.mark.parametrize("order", [1, -1])
def test_a_teacher_and_averages_go_back(order):
    own, plain = Average(), Average()
    callbacks = [own, EMAWeightAveraging(decay=0.9), SpikeGuard()][::order]
    guarded = fit(DATA, Corrupt(64), *callbacks, module=Taught())
    # Lightning's average is in the model when the fit is over.
    oracle = fit(without(DATA, UNDONE), plain, EMAWeightAveraging(decay=0.9), module=Taught())
    assert_equal_runs(guarded, oracle)
    torch.testing.assert_close(own.shadow, plain.shadow, rtol=0, atol=0)


def test_with_accumulation_the_whole_step_goes_and_its_bad_batch_is_named():
    data, settings = batches(272), {"accumulate_grad_batches": 3}  # the last step is short
    guarded = fit(poisoned(data, [121]), Corrupt(196), guard := SpikeGuard(), **settings)
    oracle = fit(without(data, range(120, 123), range(153, 210)), **settings)
    assert_equal_runs(guarded, oracle)
    assert (guard.events[0].step, guard.events[0].batches) == (40, [121])


def scaled(scale=1024.0):
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=scale))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("factor", [8.0, 255.0, math.nan])
def test_bad_data_leaves_a_grad_scaler_as_it_was(fused, factor):
    optimizer = partial(ADAM, fused=fused)
    data, plugin = poisoned(DATA, [40, 45], factor), scaled()
    guarded = fit(data, Corrupt(66), SpikeGuard(), module=Net(optimizer), plugins=plugin)
    oracle = fit(without(DATA, [40, 45], range(52, 71)), module=Net(optimizer), plugins=scaled())
    assert_equal_runs(guarded, oracle)
    assert plugin.scaler.get_scale() == 1024


@pytest.mark.parametrize("fused", [False, True])
def test_a_scalers_own_overflow_is_left_to_it(fused):
    def run(*callbacks):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, growth_interval=4)
        plugin = MixedPrecision("16-mixed", "cpu", scaler)
        return fit(DATA, *callbacks, module=Net(partial(ADAM, fused=fused)), plugins=plugin)

    assert_equal_runs(run(guard := SpikeGuard()), run())
    assert not guard.events


class TwoOptimizers(Net):
    def __init__(self, shares_a_loss):
        super().__init__()
        self.automatic_optimization, self.shares_a_loss = False, shares_a_loss

    def configure_optimizers(self):
        return SGD(self.net[:3].parameters()), ADAM(self.net[3].parameters())

    def training_step(self, batch):
        for place, optimizer in enumerate(self.optimizers()):
            if not (place and self.shares_a_loss):
                self.zero_grad()
                self.manual_backward(super().training_step(batch))
            optimizer.step()


@pytest.mark.parametrize("shares_a_loss", [False, True])
def test_several_optimizers_skip_and_go_back_together(shares_a_loss):
    module = TwoOptimizers(shares_a_loss)
    guarded = fit(poisoned(DATA, [40]), Corrupt(65), SpikeGuard(), module=module)
    oracle = fit(without(DATA, [40], range(51, 70)), module=TwoOptimizers(shares_a_loss))
    assert_equal_runs(guarded, oracle)


def test_sparse_gradients_and_lazy_layers():
    class Sparse(Net):
        def __init__(self):
            super().__init__(partial(SGD, momentum=0.5))
            torch.manual_seed(0)
            self.table, self.net[0] = nn.Embedding(4, 2, sparse=True), nn.LazyLinear(16)

        def training_step(self, batch):
            rows = self.table((batch[0][:, 0] > 0).long())
            return super().training_step((batch[0], batch[1] - 0.1 * rows))

    guarded = fit(DATA, Corrupt(64), SpikeGuard(), module=Sparse())
    oracle = fit(without(DATA, UNDONE), module=Sparse())
    torch.testing.assert_close(guarded.state_dict(), oracle.state_dict())


class Mixed(OptimizerMixin, Taught):
    def __init__(self):
        super().__init__()
        optimizer = partial(Muon, lr=0.02, precision="float32")
        self.optimization = Optimization(
            optimizer, WarmupCosine(warmup_steps=5), exact_resume=False
        )

    configure_optimizers = OptimizerMixin.configure_optimizers


# A burst, a corruption and a high lr: the saves fall into every state that the guard has.
EVENTFUL = poisoned(batches(170), [30, *range(40, 60)])
STEPS = (1, 27, 31, 41, 42, 43, 44, 51, 52, 62, 63, 64, 101, 102, 103, 104, 105, 133, 139)


def accidents():
    return Corrupt(100), RaiseLR(range(130, 136))


@pytest.mark.parametrize("kind", [partial(Taught, ADAM), Mixed])
def test_a_resume_from_any_step_decides_as_the_unbroken_run(kind):
    callbacks = accidents()[: 1 if kind is Mixed else 2]
    whole = fit(EVENTFUL, SaveAt(*STEPS), *callbacks, guard := SpikeGuard(), module=kind())
    assert actions(guard)[:3] == ["trial", "rollback", "rollback"]
    for step in STEPS[:: 3 if kind is Mixed else 1]:
        again = SpikeGuard()
        resumed = fit(EVENTFUL, *callbacks, again, module=kind(), ckpt_path=f"{step}.ckpt")
        assert_equal_runs(resumed, whole)
        assert (again.events, again.skipped) == (guard.events, guard.skipped)


def test_a_fit_that_ended_in_trouble_resumes_as_the_unbroken_run():
    stopped = fit(EVENTFUL, SpikeGuard(), SaveAt(48), max_steps=48)
    assert_equal_runs(stopped, fit(without(EVENTFUL[:40], [30])))
    resumed = fit(EVENTFUL, again := SpikeGuard(), ckpt_path="48.ckpt")
    assert_equal_runs(resumed, fit(EVENTFUL, guard := SpikeGuard()))
    assert again.events == guard.events


def test_it_can_join_or_leave_a_run_that_is_resumed():
    fit(DATA, SaveAt(30))
    joined = fit(DATA, Corrupt(50), SpikeGuard(), SaveAt(60), ckpt_path="30.ckpt")
    assert_equal_runs(joined, oracle := fit(without(DATA, range(30, 55))))
    assert_equal_runs(fit(DATA, ckpt_path="60.ckpt"), oracle)


def test_a_checkpoint_holds_one_more_copy_and_no_buffer_that_the_module_leaves_out():
    module = Net()
    module.register_buffer("private", torch.full((77,), 12345.0), persistent=False)
    fit(DATA, SpikeGuard(), SaveAt(40), module=module)
    kept = torch.load("40.ckpt")["callbacks"]["SpikeGuard"]["run"]["copies"]["kept"]
    assert list(kept) == ["good"] and "private" not in str(kept)


def test_the_module_hears_of_each_swap_of_its_weights():
    class Caching(Net):
        def on_rollback(self):
            heard.append(self.global_step)

    heard = []
    fit(DATA, Corrupt(64), SpikeGuard(), module=Caching())
    assert heard == [66, 68, 69]


@pytest.mark.parametrize("seed", [0, 1, 6, 66])
def test_any_mix_of_accidents_leaves_finite_weights_and_resumes_alike(seed):
    choose, data = random.Random(seed), batches(130)
    for factor in choose.choices([3.0, 255.0, math.nan], k=3):
        start = choose.randrange(6, 130)
        data = poisoned(data, range(start, start + choose.choice([1, 2, 3, 8, 30])), factor)
    corrupt = Corrupt(*choose.sample(range(6, 130), 2), value=choose.choice([3, 1e4, math.nan]))
    start, saves = choose.randrange(6, 130), choose.sample(range(1, 130), 3)
    raised = RaiseLR(range(start, start + choose.choice([0, 5, 99])))

    def run(*callbacks, **settings):
        guard, module = SpikeGuard(copy_every_n_steps=12, trial_steps=35), Taught(ADAM)
        with suppress(FloatingPointError):
            fit(data, corrupt, raised, guard, *callbacks, module=module, **settings)
        return module, [str(event) for event in guard.events]

    whole, events = run(SaveAt(*saves))
    for path in Path().glob("*.ckpt"):
        resumed, again = run(ckpt_path=path)
        assert again == events
        assert_equal_runs(resumed, whole)  # which no NaN passes
    assert all(param.isfinite().all() for param in whole.parameters())


class Subclassed(torch.optim.AdamW):
    def __init__(self, params, **settings):
        super().__init__(params, **settings)


def test_going_back_keeps_a_setting_that_has_changed_since_the_copy():
    class Change(Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            if index == 60:
                trainer.optimizers[0].param_groups[0]["eps"] = 0.002

    module = fit(DATA, Change(), Corrupt(64), guard := SpikeGuard(), module=Net(Subclassed))
    assert guard.rollbacks == 1 and module.trainer.optimizers[0].param_groups[0]["eps"] == 0.002
