"""A fused step keeps its plan, and notices every way in which that goes stale."""

import copy
import gc
import weakref

import pytest
import torch

from tests.optimizer_cases import KERNEL_CASES, OWN_STATE_CASES, assert_same, parameters, take_steps
from toolkit.optim import LAMB

SHAPES = [(6, 6), (4, 3, 2, 2), (6,), (6, 6), (6,)]
CHANGES = []


def change(function):
    CHANGES.append(function)
    return function


def new_gradient(param):
    param.grad = torch.linspace(-1, 2, param.numel()).view(param.shape).to(param)


@change
def gradients_freed(optimizer, params):
    held = [param.grad.fill_(torch.nan) for param in params[:-1]]  # so new ones lie elsewhere
    optimizer.zero_grad()
    for param in params[: len(held)]:
        new_gradient(param)


@change
def a_gradient_missing(optimizer, params):
    params[0].grad = None


@change
def every_gradient_missing(optimizer, params):
    optimizer.zero_grad()


@change
def a_first_gradient(optimizer, params):
    new_gradient(params[-1])


@change
def a_transposed_gradient(optimizer, params):
    params[0].grad = params[0].grad.T


@change
def a_gradient_with_gaps(optimizer, params):
    params[0].grad = params[0].grad.repeat(1, 2)[:, ::2]


@change
def a_gradient_of_another_dtype(optimizer, params):
    params[0].grad.data = params[0].grad.bfloat16()


@change
def a_new_group(optimizer, params):
    params += parameters((3, 3), device=params[0].device, seed=5)
    new_gradient(params[-1])
    optimizer.add_param_group({"params": params[-1], "lr": 0.1})


@change
def a_group_removed(optimizer, params):
    optimizer.param_groups.pop()


@change
def a_group_replaced(optimizer, params):
    optimizer.param_groups[0] = optimizer.param_groups[0] | {"lr": 0.001}


@change
def a_parameter_moved_to_another_group(optimizer, params):
    first, second = optimizer.param_groups
    second["params"].append(first["params"].pop())


@change
def a_parameter_replaced(optimizer, params):
    (params[0],) = parameters((6, 6), device=params[0].device, seed=5)
    new_gradient(params[0])
    optimizer.param_groups[0]["params"][0] = params[0]


@change
def state_loaded(optimizer, params):
    saved = copy.deepcopy(optimizer.state_dict())
    for state in saved["state"].values():
        state.update({name: 2 * value for name, value in state.items()})
    optimizer.load_state_dict(saved)


@change
def state_cleared(optimizer, params):
    optimizer.state.clear()


@change
def one_state_cleared(optimizer, params):
    optimizer.state[params[1]].clear()


@change
def two_states_swapped(optimizer, params):
    state = optimizer.state
    state[params[0]], state[params[3]] = state[params[3]], state[params[0]]


@change
def a_state_tensor_replaced(optimizer, params):
    state = optimizer.state[params[0]]
    state.update({name: 2 * value for name, value in state.items()})


@change
def a_state_tensor_transposed(optimizer, params):
    state = optimizer.state[params[0]]
    state.update({name: value.T for name, value in state.items() if torch.is_tensor(value)})


@change
def a_weight_moved(optimizer, params):
    old = params[0].data
    params[0].data = old.clone()
    old.fill_(torch.nan)


@change
def a_weight_transposed_in_place(optimizer, params):
    params[0].data = params[0].data.T


@change
def a_weight_in_channels_last(optimizer, params):
    params[1].data = params[1].data.contiguous(memory_format=torch.channels_last)


@change
def a_weight_in_float64(optimizer, params):
    params[0].data, params[0].grad.data = params[0].data.double(), params[0].grad.double()


@change
def other_settings(optimizer, params):
    optimizer.param_groups[0].update(lr=0.07, weight_decay=0.3, adapt=False)


@change
def another_rule(optimizer, params):
    optimizer.param_groups[0].update(variant="simclr_popular", caution=True)


def reached(case, backend, device, apply):
    params = parameters(*SHAPES, device=device)
    groups = [{"params": params[:3]}, {"params": params[3:], "lr": 0.05}]
    optimizer = case(groups, backend=backend)
    take_steps(optimizer, params[:-1], range(2))
    assert (optimizer._plan is None) == (backend == "foreach")
    apply(optimizer, params)
    optimizer.step()
    optimizer.step()
    return params


@pytest.mark.parametrize("apply", CHANGES)
@pytest.mark.parametrize("case", KERNEL_CASES, ids=repr)
def test_a_change_between_steps_is_noticed(case, apply):
    assert_same(*(reached(case, backend, "cpu", apply) for backend in ("auto", "foreach")), 1e-5)


@pytest.mark.parametrize("engine", ["triton"], indirect=True)
@pytest.mark.parametrize("apply", CHANGES)
@pytest.mark.slow
def test_tritons_tables_follow_a_change(engine, apply):
    lamb = KERNEL_CASES[-1]
    assert_same(*(reached(lamb, each, engine.device, apply) for each in ("auto", "foreach")), 1e-5)


@pytest.mark.parametrize("case", KERNEL_CASES, ids=repr)
def test_the_plan_outlasts_new_gradients_and_a_schedule(case):
    optimizer = case(params := parameters())
    take_steps(optimizer, params, range(2))  # a wrapper's state comes with the first step
    plan = optimizer._plan
    optimizer.zero_grad()
    optimizer.param_groups[0]["lr"] /= 2
    take_steps(optimizer, params, [2])
    assert optimizer._plan is plan is not None


@pytest.mark.parametrize("case", OWN_STATE_CASES, ids=repr)
def test_the_plan_keeps_no_gradient_or_state_alive(case):
    optimizer = case(params := parameters())
    take_steps(optimizer, params, range(2))
    tensors = [params[0].grad, *filter(torch.is_tensor, optimizer.state[params[0]].values())]
    watched = list(map(weakref.ref, tensors))
    del tensors
    optimizer.zero_grad()
    optimizer.state.clear()
    gc.collect()
    assert len(watched) > 1 and not any(reference() is not None for reference in watched)


@pytest.mark.parametrize("freed", ["weight", "gradient"])
def test_memory_that_was_freed_under_a_tensor_is_an_error(freed):
    optimizer = LAMB(params := parameters())
    take_steps(optimizer, params, range(2))
    before = params[1].clone()
    (params[0] if freed == "weight" else params[0].grad).untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="was freed"):
        optimizer.step()
    assert torch.equal(params[1], before)


def test_a_copy_steps_its_own_weights():
    optimizer = LAMB(params := parameters())
    take_steps(optimizer, params, range(2))
    other, before = copy.deepcopy(optimizer), [param.clone() for param in params]
    take_steps(other, other.param_groups[0]["params"], [2])
    assert_same(params, before)
    take_steps(optimizer, params, [2])
    assert_same(params, other.param_groups[0]["params"])
