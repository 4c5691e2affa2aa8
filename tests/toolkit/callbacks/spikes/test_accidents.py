import csv
import math
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from tests.toolkit.callbacks.spikes.runs import (
    ADAM,
    Corrupt,
    Net,
    RaiseLR,
    actions,
    assert_equal_runs,
    batches,
    error_of,
    fit,
    poisoned,
    without,
)
from toolkit.callbacks import NonFiniteGuard, SafeCheckpoint, SpikeGuard

DATA, HELD_OUT = batches(120), batches(10, seed=2)


def test_a_clean_run_is_untouched():
    assert_equal_runs(fit(DATA, guard := SpikeGuard()), fit(DATA))
    assert (guard.events, guard.skipped) == ([], 0)


@pytest.mark.parametrize("factor", [255.0, math.nan, math.inf, 1e15])
def test_one_bad_batch_is_as_if_it_had_not_been(factor):
    guarded = fit(poisoned(DATA, [60], factor), guard := SpikeGuard())
    assert_equal_runs(guarded, fit(without(DATA, [60])))
    [event] = guard.events
    assert (event.step, event.action, event.batches, event.ranks) == (60, "skip", [60], [0])
    assert str(event) in guarded.warned


def test_a_gradient_alone_is_enough_and_its_layer_is_named():
    module = Net()
    module.net[1].bias.register_hook(lambda grad: grad * (1e4 if module.global_step == 60 else 1))
    assert_equal_runs(fit(DATA, guard := SpikeGuard(), module=module), fit(without(DATA, [60])))
    [event] = guard.events
    assert list(event.layers) == ["net.1.bias"] and 1e3 < event.layers["net.1.bias"] < 1e5
    assert "the loss" not in event.cause and "net.1.bias" in event.cause


def test_a_layer_stands_out_against_its_own_past_and_not_by_its_size():
    module = Net()
    module.net[0].weight.register_hook(lambda g: g * (1e-3 if module.global_step == 60 else 1e-6))
    data = [(x, y + 3 * (at == 60)) for at, (x, y) in enumerate(DATA)]
    fit(data, guard := SpikeGuard(), module=module)
    assert next(iter(guard.events[0].layers)) == "net.0.weight"


def test_a_loss_below_zero_is_judged_too():
    class Negative(Net):
        def training_step(self, batch):
            return super().training_step(batch) - 5 + 20 * (self.global_step == 60)

    guarded = fit(DATA, guard := SpikeGuard(), module=Negative())
    assert_equal_runs(guarded, fit(without(DATA, [60])))
    assert "the loss is 15" in guard.events[0].cause


@pytest.mark.parametrize("value", [1e4, math.nan])
def test_a_corrupted_weight_is_undone_and_named(value):
    guarded = fit(DATA, Corrupt(64, value=value), guard := SpikeGuard())
    assert_equal_runs(guarded, fit(without(DATA, range(50, 69))))
    assert actions(guard) == ["rollback"]
    assert "weights of step 50 (net.3.weight had reached" in str(guard.events[-1])
    assert guard.events[-1].batches == [64]


