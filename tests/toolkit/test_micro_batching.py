import copy
import random
import weakref

import numpy as np
import pytest
import torch
from lightning.pytorch import seed_everything
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from tests.optimizer_cases import assert_same
from toolkit import micro_batched

on_each_device = pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])


def net(*middle):
    return nn.Sequential(nn.Linear(5, 7), *middle, nn.Tanh(), nn.Linear(7, 3))


def outcome(module, inputs, call):
    """Under a loss that ties all rows together: output, gradients, buffers and the next draw."""
    module, inputs = copy.deepcopy(module), inputs.clone().requires_grad_()
    torch.manual_seed(1)
    output = call(module, inputs)
    (output @ output.T).float().logsumexp(dim=1).sum().backward()
    grads = [param.grad for param in module.parameters()]
    return [output, inputs.grad, *grads, *module.buffers(), torch.rand(1, device=inputs.device)]


def in_pieces(size):
    return lambda module, inputs: micro_batched(module, inputs, size)


def by_hand(sizes):
    return lambda module, inputs: torch.cat([module(rows) for rows in inputs.split(sizes)])


@pytest.mark.parametrize("size", [1, 4, 5, 10, 99, None])
def test_equals_the_plain_call(size):
    module, inputs = net(nn.LayerNorm(7)).double(), torch.randn(10, 5).double()
    whole = outcome(module, inputs, nn.Module.__call__)
    assert_same(outcome(module, inputs, in_pieces(size)), whole, 1e-13)


@on_each_device
@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Dropout(0.5),
        lambda: nn.BatchNorm1d(7),
        lambda: nn.BatchNorm1d(7, momentum=None),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(7, 7)),
    ],
    ids=["dropout", "BatchNorm", "BatchNorm with a plain mean", "spectral norm"],
)
def test_random_draws_and_buffers_move_as_in_one_pass_over_the_micro_batches(device, layer):
    module = net(layer()).to(device, torch.float64)
    inputs = torch.randn(10, 5).to(device, torch.float64)
    expected = outcome(module, inputs, by_hand(4))
    assert_same(outcome(module, inputs, in_pieces(4)), expected, 1e-12)


def test_batch_norm_is_never_left_with_one_row():
    module, inputs = net(nn.BatchNorm1d(7)).double(), torch.randn(9, 5).double()
    expected = outcome(module, inputs, by_hand([4, 3, 2]))
    assert_same(outcome(module, inputs, in_pieces(4)), expected, 1e-12)


@on_each_device
def test_under_autocast_the_micro_batches_gradients_are_added_in_float32(device):
    module = nn.Linear(1, 1, bias=False, device=device)
    with torch.autocast(device, torch.bfloat16):
        output = micro_batched(module, torch.ones(300, 1, device=device), 1)
    output.sum().backward()
    assert output.dtype == torch.bfloat16 and module.weight.grad == 300  # bfloat16 stops at 256


@on_each_device
@pytest.mark.slow
def test_a_compiled_module_with_a_smaller_last_micro_batch(device):
    def compiled(call):
        def run(module, inputs):
            torch.compiler.reset()
            module.compile(backend="aot_eager" if device == "cpu" else "inductor")
            return call(module, inputs)

        return run

    module = net(nn.BatchNorm1d(7), nn.Dropout(0.5)).to(device)
    inputs = torch.randn(11, 5, device=device)
    expected = outcome(module, inputs, compiled(by_hand(4)))
    assert_same(outcome(module, inputs, compiled(in_pieces(4))), expected, 1e-4)


class Peak(TorchDispatchMode):
    """The most bytes that the results of operations held at once."""

    def __init__(self):
        super().__init__()
        self.live, self.bytes = weakref.WeakSet(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.live.add(result.untyped_storage())
            self.bytes = max(self.bytes, sum(storage.nbytes() for storage in self.live))
        return result


class FirstToken(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(1000))

    def forward(self, rows):
        return (rows * self.scale).sin().sin()[:, :1]


@pytest.mark.parametrize("tracked", [True, False])
def test_memory_is_that_of_a_micro_batch(tracked):
    def peak(rows, size):
        with Peak() as mode, torch.set_grad_enabled(tracked):
            total = micro_batched(FirstToken(), torch.ones(rows, 1), size).sum()
            if tracked:
                total.backward()
        return mode.bytes

    assert peak(160, 8) < 2 * peak(8, None) < peak(160, None) / 5


def test_several_inputs_and_outputs_of_a_method():
    class Pair(nn.Linear):
        def both(self, rows, mask):
            return {"sum": self(rows) + mask, "more": (self(rows), None)}

    module, inputs = Pair(5, 2), (torch.randn(7, 5), torch.randn(7, 1))
    torch.testing.assert_close(micro_batched(module.both, inputs, 3), module.both(*inputs))


def test_lazy_layers_get_their_weights():
    module = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d())
    micro_batched(module, torch.randn(8, 5), 4).square().sum().backward()
    assert module[1].num_batches_tracked == 2 and module[0].weight.grad.shape == (4, 5)


