"""They behave as torch's optimizers do, and refuse what they cannot do."""

import copy
import io
import pickle

import pytest
import torch

from tests.optimizer_cases import (
    KERNEL_CASES,
    MUON,
    OWN_STATE_CASES,
    assert_same,
    parameters,
    take_steps,
)
from toolkit.optim import LAMB, LARS, Adamax, LaProp, LARSWrapper

every_optimizer = pytest.mark.parametrize("case", [*KERNEL_CASES, MUON], ids=repr)
every_kernel = pytest.mark.parametrize("case", KERNEL_CASES, ids=repr)


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@every_optimizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_save_and_load_continue_bit_for_bit(case, dtype):
    params = parameters(dtype=dtype)
    optimizer = case(params)
    take_steps(optimizer, params, range(3))
    twins = copy.deepcopy(params)
    resumed = case(twins, lr=99.0)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    assert_same(resumed.state_dict()["state"].values(), optimizer.state_dict()["state"].values())
    take_steps(optimizer, params, range(3, 6))
    take_steps(resumed, twins, range(3, 6))
    assert_same(params, twins)


@every_kernel
@pytest.mark.parametrize("order", [("fused", "foreach"), ("foreach", "fused")])
def test_the_backend_is_no_part_of_a_checkpoint(case, order):
    params, unbroken = parameters(), parameters()
    first, second = (case(params, backend=backend) for backend in order)
    take_steps(first, params, range(3))
    second.load_state_dict(first.state_dict())
    take_steps(second, params, range(3, 6))
    take_steps(case(unbroken), unbroken, range(6))
    assert second.backend == order[1]
    assert_same(params, unbroken, 1e-5)


@every_optimizer
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_pickling(case, clone):
    params = parameters()
    optimizer = case(params, backend="foreach")
    take_steps(optimizer, params, range(2))
    twin = clone(optimizer)
    take_steps(optimizer, params, [2])
    take_steps(twin, twin.param_groups[0]["params"], [2])
    assert twin.backend == "foreach"
    assert_same(params, twin.param_groups[0]["params"])


@every_optimizer
def test_groups_and_schedulers(case):
    together, apart = parameters(), parameters()
    optimizer = case(together[:1])
    optimizer.add_param_group({"params": together[1:], "lr": 0.004})
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    separate = [case(apart[:1]), case(apart[1:], lr=0.004)]
    for _ in range(3):
        for param in together + apart:
            param.grad = param.detach().cos()
        optimizer.step()
        scheduler.step()
        for each in separate:
            each.step()
            each.param_groups[0]["lr"] /= 2
    assert_same(together, apart)


@every_optimizer
def test_hooks_run_once(case):
    params, calls = parameters(), []
    optimizer = case(params)
    names = ["step_pre", "step_post", "state_dict_pre", "state_dict_post"]
    names += ["load_state_dict_pre", "load_state_dict_post"]
    for name in names:
        getattr(optimizer, f"register_{name}_hook")(lambda *_, name=name: calls.append(name))
    take_steps(optimizer, params, [0])
    optimizer.load_state_dict(optimizer.state_dict())
    assert calls == names


