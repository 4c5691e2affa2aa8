"""Triton's kernels must agree with foreach before they touch a user's weights."""

import json
import random
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tests.optimizer_cases import KERNEL_CASES, assert_same, parameters, take_steps
from tests.processes import on_two_ranks
from toolkit.errors import Unsupported
from toolkit.optim import LAMB, Adamax
from toolkit.optim.engine import backends
from toolkit.optim.engine import self_check as check

faulty_kernels = pytest.importorskip("tests.toolkit.optim.faulty_kernels", exc_type=ImportError)
pytestmark = [pytest.mark.slow, pytest.mark.parametrize("engine", ["triton"], indirect=True)]


def triton_missing(patch):
    patch.setitem(sys.modules, "toolkit.optim.kernels.cuda.launch", None)


FAULTS = {
    faulty_kernels.wrong_arithmetic: "disagrees with foreach",
    faulty_kernels.tails_left_out: "disagrees with foreach",
    faulty_kernels.a_write_past_the_end: "disagrees with foreach",
    faulty_kernels.alignment_taken_for_granted: "disagrees with foreach",
    faulty_kernels.source_that_does_not_compile: "cannot be built.*no_such_function",
    triton_missing: "cannot be built.*ModuleNotFoundError",
}


@pytest.fixture(autouse=True)
def _new_process(monkeypatch):
    monkeypatch.setattr(backends, "_has_warned", False)
    backends.kernel_problem.cache_clear()
    yield
    backends.kernel_problem.cache_clear()


def trained(engine, backend, dtype=torch.float32):
    params = parameters(device=engine.device, dtype=dtype)
    take_steps(Adamax(params, lr=0.1, backend=backend), params, range(3))
    return params


def test_every_rule_is_checked(engine):
    optimizers = [case(parameters()) for case in KERNEL_CASES]
    assert {each._kernel(each.param_groups[0]) for each in optimizers} == set(check.OPTIMIZERS)


@pytest.mark.parametrize("rule", check.OPTIMIZERS)
def test_sound_kernels_pass_in_every_dtype(engine, rule):
    kernels = backends.kernels_of(rule, torch.device(engine.device))
    assert list(map(backends.kernel_problem, kernels)) == [None] * 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sound_kernels_pass_without_kahan_and_with_wide_gradients(engine, dtype):
    kernel = backends.Kernel("cuda", "lamb", torch.device(engine.device), dtype, dtype, False)
    assert backends.kernel_problem(kernel) is None
    assert backends.kernel_problem(kernel._replace(grad_dtype=torch.float32)) is None


@pytest.mark.filterwarnings("error")
def test_auto_takes_the_kernel(engine):
    optimizer = LAMB(params := parameters(device=engine.device))
    take_steps(optimizer, params, range(2))
    assert [update.kernel.package for update in optimizer._plan.updates] == ["cuda"]


@pytest.mark.parametrize("fault", FAULTS)
def test_auto_warns_once_and_reaches_foreachs_weights(engine, fault, monkeypatch):
    fault(monkeypatch)
    with pytest.warns(UserWarning, match=FAULTS[fault]) as caught:
        warnings.simplefilter("always")
        reached = [trained(engine, "auto", dtype) for dtype in (torch.float32, torch.float16)]
    assert sum(warning.category is UserWarning for warning in caught) == 1
    assert_same(reached[0], trained(engine, "foreach"))
    assert_same(reached[1], trained(engine, "foreach", torch.float16))


@pytest.mark.parametrize("fault", FAULTS)
def test_fused_raises_before_anything_changes(engine, fault, monkeypatch):
    fault(monkeypatch)
    optimizer = Adamax(params := parameters(device=engine.device), backend="fused")
    with pytest.raises(Unsupported, match=FAULTS[fault]):
        take_steps(optimizer, params, [0])
    assert_same(params, parameters(device=engine.device))
    assert not optimizer.state


def test_the_check_draws_no_random_number_and_runs_no_hook(engine):
    def generators():
        on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_available() else []
        states = [state.tolist() for state in (torch.get_rng_state(), *on_gpus)]
        return states, random.getstate(), np.random.get_state()[1].tolist()

    before, steps = generators(), []
    with register_optimizer_step_pre_hook(lambda *_: steps.append(1)):
        trained(engine, "fused")
    assert backends.kernel_problem.cache_info().misses == 1
    assert generators() == before and len(steps) == 3


def test_the_check_does_not_depend_on_the_users_modes(engine, request):
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.bfloat16)
    with torch.autocast(engine.device), torch.device("meta"):
        kernel, *_ = backends.kernels_of("lamb", torch.device(engine.device))
        assert backends.kernel_problem(kernel) is None


def test_ranks_fall_back_together(engine):
    on_two_ranks(Path(faulty_kernels.__file__), TRITON_INTERPRET="1")
    first, second = (json.loads(Path(f"rank{rank}.json").read_text()) for rank in range(2))
    for name, is_fused in {"sound": True, "faulty": False, "alone": False}.items():
        assert first[name] == second[name] and first[name][1] is is_fused, name
    assert first["faulty"] == first["foreach"]
    assert len(first["warnings"]) == len(second["warnings"]) == 1
    assert "on every rank" in first["warnings"][0] and "disagrees" in second["warnings"][0]
