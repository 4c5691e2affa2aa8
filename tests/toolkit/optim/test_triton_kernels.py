"""What the agreement tests cannot show: launches, and compilation for real GPUs."""

import json
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.optimizer_cases import KERNEL_CASES, assert_same, parameters, take_steps
from tests.processes import python
from toolkit.optim.engine.base import MultiTensorOptimizer

pytest.importorskip("triton")
only_triton = pytest.mark.parametrize("engine", ["triton"], indirect=True)
UPLOADS = {"is_pinned", "_pin_memory", "_to_copy"}


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.overloadpacket.__name__)
        return func(*args, **kwargs or {})


@only_triton
@pytest.mark.parametrize("groups", [1, 8])
@pytest.mark.parametrize("case", KERNEL_CASES, ids=repr)
@pytest.mark.slow
def test_at_most_three_launches_and_no_sync(case, groups, engine, monkeypatch):
    from toolkit.optim.kernels.cuda import launch

    def warmed_up(backend):
        params = parameters(*[(3, 2)] * 7, (100, 90), device=engine.device)
        decayed = [{"params": params[n::groups], "lr": 0.1 * 0.9**n} for n in range(groups)]
        take_steps(optimizer := case(decayed, backend=backend), params, range(2))
        return params, optimizer

    (fused, optimizer), (plain, reference) = warmed_up("fused"), warmed_up("foreach")
    launches, outside = [], Operations()

    class Counted:
        def __init__(self, kernel):
            self.kernel = kernel

        def __getitem__(self, grid):
            def run(*arguments, **constants):
                launches.append(grid)
                before = len(outside.names)
                self.kernel[grid](*arguments, **constants)
                del outside.names[before:]  # the interpreter's own

            return run

    for name in ("sweep", "add_up"):
        monkeypatch.setattr(launch, name, Counted(getattr(launch, name)))
    with outside:
        MultiTensorOptimizer._update(optimizer)  # without the step of a wrapper's inner optimizer
    assert 1 <= len(launches) <= 3
    # Nothing that computes, or that reads a value back.
    assert set(outside.names) <= {"empty", "lift_fresh", "slice", "select", *UPLOADS}
    with torch.no_grad():
        MultiTensorOptimizer._update(reference)
    assert_same([*fused, *(p.grad for p in fused)], [*plain, *(p.grad for p in plain)], 1e-6)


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
