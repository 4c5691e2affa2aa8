from functools import partial
from unittest import mock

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


class Centring(Regressor):
    """With a buffer of each size, moved in one of the ways that people write it."""

    def __init__(self, move):
        super().__init__(Optimization(partial(LaProp, lr=0.01)))
        self.move = move
        for name, size in {"centre": 6, "codebook": 10**5, "mask": 10**5}.items():
            self.register_buffer(name, torch.zeros(size))
        self.register_buffer("ids", torch.arange(4).expand(2, 4), persistent=False)

    def training_step(self, batch):
        for name in ("centre", "codebook"):
            self.move(self, name, batch[0].mean())
        return super().training_step(batch)


@pytest.mark.parametrize(
    "move",
    [
        lambda module, name, step: getattr(module, name).add_(step),
        lambda module, name, step: getattr(module, name).data.add_(step),
        lambda module, name, step: setattr(module, name, getattr(module, name) + step),
    ],
    ids=["in place", "through data", "replaced"],
)
@pytest.mark.parametrize("place", [0, 1, 3])
def test_every_buffer_is_put_back_and_a_large_constant_one_is_not_copied(move, place):
    module, batches = Centring(move), [*GOOD[:place], BAD, *GOOD[place:]]
    with (
        pytest.warns(UserWarning, match="skipped"),
        mock.patch("torch._foreach_copy_", wraps=torch._foreach_copy_) as copies,
    ):
        skipped = trained(batches, NonFiniteGuard("skip"), module=module)
    assert_same(skipped, trained(GOOD, module=Centring(move)))
    copied = [tensor for call in copies.call_args_list for side in call.args for tensor in side]
    assert copied and not any(tensor is module.mask for tensor in copied)


def test_the_tensor_nearest_to_the_loss_is_blamed_and_not_the_first():
    def spoil(layer, inputs, output):
        output.register_hook(lambda grad: grad / (2 - module.global_step))

    (module := model()).net[1].register_forward_hook(spoil)
    with pytest.raises(
        FloatingPointError, match=r"net\.1\.bias and of 3 earlier .*batch 2, rank 0"
    ):
        trained(GOOD, NonFiniteGuard(), module=module)


def test_when_all_gradients_are_bad_it_names_those_that_had_risen():
    module = model()
    module.net[1].weight.register_hook(lambda grad: grad * (1e3 if module.global_step == 7 else 1))
    message = (
        r"the loss and in 6 of 6 gradients .* had just risen in net\.1\.weight \([\d,]+ times\)"
    )
    with pytest.raises(FloatingPointError, match=message):
        trained([*GOOD, *GOOD, BAD], NonFiniteGuard(), module=module)


def test_a_finite_gradient_whose_square_overflows_is_finite():
    module = model()
    module.net[3].bias.register_hook(lambda grad: torch.full_like(grad, 1e30))
    trained(GOOD[:1], NonFiniteGuard(), module=module)
    assert module.global_step == 1


@pytest.mark.filterwarnings("ignore:step")
def test_bad_batches_do_not_wear_a_scalers_scale_down():
    trained([BAD] * 8 + GOOD, NonFiniteGuard("skip"), plugins=(plugin := scaler(64)))
    assert plugin.scaler.get_scale() == 64
