import csv
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision

from tests.toolkit.callbacks.spikes.runs import ADAM, Net, batches, fit, poisoned, without
from toolkit.callbacks import NoiseScaleMonitor, NonFiniteGuard, SpikeGuard, TrustRatioMonitor
from toolkit.callbacks.gradients import watch
from toolkit.callbacks.gradients.norms import squared_norms


def test_one_pass_and_one_sync_serve_both_guards_and_both_monitors():
    callbacks = SpikeGuard(), NonFiniteGuard(), TrustRatioMonitor(1), NoiseScaleMonitor(1)
    with (
        mock.patch.object(watch, "squared_norms", wraps=squared_norms) as passes,
        mock.patch.object(watch, "poll", wraps=watch.poll) as syncs,
    ):
        fit(batches(20), *callbacks, accumulate_grad_batches=2)
    assert passes.call_count == syncs.call_count == 10
    assert callbacks[-1].noise_scale > 0


def test_a_guard_sees_what_a_callback_does_to_the_gradients_after_a_monitor():
    class Spoil(Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            module.net[3].bias.grad.fill_(torch.inf)

    with pytest.raises(FloatingPointError, match=r"step 0: .* net\.3\.bias"):
        fit(batches(2), TrustRatioMonitor(1), Spoil(), NonFiniteGuard())


def test_a_skipped_spike_stays_out_of_the_noise_scale():
    data, monitors = batches(80), [NoiseScaleMonitor(1), NoiseScaleMonitor(1)]
    fit(poisoned(data, [60]), SpikeGuard(), monitors[0], accumulate_grad_batches=2)
    fit(without(data, [60, 61]), monitors[1], accumulate_grad_batches=2)
    assert monitors[0].noise_scale == pytest.approx(monitors[1].noise_scale)


@pytest.mark.parametrize("fused", [False, True])
def test_logged_gradient_norms_are_free_of_a_scalers_scale(fused):
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256))
    settings = {"plugins": plugin, "logger": CSVLogger(".", name="", version="")}
    fit(batches(1), TrustRatioMonitor(1), module=Net(partial(ADAM, fused=fused)), **settings)
    [row] = csv.DictReader(Path("metrics.csv").read_text().splitlines())
    (plain := Net()).training_step(batches(1)[0]).backward()
    expected = torch.nn.utils.get_total_norm([param.grad for param in plain.parameters()])
    assert float(row["grad_norm"]) == pytest.approx(float(expected), rel=1e-2)


def test_norms_of_every_kind_of_gradient_are_those_in_float64():
    torch.manual_seed(0)
    grads = [torch.randn(4096, 2048), (300 * torch.randn(300, 300)).half(), torch.empty(0)]
    grads += [torch.randn(5, dtype=torch.complex64), torch.eye(3).to_sparse(), torch.tensor(2.0)]
    params = [torch.zeros(grad.shape, dtype=grad.dtype) for grad in grads]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    found = squared_norms([*params, torch.zeros(2)], torch.device("cpu"), torch.float32)
    expected = [float(grad.to_dense().abs().double().square().sum()) for grad in grads]
    assert found.tolist() == pytest.approx([*expected, 0], rel=1e-4)