@every_kernel
def test_autograd_notices_the_step(case, engine):
    (param,) = parameters((3, 3), device=engine.device)
    loss = (param * param).sum()
    take_steps(case([param], backend=engine.backend), [param], [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@every_optimizer
def test_foreach_never_reads_a_value_back(case):
    """Meta tensors have no values, so any synchronisation would raise."""
    params = parameters(device="meta")
    optimizer = case(params, backend="foreach")
    take_steps(optimizer, params, range(2))
    assert len(optimizer.state) == len(params)


@pytest.mark.parametrize("case", OWN_STATE_CASES, ids=repr)
@pytest.mark.slow
def test_float32_gradients_for_bfloat16_weights(case, engine):
    (half,) = parameters((9, 9), dtype=torch.bfloat16, device=engine.device)
    if not hasattr(half, "grad_dtype"):
        pytest.skip("this torch ties a gradient's dtype to its parameter's")
    full = torch.nn.Parameter(half.detach().float())
    half.grad_dtype = torch.float32
    half.grad = full.grad = torch.randn_like(full)
    optimizer = case([half], backend=engine.backend)
    optimizer.step()
    case([full]).step()
    assert_same([half + optimizer.state[half]["compensation"]], [full], 1e-6)


def test_the_wrapper_shares_groups_and_state_after_loading():
    params = parameters()
    inner = torch.optim.AdamW(params, weight_decay=0.1, fused=True)
    wrapper = LARSWrapper(inner)
    take_steps(wrapper, params, [0])
    wrapper.load_state_dict(wrapper.state_dict())
    assert isinstance(wrapper, torch.optim.Optimizer)
    assert wrapper.param_groups is inner.param_groups and wrapper.state is inner.state
    assert inner.param_groups[0]["weight_decay"] == 0.1
    assert not hasattr(wrapper, "_step_supports_amp_scaling")


@pytest.mark.parametrize(
    ("optimizer", "settings", "cause"),
    [
        (LARS, {"lr": -1}, "lr"),
        (LARS, {"lr": float("nan")}, "lr"),
        (LARS, {"lr": 1, "momentum": 1.5}, "momentum"),
        (LARS, {"lr": 1, "variant": "mocco"}, "variant.*mocco"),
        (LARS, {"lr": 1, "clip": True}, "clip.*larc"),
        (LaProp, {"betas": (1.0, 0.9)}, r"betas\[0\]"),
        (Adamax, {"betas": (0.9, -0.1)}, r"betas\[1\]"),
        (LAMB, {"weight_decay": -1}, "weight_decay"),
        (LAMB, {"backend": "fast"}, "backend"),
    ],
)
def test_bad_settings_are_errors(optimizer, settings, cause):
    with pytest.raises(ValueError, match=cause):
        optimizer(parameters(), **settings)
    with pytest.raises(ValueError, match=cause):
        optimizer([{"params": parameters(), **settings}], lr=0.1)


@every_optimizer
def test_a_sparse_gradient_is_an_error_before_anything_changes(case):
    params, before = parameters(), parameters()
    optimizer = case([{"params": [param]} for param in params])
    for param in params:
        param.grad = torch.ones_like(param)
    params[-1].grad = params[-1].grad.to_sparse()
    with pytest.raises(RuntimeError, match="sparse"):
        optimizer.step()
    assert_same(params, before)
    assert (params[0].grad == 1).all()


def test_fused_says_why_it_does_not_apply():
    params = parameters(dtype=torch.float64)
    with pytest.raises(RuntimeError, match=r"no kernel for torch\.float64"):
        take_steps(LARS(params, 0.1, backend="fused"), params, [0])


@every_optimizer
def test_state_of_the_wrong_shape_is_an_error_on_load(case):
    small, large = parameters((2, 2)), parameters((50, 50))
    saved, optimizer = case(small), case(large, lr=0.123)
    take_steps(saved, small, [0])
    with pytest.raises(ValueError, match=r"shape \(50, 50\) has shape \(2, 2\)"):
        optimizer.load_state_dict(saved.state_dict())
    assert not optimizer.state and optimizer.param_groups[0]["lr"] == 0.123


def test_another_optimizers_state_is_an_error():
    params = parameters()
    saved = LAMB(params)
    take_steps(saved, params, [0])
    with pytest.raises(ValueError, match="another optimizer"):
        LaProp(params).load_state_dict(saved.state_dict())


@pytest.mark.parametrize("case", OWN_STATE_CASES, ids=repr)
def test_weights_that_outgrow_their_state_are_errors(case, engine):
    (param,) = parameters((2, 2), device=engine.device)
    optimizer = case([param], backend=engine.backend)
    take_steps(optimizer, [param], [0])
    param.data = torch.ones(50, 50, device=engine.device)
    with pytest.raises(RuntimeError, match=r"state .* has shape \(2, 2\)"):
        take_steps(optimizer, [param], [0])


def test_freed_memory_is_an_error():
    (param,) = parameters((20, 20))
    param.grad = torch.ones_like(param)
    param.grad.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="was freed"):
        LARS([param], 0.1).step()


@every_optimizer
def test_named_state_follows_its_parameter(case):
    a, b = parameters((4, 4), (4, 4))
    saved, loaded = case([("a", a), ("b", b)]), case([("b", b), ("a", a)])
    take_steps(saved, [a, b], [0])
    with pytest.warns(UserWarning, match="matched by name"):
        loaded.load_state_dict(saved.state_dict())
    assert_same([loaded.state[a], loaded.state[b]], [saved.state[a], saved.state[b]])
