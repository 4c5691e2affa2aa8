import pytest
import torch
from torch.optim import lr_scheduler

from toolkit import WarmupConstant, WarmupCosine, WarmupLinear, WarmupPolynomial, WarmupStep


def torch_values(kind, **settings):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    scheduler, values = kind(optimizer, **settings), []
    for _ in range(16):
        values.append(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
    return values


@pytest.mark.parametrize("warmup", [{"warmup_steps": 4}, {"warmup_epochs": 0.8}])
@pytest.mark.parametrize(
    ("ours", "settings", "theirs", "their_settings"),
    [
        (WarmupCosine, {"end": 0.1}, lr_scheduler.CosineAnnealingLR, {"T_max": 16, "eta_min": 0.1}),
        (WarmupLinear, {}, lr_scheduler.PolynomialLR, {"total_iters": 16}),
        (WarmupPolynomial, {}, lr_scheduler.PolynomialLR, {"total_iters": 16, "power": 2}),
        (WarmupConstant, {}, lr_scheduler.ConstantLR, {"factor": 1}),
        (
            WarmupStep,
            {"milestone_epochs": [2, 3]},
            lr_scheduler.MultiStepLR,
            {"milestones": [6, 11]},
        ),
        (WarmupStep, {"milestone_steps": [10]}, lr_scheduler.MultiStepLR, {"milestones": [6]}),
    ],
)
def test_against_torchs_schedulers(ours, settings, theirs, their_settings, warmup):
    schedule = ours(**settings, **warmup)
    expected = [0.25, 0.5, 0.75, 1, *torch_values(theirs, **their_settings)]
    assert [schedule(step, 20, 5) for step in range(20)] == pytest.approx(expected)


@pytest.mark.parametrize("kind", [WarmupCosine, WarmupLinear, WarmupPolynomial])
def test_past_the_end_and_a_warmup_longer_than_the_run(kind):
    assert [kind(end=0.2)(step, 10) for step in (10, 15, 1000)] == pytest.approx([0.2] * 3)
    assert [kind(warmup_steps=8)(step, 3) for step in range(3)] == [1 / 8, 2 / 8, 3 / 8]


def test_a_rising_schedule_for_a_teacher():
    momentum = WarmupCosine(peak=0.99, end=1)
    assert [momentum(step, 10) for step in (0, 5, 10)] == pytest.approx([0.99, 0.995, 1])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"warmup_steps": -1}, "warmup_steps"), ({"warmup_steps": 1, "warmup_epochs": 1}, "not both")],
)
def test_bad_settings(settings, cause):
    with pytest.raises(ValueError, match=cause):
        WarmupCosine(**settings)


def test_a_run_that_is_all_warmup_ends_at_the_end():
    assert [WarmupLinear(warmup_steps=2, end=0.1)(step, 2) for step in range(3)] == [0.5, 1, 0.1]