@pytest.mark.parametrize(
    ("module", "inputs", "size", "cause"),
    [
        (nn.Identity(), torch.ones(4), 0, "positive whole number"),
        (nn.Identity(), torch.ones(4), 2.0, "positive whole number"),
        (nn.Identity(), [torch.ones(4)], 2, "tensor of rows"),
        (nn.Identity(), (torch.ones(4), torch.ones(5)), 2, "same number of rows"),
        (nn.MSELoss(), (torch.ones(4), torch.ones(4)), 2, "one row of output for each input"),
        (lambda rows: rows, torch.ones(4), 2, "a module or one of its methods"),
    ],
)
def test_what_cannot_work_is_an_error(module, inputs, size, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        micro_batched(module, inputs, size)


class Jitter(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.draw, self.torchs = draw, torch.Generator().manual_seed(0)
        self.pythons, self.numpys = random.Random(0), np.random.default_rng(0)

    def forward(self, rows):
        return rows * (0.5 + self.draw(self))


@pytest.mark.parametrize(
    "draw",
    [
        lambda _: random.random(),
        lambda _: np.random.rand(),
        lambda layer: layer.pythons.random(),
        lambda layer: layer.numpys.random(),
        lambda layer: torch.rand((), generator=layer.torchs),
    ],
)
def test_the_second_pass_repeats_every_generators_draws(draw):
    def run(call):
        seed_everything(0, verbose=False)
        return [*outcome(module, inputs, call), torch.tensor(random.random())]

    module, inputs = net(Jitter(draw)), torch.randn(10, 5)
    assert_same(run(in_pieces(4)), run(by_hand(4)), 1e-6)


def test_a_second_pass_that_differs_is_an_error():
    hidden = random.Random(0)
    with pytest.raises(ValueError, match=r"another result.*random numbers"):
        outcome(net(Jitter(lambda _: hidden.random())), torch.randn(10, 5), in_pieces(4))


def test_pieces_of_two_leave_batch_norm_no_single_row():
    layer, inputs = nn.BatchNorm1d(3), torch.randn(5, 3)
    expected = torch.cat([layer(part) for part in inputs.split([2, 3])])
    torch.testing.assert_close(micro_batched(layer, inputs, 2), expected)


class Magnifying(nn.Linear):
    """It rounds by the order of a sum, as kernels do, and magnifies that as a deep network does."""

    def __init__(self, noise):
        super().__init__(256, 8, bias=False, dtype=torch.bfloat16)
        self.noise, self.order = noise, 1

    def forward(self, inputs):
        pieces = zip(inputs.chunk(4, 1), self.weight.chunk(4, 1), strict=True)
        products = [rows @ weight.T for rows, weight in pieces]
        return (300 * sum(products[:: self.order]) + self.noise()).sin()


@pytest.mark.parametrize("cause", ["rounding", "an unrepeated draw", "another mode"])
def test_in_16_bits_only_rounding_may_change_the_second_pass(cause):
    draw = random.SystemRandom().random
    model = Magnifying(lambda: 100 * draw() if cause == "an unrepeated draw" else 0)
    inputs = torch.randn(8, 256, dtype=torch.bfloat16)
    output, model.order = micro_batched(model, inputs, 4), -1
    assert (model(inputs) - output).norm() > 0.1 * output.norm()
    model.train(cause != "another mode")
    if cause == "rounding":
        output.sum().backward()
        assert model.weight.grad.isfinite().all()
    else:
        with pytest.raises(ValueError, match="second pass"):
            output.sum().backward()