def test_a_ruined_buffer_that_the_loss_depends_on_is_undone():
    class Centred(Net):
        def __init__(self):
            super().__init__()
            self.register_buffer("centre", torch.zeros(2))

        def training_step(self, batch):
            return super().training_step((batch[0], batch[1] - self.centre))

    class Ruin(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            module.centre += 1e3 * (trainer.global_step == 64)

    guarded = fit(DATA, Ruin(), SpikeGuard(), module=Centred())
    assert_equal_runs(guarded, fit(without(DATA, range(50, 69)), module=Centred()))


def test_a_copy_from_just_before_the_trouble_is_not_trusted():
    guarded = fit(DATA, RaiseLR(range(49, 54)), SpikeGuard())  # the copy of step 50 is ruined
    assert_equal_runs(guarded, fit(without(DATA, range(25, 55))))


@pytest.mark.parametrize(("start", "good"), [(64, 50), (44, 25)])
def test_a_loss_that_climbs_ever_faster_is_caught_and_undone_from_its_start(start, good):
    class Drift(Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            if index >= start and not guard.skipped:
                module.net[3].bias.data += 0.03 * 1.4 ** (index - start)

    guarded = fit(DATA, Drift(), guard := SpikeGuard())
    first = guard.events[0].step
    assert first < start + 14
    assert_equal_runs(guarded, fit(without(DATA, range(good, first + 5))))


@pytest.mark.parametrize("length", [2, 3, 5, 30, 150])
@pytest.mark.parametrize("factor", [255.0, math.nan])
def test_a_burst_of_bad_data_leaves_no_trace_and_costs_no_earlier_step(length, factor):
    data = batches(140 + 2 * length)

    class Taken(Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            if index >= 64 + length and guard._policy.course.is_calm and not ends:
                ends.append(index + (guard.events[-1].action == "rollback"))

    ends, guard = [], SpikeGuard()
    guarded = fit(poisoned(data, range(64, 64 + length), factor), guard, Taken())
    assert ends[0] <= 64 + 1.25 * length + 12
    assert_equal_runs(guarded, fit(without(data, range(64, ends[0]))))


def test_the_first_copy_can_tell_bad_data_too():
    guarded = fit(poisoned(DATA, range(16, 24)), guard := SpikeGuard())
    assert actions(guard)[-2:] == ["trial", "rollback"]
    assert_equal_runs(guarded, fit(DATA[29:]))


def test_damaged_weights_are_not_kept_when_the_data_is_bad_as_well():
    data = poisoned(DATA, range(64, 80), 5.0)
    guarded = fit(data, Corrupt(64), guard := SpikeGuard())
    assert actions(guard) == ["rollback", "trial", "rollback"]
    assert error_of(guarded, HELD_OUT) < 0.35


def test_the_totals_are_logged_when_they_change():
    logger = CSVLogger(".", name="", version="")
    module = fit(poisoned(DATA, [40]), Corrupt(64), SpikeGuard(), logger=logger)
    rows = csv.DictReader(Path("metrics.csv").read_text().splitlines())
    logged = [
        [int(row[key]) for key in ("step", "spikes/skipped", "spikes/rollbacks")] for row in rows
    ]
    assert logged[:3] + logged[-1:] == [[0, 0, 0], [40, 1, 0], [64, 2, 0], [68, 6, 1]]
    assert module.trainer.callback_metrics["spikes/rollbacks"] == 1


@pytest.mark.parametrize(
    "saver",
    [
        partial(SafeCheckpoint, ".", every_n_steps=1),
        partial(ModelCheckpoint, ".", every_n_train_steps=1, save_last=True),
        partial(ModelCheckpoint, ".", every_n_train_steps=1),
    ],
    ids=["safe", "last", "latest"],
)
def test_when_going_back_does_not_help_it_stops_and_the_last_file_is_good(saver):
    callbacks = RaiseLR(range(64, 999), 1000), (guard := SpikeGuard()), saver()
    with pytest.raises(FloatingPointError, match=r"has not helped.*lower the lr.*of step 50"):
        fit(batches(300), *callbacks, module=Net(ADAM), enable_checkpointing=True)
    assert actions(guard) == ["rollback"] * 3 + ["pass", "stop"]
    good, files = fit(batches(300)[:50], module=Net(ADAM)), list(Path().glob("[!.]*.ckpt"))
    assert files
    for file in files:
        stored = torch.load(file, weights_only=True)
        torch.testing.assert_close(stored["state_dict"], good.state_dict(), rtol=0, atol=0)
        states = stored["optimizer_states"][0], good.trainer.optimizers[0].state_dict()
        torch.testing.assert_close(*(one["state"] for one in states), rtol=0, atol=0)
    resumed = fit(batches(300), RaiseLR([]), SpikeGuard(), module=Net(ADAM), ckpt_path=files[0])
    assert error_of(resumed, HELD_OUT) < 0.35


def test_data_that_is_never_finite_stops_the_run():
    with pytest.raises(FloatingPointError, match=r"not been finite.*It began at step 40: NaN"):
        fit(poisoned(DATA, range(40, 120), math.nan), SpikeGuard(trial_steps=30))


@pytest.mark.parametrize("ends_early", [False, True])
def test_a_fit_that_ends_in_bad_data_ends_with_good_weights(ends_early):
    class Stop(Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = ends_early and trainer.global_step == 110

    data = poisoned(DATA, range(100, 120))
    guarded = fit(data, SpikeGuard(), Stop(), SafeCheckpoint("."), enable_checkpointing=True)
    assert_equal_runs(guarded, good := fit(DATA[:100]))
    assert any("ends in the middle of trouble" in text for text in guarded.warned)
    torch.testing.assert_close(torch.load("last.ckpt")["state_dict"], good.state_dict())


def test_at_the_last_step_a_bad_batch_costs_nothing_and_a_bad_weight_is_undone():
    assert_equal_runs(fit(poisoned(DATA, [119]), SpikeGuard()), fit(DATA[:119]))
    assert_equal_runs(fit(DATA, Corrupt(119), SpikeGuard()), fit(DATA[:100]))


@pytest.mark.parametrize("order", [1, -1])
def test_beside_a_non_finite_guard_it_goes_first(order):
    guards = [SpikeGuard(), Callback(), NonFiniteGuard()][::order]
    guarded = fit(DATA, Corrupt(64, value=math.nan), *guards)
    assert_equal_runs(guarded, fit(without(DATA, range(50, 69))))


def test_hooks_that_read_the_gradients_still_find_them_in_a_skipped_step():
    class Reading(Net):
        def on_before_optimizer_step(self, optimizer):
            norms.append(nn.utils.get_total_norm([param.grad for param in self.parameters()]))

    norms = []
    guarded = fit(poisoned(DATA, [60]), SpikeGuard(), module=Reading(), gradient_clip_val=1)
    assert_equal_runs(guarded, fit(without(DATA, [60]), gradient_clip_val=1))
    assert len(norms) == 120 and "on_before_optimizer_step" not in vars(guarded)


@pytest.mark.parametrize(
    "setting",
    [{"sigmas": 0}, {"sigmas": math.nan}, {"patience": 1.5}, {"trial_steps": -1}],
    ids=str,
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(ValueError, match=f"{next(iter(setting))} must be"):
        SpikeGuard(**setting)


def test_two_guards_are_an_error():
    class Other(SpikeGuard):
        pass

    with pytest.raises(ValueError, match="one SpikeGuard"):
        fit(DATA, SpikeGuard(), Other())


def test_each_setting_is_applied():
    data = [(x, y + 1.5 * (at == 60)) for at, (x, y) in enumerate(DATA)]
    for sigmas, skipped in ((6, 1), (60, 0)):
        fit(data, guard := SpikeGuard(sigmas))
        assert guard.skipped == skipped
    guarded = fit(DATA, Corrupt(64), SpikeGuard(patience=4, copy_every_n_steps=7))
    assert_equal_runs(guarded, fit(without(DATA, range(56, 73))))
    with pytest.raises(FloatingPointError):
        guard = SpikeGuard(max_rollbacks=1)
        fit(batches(300), RaiseLR(range(64, 999), 1000), guard, module=Net(ADAM))
    assert actions(guard) == ["rollback", "pass", "stop"]
