"""The weights that the original optimizers reach, and their faults."""

import json
from pathlib import Path

import pytest
import timm.optim
import torch

from tests.optimizer_cases import CASES, assert_same, parameters, take_steps
from toolkit import optim
from toolkit.optim import LAMB, LARS, Adamax, LaProp, LARSWrapper

VECTORS = json.loads((Path(__file__).parents[2] / "reference/optimizers.json").read_text())
RUNS = [
    pytest.param(case, start, id=f"{case['name']} from {start}")
    for case in VECTORS["cases"]
    for start in (0, 4)
    if start == 0 or "after_4_steps" in case
]


def error_after_replay(case, start, dtype, backend, device):
    def tensor(values):
        return torch.tensor(values, dtype=dtype, device=device)

    origin = case["after_4_steps"] if start else VECTORS
    params = [torch.nn.Parameter(tensor(values)) for values in origin["weights"]]
    groups = [group | {"params": [params[i] for i in group["params"]]} for group in case["groups"]]
    if "wrapper" in case:
        inner = getattr(torch.optim, case["optimizer"].split(".")[-1])(groups, **case["arguments"])
        optimizer = LARSWrapper(inner, **case["wrapper"], backend=backend)
    else:
        optimizer = getattr(optim, case["optimizer"])(groups, **case["arguments"], backend=backend)
    if start:
        saved = origin["state_dict"]
        state = {
            int(index): {key: tensor(v) if isinstance(v, list) else v for key, v in entry.items()}
            for index, entry in saved["state"].items()
        }
        optimizer.load_state_dict(saved | {"state": state})
    for step in range(start, 8):
        for group in optimizer.param_groups:
            group["lr"] = case["arguments"]["lr"] * VECTORS["lr_factors"][step]
        for param, grad in zip(params, VECTORS["gradients"][step], strict=True):
            param.grad = tensor(grad)
        optimizer.step()
    return max(
        (param.cpu().double() - torch.tensor(final, dtype=torch.float64)).abs().max().item()
        for param, final in zip(params, case["final_weights"], strict=True)
    )


@pytest.mark.parametrize(("case", "start"), RUNS)
def test_float64(case, start):
    assert error_after_replay(case, start, torch.float64, "auto", "cpu") < 1e-10


@pytest.mark.parametrize(("case", "start"), RUNS)
def test_float32(case, start, engine):
    assert error_after_replay(case, start, torch.float32, engine.backend, engine.device) < 1e-5


@pytest.mark.parametrize("clip", [False, True])
def test_larc_equals_timms_lars_with_the_groups_in_the_manual(clip):
    def groups(params):
        return [
            {"params": params[:2], "weight_decay": 0.03, "adapt": True},
            {"params": params[2:], "weight_decay": 0.0, "adapt": False},
        ]

    ours, theirs = (parameters(dtype=torch.float64) for _ in range(2))
    take_steps(LARS(groups(ours), 0.1, variant="larc", clip=clip), ours, range(5))
    take_steps(timm.optim.Lars(groups(theirs), 0.1, 0.9, trust_clip=clip), theirs, range(5))
    assert_same(ours, theirs, 1e-10)


def test_lamb_equals_timms_on_matrices():
    ours, theirs = (parameters((9, 4), (3, 5, 2), dtype=torch.float64) for _ in range(2))
    take_steps(LAMB(ours, lr=0.1, weight_decay=0.03), ours, range(6))
    peer = timm.optim.Lamb(theirs, 0.1, weight_decay=0.03, max_grad_norm=None, always_adapt=True)
    take_steps(peer, theirs, range(6))
    assert_same(ours, theirs, 1e-12)


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_fault_the_closure_is_taken_and_runs_first(case):
    """MoCo's LARS takes none, and the original wrapper scales before it has run."""
    closed, plain = parameters(), parameters()

    def loss(params):
        value = sum(param.sin().sum() for param in params)
        value.backward()
        return value

    returned = case(closed).step(lambda: loss(closed))
    assert returned == loss(plain)
    case(plain).step()
    assert_same(closed, plain)


@pytest.mark.parametrize("variant", ["simclr", "simclr_popular"])
class TestFaultsOfTheSimCLRPort:
    def step(self, engine, variant, weight, grad, **group):
        param = torch.nn.Parameter(torch.full((2, 2), weight, device=engine.device))
        param.grad = torch.full_like(param, grad)
        groups = [{"params": [param], **group}]
        LARS(groups, 0.5, trust_coefficient=0.1, variant=variant, backend=engine.backend).step()
        return param[0, 0].item()

    def test_zero_weights_move(self, engine, variant):
        assert self.step(engine, variant, weight=0.0, grad=2.0) == -1

    def test_a_zero_gradient_gives_no_nan(self, engine, variant):
        assert self.step(engine, variant, weight=3.0, grad=0.0) == 3

    def test_a_groups_decay_counts(self, engine, variant):
        after = self.step(engine, variant, weight=2.0, grad=0.0, weight_decay=0.1)
        assert after == pytest.approx(2 * (1 - 0.5 * 0.1))


def test_fault_laprop_stands_still_at_zero_lr(engine):
    params = parameters(device=engine.device)
    optimizer = LaProp(params, lr=0.1, weight_decay=0.1, backend=engine.backend)
    take_steps(optimizer, params, range(3))
    before = [param.clone() for param in params]
    optimizer.param_groups[0]["lr"] = 0.0
    take_steps(optimizer, params, range(3))
    assert_same(params, before)


@pytest.mark.parametrize("case", [case for case in CASES if case.name != "wrapper"], ids=repr)
def test_fault_gradients_are_left_alone(case, engine):
    (param,) = parameters((4, 4), device=engine.device)
    param.grad = -torch.ones_like(param)
    case([param], backend=engine.backend).step()
    assert (param.grad == -1).all()


def test_fault_adamax_state_is_not_rounded_on_load():
    params = parameters(dtype=torch.float16)
    saved, loaded = Adamax(params), Adamax(params)
    take_steps(saved, params, range(3))
    loaded.load_state_dict(saved.state_dict())
    average = loaded.state[params[0]]["exp_avg"]
    assert torch.equal(average, saved.state[params[0]]["exp_avg"])
    assert not torch.equal(average, average.half().float())
    assert loaded.supports_memory_efficient_fp16 and loaded.supports_flat_params
