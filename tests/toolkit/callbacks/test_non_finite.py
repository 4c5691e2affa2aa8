from functools import partial

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader

from tests.modules import Regressor, loader, trainer
from tests.optimizer_cases import assert_same
from toolkit import Optimization
from toolkit.callbacks import NonFiniteGuard
from toolkit.optim import LaProp


def model():
    return Regressor(Optimization(partial(LaProp, lr=0.01, weight_decay=0.1)), norm="BatchNorm1d")


def trained(batches, *callbacks, module=None, **settings):
    module = module or model()
    trainer(max_epochs=1, callbacks=list(callbacks), **settings).fit(
        module, DataLoader(batches, None)
    )
    return [value for value in module.state_dict().values() if value.is_floating_point()]


def scaler(scale):
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=scale))


GOOD = list(loader())
BAD = [torch.full((8, 6), torch.nan), GOOD[0][1]]


@pytest.mark.parametrize("scaled", [False, True])
def test_skipping_is_as_if_the_batch_had_not_been(scaled):
    def settings():
        return {
            "accumulate_grad_batches": 2,
            "gradient_clip_val": 1,
            "plugins": scaler(64) if scaled else None,
        }

    with pytest.warns(UserWarning, match="step 1: NaN or infinity in the loss"):
        skipped = trained(
            [*GOOD[:2], BAD, GOOD[0], *GOOD[2:]], NonFiniteGuard("skip"), **settings()
        )
    assert_same(skipped, trained(GOOD, **settings()), 1e-3 * scaled)


def test_stopping_names_the_tensor_and_leaves_the_weights():
    module = model()
    module.net[3].bias.register_hook(lambda grad: grad / (2 - module.global_step))
    with pytest.raises(FloatingPointError, match=r"step 2: .* gradient of net\.3\.bias"):
        trained(GOOD, NonFiniteGuard(), module=module)
    assert all(value.isfinite().all() for value in module.state_dict().values())


@pytest.mark.filterwarnings("ignore:step")
def test_endless_skipping_stops():
    with pytest.raises(FloatingPointError, match="step 2"):
        trained([BAD] * 4, NonFiniteGuard("skip", max_skips=2))


def test_a_scalers_overflow_does_not_trip_it():
    plugin = scaler(2.0**21)
    guarded = trained(GOOD * 3, NonFiniteGuard(), plugins=plugin)
    assert plugin.scaler.get_scale() < 2.0**21
    assert_same(guarded, trained(GOOD * 3, plugins=scaler(2.0**21)))


@pytest.mark.filterwarnings("ignore:step")
def test_only_bad_steps_in_a_row_count():
    guard = NonFiniteGuard("skip", max_skips=2)
    assert_same(trained([BAD, BAD, GOOD[0], BAD, BAD], guard), trained(GOOD[:1]))
