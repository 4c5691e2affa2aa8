"""Every backend against the float64 reference, on tensors as awkward as users have."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.optimizer_cases import CASES, KERNEL_CASES, OWN_STATE_CASES, parameters, take_steps
from toolkit.optim import LARS

SHAPES = [(), (0,), (3, 0), (1,), (13,), (7, 5), (2, 3, 1, 1), (3, 4, 3, 2), (67, 3), (131, 129)]
LAYOUTS = ["contiguous", "channels-last", "reversed", "strided", "offset"]
GUARD = 123.0


def laid_out(values, layout):
    """The same values in another layout, and the guarded memory around them."""
    if layout == "channels-last" and values.ndim == 4:
        return values.clone(memory_format=torch.channels_last), None
    if layout == "reversed":
        order = tuple(reversed(range(values.ndim)))
        return values.permute(order).contiguous().permute(order), None
    if layout in ("strided", "offset"):
        step = 2 if layout == "strided" else 1
        memory = values.new_full((values.numel() * step + 2,), GUARD)
        return memory[1:-1:step].view(values.shape).copy_(values), memory
    return values.clone(), None


def as_numpy(tensor):
    return tensor.detach().cpu().double().numpy()


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_agrees_with_the_reference(case, engine):
    is_interpreted = (engine.name, engine.device) == ("triton", "cpu")  # at half a second each

    @settings(max_examples=6 if is_interpreted else 12)
    @given(st.data())
    def check(data):
        check_against_the_reference(case, engine, data)

    check()


def check_against_the_reference(case, engine, data):
    dtypes = [torch.float32]
    if case.name != "wrapper":
        dtypes += [torch.bfloat16] + [torch.float16] * (engine.name != "numba")
    dtypes += [torch.float64] * (engine.backend == "foreach")
    generator = torch.Generator().manual_seed(data.draw(st.integers(0, 99)))

    def draw(shape, dtype, scale):
        values = (torch.randn(shape, generator=generator) * scale).to(engine.device, dtype)
        return laid_out(values, data.draw(st.sampled_from(LAYOUTS)))

    params, scales, guards = [], [], []
    for shape in data.draw(st.lists(st.sampled_from(SHAPES), min_size=1, max_size=4)):
        dtype = data.draw(st.sampled_from(dtypes))
        magnitudes = [1.0] if dtype is torch.float16 else [1.0, 1e-21, 1e-6, 1e15]
        scales.append([data.draw(st.sampled_from(magnitudes)) for _ in "wg"])
        weight, memory = draw(shape, dtype, scales[-1][0])
        params.append(torch.nn.Parameter(weight))
        guards.append((memory, weight.numel()))
    optimizer = case(params, backend=engine.backend)
    expected, states = [as_numpy(param).copy() for param in params], [{} for _ in params]
    peaks = [np.abs(weight).max(initial=0) for weight in expected]

    for _ in range(4):
        lr = case.settings["lr"] * data.draw(st.sampled_from([1.0, 0.3, 0.0]))
        optimizer.param_groups[0]["lr"] = lr
        for i, param in enumerate(params):
            if data.draw(st.integers(0, 5)) == 5:  # new memory under the same parameter
                param.data = laid_out(param.data, data.draw(st.sampled_from(LAYOUTS)))[0]
            param.grad = None
            if data.draw(st.integers(0, 5)) < 5:
                param.grad, memory = draw(param.shape, param.dtype, scales[i][1])
                guards.append((memory, param.numel()))
                arguments = case.settings | {"lr": lr}
                expected[i] = case.rule(expected[i], as_numpy(param.grad), states[i], **arguments)
                peaks[i] = max(peaks[i], np.abs(expected[i]).max(initial=0))
        optimizer.step()
        for param, state in zip(params, states, strict=True):
            if param.grad is not None and "ratio" in state:
                assert optimizer.trust_ratios()[param].item() == pytest.approx(
                    state["ratio"], rel=1e-4, abs=0
                )

    for param, weight, peak in zip(params, expected, peaks, strict=True):
        rounding = torch.finfo(param.dtype).eps if param.dtype.itemsize == 2 else 0
        tolerance = 1e-12 if param.dtype is torch.float64 else 1e-5
        np.testing.assert_allclose(as_numpy(param), weight, rtol=rounding, atol=tolerance * peak)
    for memory, size in guards:
        if memory is not None:
            assert (memory == GUARD).sum() == len(memory) - size


@pytest.mark.parametrize("case", KERNEL_CASES, ids=repr)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_nan_gradient_shows_in_the_weights(case, engine, dtype):
    params = parameters((40, 5), (9,), dtype=dtype, device=engine.device)
    optimizer = case(params, backend=engine.backend)
    take_steps(optimizer, params, range(2))
    for param in params:
        param.grad.view(-1)[7] = math.nan
    optimizer.step()
    assert all(param.view(-1)[7].isnan() for param in params)


@pytest.mark.parametrize("case", OWN_STATE_CASES, ids=repr)
@pytest.mark.slow
def test_updates_below_the_rounding_step_add_up(case, engine):
    # The interpreter needs 30 ms a step, so it takes fewer and larger ones.
    steps = 100 if (engine.name, engine.device) == ("triton", "cpu") else 1000
    lr = {"lars": 0.9, "lars-popular": 9, "lamb": 0.2}.get(case.name, 0.22) / steps

    def change(dtype, steps=steps, backend=engine.backend, **settings):
        param = torch.nn.Parameter(torch.full((8, 8), 1.5, dtype=dtype, device=engine.device))
        param.grad = torch.ones_like(param)
        optimizer = case([param], lr=lr, backend=backend, **settings)
        for _ in range(steps):
            optimizer.step()
        return 1.5 - param.float().mean().item()

    # Each update alone is lost.
    assert change(torch.bfloat16, backend="foreach", kahan=False) == 0
    assert change(torch.bfloat16, steps // 10, kahan=False) == 0
    assert change(torch.bfloat16) == pytest.approx(change(torch.float32, backend="foreach"), 0.02)


@pytest.mark.parametrize("scale", [1e-30, 1e-21, 1e-10, 1e19, 1e30])
def test_norms_whose_squares_leave_float32(engine, scale):
    (param,) = parameters((130, 200), device=engine.device)
    param.grad = torch.randn_like(param) * scale
    param.grad[:90] = 0
    expected = param.double().norm() / param.grad.double().norm()
    optimizer = LARS([param], 1, trust_coefficient=1, backend=engine.backend)
    optimizer.step()
    assert optimizer.trust_ratios()[param].item() == pytest.approx(expected.item(), rel=1e-6, abs=0)
