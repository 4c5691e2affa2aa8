"""What only looks like an accident must be learnt."""

import pytest
import torch
from lightning.pytorch import Callback
from torch import nn
from torch.utils.data import DataLoader

from examples.gan import CENTRE, GAN, SPREAD
from tests.modules import trainer
from tests.toolkit.callbacks.spikes.runs import (
    ADAM,
    SGD,
    Net,
    RaiseLR,
    actions,
    assert_equal_runs,
    batches,
    error_of,
    fit,
    poisoned,
)
from toolkit import OptimizerMixin
from toolkit.callbacks import SpikeGuard

DATA, HELD_OUT = batches(400), batches(10, seed=2)


def flipped(data):
    return [(inputs, -targets) for inputs, targets in data]


@pytest.mark.parametrize("optimizer", [SGD, ADAM])
@pytest.mark.parametrize("length", [200, 400], ids=["ends on trial", "accepted"])
def test_a_lasting_change_is_learnt(optimizer, length):
    data = DATA[:64] + flipped(DATA[64:length])
    guarded = fit(data, guard := SpikeGuard(), module=Net(optimizer))
    plain = fit(data, module=Net(optimizer))
    assert error_of(guarded, flipped(HELD_OUT)) < 1.1 * error_of(plain, flipped(HELD_OUT))
    assert actions(guard) == ["trial", "accept"][: length // 200]


@pytest.mark.parametrize("length", range(116, 122))
def test_a_fit_that_ends_just_when_a_check_is_due_keeps_what_it_has_learnt(length):
    guarded = fit(DATA[:64] + flipped(DATA[64:length]), SpikeGuard())
    assert error_of(guarded, flipped(HELD_OUT)) < 0.6


def test_after_a_change_the_new_data_is_guarded():
    data = poisoned(DATA[:64] + flipped(DATA[64:]), [330])
    guarded = fit(data, guard := SpikeGuard())
    assert guard.events[-1].step == 330 and error_of(guarded, flipped(HELD_OUT)) < 0.35


def test_a_trial_that_does_worse_than_the_old_weights_stops():
    data, raised = DATA[:64] + flipped(DATA[64:]), RaiseLR(range(68, 999), 3000)
    with pytest.raises(FloatingPointError, match="changed data makes it worse"):
        fit(data, raised, SpikeGuard(trial_steps=40), module=Net(ADAM))


@pytest.mark.parametrize("share", [0.1, 0.5])
def test_a_new_source_among_the_old_batches_is_learnt(share):
    def new(data):
        return [(inputs + 4 * torch.eye(6)[5], targets + 4) for inputs, targets in data]

    draws = torch.rand(400, generator=torch.Generator().manual_seed(0))
    pairs = enumerate(zip(DATA, new(DATA), strict=True))
    data = [pair[int(at >= 64 and draws[at] < share)] for at, pair in pairs]
    guarded, plain = (
        fit(data, *some, module=Net(ADAM, nn.Identity)) for some in ([SpikeGuard()], [])
    )
    assert error_of(guarded, new(HELD_OUT)) < 1.3 * error_of(plain, new(HELD_OUT))


def test_enormous_batches_are_never_admitted_however_often_they_come():
    places = range(40, 400, 10)
    guarded = fit(poisoned(DATA, places, 1e3), guard := SpikeGuard())
    assert guard.skipped == len(places) and error_of(guarded, HELD_OUT) < 0.35


def test_a_batch_that_grows_or_ends_an_epoch_small_is_no_outlier():
    grown = DATA[:100] + batches(50, size=512)
    assert_equal_runs(fit(grown, SpikeGuard()), fit(grown))
    # One sample, three deviations out. Of 512, that would be far.
    inputs, targets = batches(1, size=2)[0]
    uneven = [*batches(40, size=512), (inputs, targets + 1)]
    run = {"max_epochs": 3, "module": Net(SGD, nn.Identity)}
    fit(uneven, guard := SpikeGuard(), **run)
    assert not guard.events


def test_a_weighted_step_is_judged_by_its_counts():
    class Counting(OptimizerMixin, Net):
        configure_optimizers = Net.configure_optimizers

        def training_step(self, batch):
            return self.weighted(super().training_step(batch), batch[2])

    counts = [0 if at % 7 == 3 or at in (100, 101) else 1000 for at in range(200)]
    data = [(x, y, count) for (x, y), count in zip(DATA, counts, strict=False)]
    data[120] = (data[120][0], data[120][1] + 10, 1)
    runs = (
        fit(data, *some, module=Counting(), accumulate_grad_batches=2)
        for some in ([SpikeGuard()], [])
    )
    assert_equal_runs(*runs)


class Unfreeze(Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        module.net[0].requires_grad_(index >= 64)


def test_the_gradient_of_an_unfrozen_layer_is_no_outlier():
    def module():
        net = Net(ADAM)
        net.net[0].weight.register_hook(lambda grad: 1e3 * grad)
        return net

    guarded = fit(DATA[:150], Unfreeze(), SpikeGuard(), module=module())
    assert_equal_runs(guarded, fit(DATA[:150], Unfreeze(), module=module()))


def test_the_bump_after_an_unfreezing_passes_without_a_rollback():
    def optimizer(params):
        first, *others = params
        return SGD([{"params": first, "lr": 1.0}, {"params": others}])

    guarded = fit(DATA, Unfreeze(), guard := SpikeGuard(), module=Net(optimizer, nn.Identity))
    assert actions(guard)[:2] == ["pass", "accept"]
    assert error_of(guarded, HELD_OUT) < 1.2 * error_of(
        fit(DATA, Unfreeze(), module=Net(optimizer, nn.Identity)), HELD_OUT
    )


def test_a_change_of_the_weights_that_is_announced_stays():
    class Reset(Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            if index == 64:
                module.net[3].weight.data.neg_()
                guard.start_afresh()

    guard = SpikeGuard()
    assert_equal_runs(fit(DATA[:120], Reset(), guard), fit(DATA[:120], Reset()))


def test_a_restart_of_the_lr_goes_on():
    class Restarting(Net):
        def configure_optimizers(self):
            optimizer = ADAM(self.parameters(), lr=0.5)
            schedule = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 200)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    assert error_of(fit(DATA, SpikeGuard(), module=Restarting()), HELD_OUT) < 0.35


def test_the_ups_and_downs_of_a_gan_are_left_alone():
    torch.manual_seed(0)
    points = DataLoader(CENTRE + SPREAD * torch.randn(8192, 2), 256)
    trainer(max_epochs=2, callbacks=[guard := SpikeGuard()]).fit(GAN(), points)
    assert not guard.events
