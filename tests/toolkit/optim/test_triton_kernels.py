"""What the agreement tests cannot show: launches, and compilation for real GPUs."""

import json
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from tests.optimizer_cases import KERNEL_CASES, assert_same, parameters, take_steps
from tests.processes import python

pytest.importorskip("triton")
only_triton = pytest.mark.parametrize("engine", ["triton"], indirect=True)


@only_triton
@pytest.mark.parametrize("case", KERNEL_CASES, ids=repr)
@pytest.mark.slow
def test_at_most_three_launches(case, engine, monkeypatch):
    from toolkit.optim.kernels.cuda import launch

    launches = []
    for name, kernel in {"sweep": launch.sweep, "add_up": launch.add_up}.items():
        # The interpreter of older Tritons has no `run`, so this counts the grids asked for.
        grids = Mock(wraps=kernel.__getitem__)
        monkeypatch.setattr(launch, name, type("Counted", (), {"__getitem__": grids})())
        launches.append(grids)
    fused = parameters(*[(3, 2)] * 8, (100, 90), device=engine.device)
    plain = parameters(*[(3, 2)] * 8, (100, 90), device=engine.device)
    take_steps(case(fused, backend="fused"), fused, [0])
    take_steps(case(plain, backend="foreach"), plain, [0])
    assert 1 <= sum(grids.call_count for grids in launches) <= 3
    assert_same(fused, plain, 1e-6)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("backend", ["fused", "foreach"])
@pytest.mark.parametrize("case", KERNEL_CASES, ids=repr)
def test_a_gpu_step_is_repeatable_and_never_waits(case, backend, request):
    runs = [parameters((3000, 1001), (5,), device="cuda") for _ in range(2)]
    request.addfinalizer(lambda: torch.cuda.set_sync_debug_mode("default"))
    for params in runs:
        optimizer = case(params, backend=backend)
        take_steps(optimizer, params, [0])
        torch.cuda.set_sync_debug_mode("error")
        optimizer.step()
        torch.cuda.set_sync_debug_mode("default")
    assert_same(*runs)


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.slow
def test_compiles_to_wide_accesses_without_atomics(architecture):
    script = Path(__file__).with_name("compile_triton.py")
    kernels = json.loads(python(script, architecture, TRITON_INTERPRET="0"))
    assert len(kernels) == 12 + 2 * 2 + 1
    for name, kernel in kernels.items():
        assert kernel["binary_bytes"] > 0 and not kernel["atomics"], name
        assert kernel["wide_loads"] or name == "add_up", name
        # Fewer than one for each of a thread's 16 elements, in each of the kernel's two branches.
        assert kernel["float64"] < 2 * 16 or name == "add_up", name
    # Two arrays of 16 elements a thread: the unused momentum is not read.
    assert kernels["lars measure float32"]["wide_loads"] == 8
