from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader

from recipes.run.report import read_metrics
from tests.modules import SaveAt, trainer
from tests.toolkit.regression import TRUE_SCALE, Regression, batches, scale_of_one_step
from toolkit.callbacks import NoiseScaleMonitor


def fit(data, monitor=None, model=None, callbacks=(), ckpt_path=None, **settings):
    monitor = monitor or NoiseScaleMonitor(every_n_steps=1)
    settings = {"max_epochs": 1, "accumulate_grad_batches": 4} | settings
    runner = trainer(callbacks=[monitor, *callbacks], **settings)
    runner.fit(model or Regression(), DataLoader(data, batch_size=None), ckpt_path=ckpt_path)
    return monitor


@pytest.mark.parametrize("sizes", [[16] * 4, [4, 40, 16, 30]], ids=["equal", "unequal"])
def test_finds_the_true_value(sizes):
    logger = CSVLogger(".", name="", version="")
    monitor = fit(batches(sizes * 1000), NoiseScaleMonitor(), logger=logger)
    steps, values = read_metrics([(".", None)])["noise_scale"]
    assert steps == list(range(49, 1000, 50))
    assert values[-1] == pytest.approx(monitor.noise_scale) == pytest.approx(TRUE_SCALE, rel=0.15)
    assert f"batch of about 64, against this run's {sum(sizes)}" in monitor.advice()


@pytest.mark.parametrize("count", [4, 3], ids=["a whole step", "an epoch's shorter last step"])
def test_one_step_equals_the_papers_estimate_whatever_the_clipping(count):
    data = batches([64] * count)
    monitor = fit(data, gradient_clip_val=1e-3)
    assert monitor.noise_scale == pytest.approx(scale_of_one_step(data), rel=1e-4)


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_and_its_overflows_change_nothing(fused):
    data = batches([64] * 40)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**10, growth_interval=3)
    data[5][0][0, 0] = 1e6
    model = Regression(partial(torch.optim.SGD, fused=fused))
    scaled = fit(data, model=model, plugins=[MixedPrecision("16-mixed", "cpu", scaler)])
    assert scaled.noise_scale == pytest.approx(fit(data[:4] + data[8:]).noise_scale, rel=0.01)


def test_the_interval_and_the_batch_size():
    data = batches([64] * 12)
    monitor = fit(data, NoiseScaleMonitor(every_n_steps=2, batch_size=640))
    assert monitor.noise_scale == pytest.approx(10 * scale_of_one_step(data[4:8]), rel=1e-4)


def test_a_resume_goes_on_with_the_running_means():
    data = batches([64] * 8)
    fit(data, callbacks=[SaveAt(2)])
    unbroken = fit(data, max_epochs=2)
    assert fit(data, ckpt_path="2.ckpt", max_epochs=2).noise_scale == unbroken.noise_scale


def test_with_a_lazy_layer_and_accumulation_that_starts_late():
    model = Regression()
    model.unused = torch.nn.LazyLinear(2)
    data, late = batches([64] * 4), GradientAccumulationScheduler({1: 4})
    monitor = fit(data, model=model, callbacks=[late], accumulate_grad_batches=1, max_epochs=2)
    assert monitor.noise_scale == pytest.approx(scale_of_one_step(data), rel=1e-4)


def test_says_so_when_noise_hides_the_signal():
    x = torch.ones(1, 20)
    monitor = fit([(x, torch.tensor([100.0])), (x, torch.tensor([-100.0]))])
    assert monitor.noise_scale is None and "well above this run's 2" in monitor.advice()


def test_says_what_it_needs():
    with pytest.warns(UserWarning, match="accumulate_grad_batches to 2 or more, or use several"):
        assert fit(batches([8] * 2), accumulate_grad_batches=1).noise_scale is None
    model = Regression()
    model.automatic_optimization = False
    with pytest.warns(UserWarning, match="needs automatic optimization"):
        fit(batches([8] * 2), model=model, accumulate_grad_batches=1)
