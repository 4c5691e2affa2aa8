"""Threads, forks and the compiler's cache."""

import shutil
from functools import partial

import pytest
import torch

from tests.optimizer_cases import KERNEL_CASES, assert_same, parameters, take_steps
from tests.processes import ROOT, python
from toolkit.optim import LARS

STEP = """
import torch
from toolkit.optim import LARS
def step():
    weight = torch.nn.Parameter(torch.ones(600, 600))
    weight.grad = torch.ones(600, 600)
    LARS([weight], lr=1, trust_coefficient=0.5, backend="fused").step()
    return weight[-1, -1].item()
"""


@pytest.mark.parametrize("case", KERNEL_CASES, ids=repr)
def test_results_do_not_depend_on_the_thread_count(case, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    shapes = [(1100, 1001), (7,), (300, 200), *[(3, 3)] * 50]
    results = []
    for threads, backend in [(1, "fused"), (2, "fused"), (3, "fused"), (1, "foreach")]:
        torch.set_num_threads(threads)
        results.append(parameters(*shapes))
        take_steps(case(results[-1], backend=backend), results[-1], range(2))
        assert torch.get_num_threads() == threads
    assert_same(results[0], results[1])
    assert_same(results[0], results[2])
    assert_same(results[0], results[3], 1e-5)


@pytest.mark.parametrize("backend", ["fused", "foreach"])
def test_norms_of_large_tensors_do_not_drift(backend):
    (param,) = parameters((5000, 4000))
    param.grad = torch.full_like(param, 0.1)
    expected = param.double().norm() / param.grad.double().norm()
    optimizer = LARS([param], 1, trust_coefficient=1, backend=backend)
    optimizer.step()
    assert optimizer.trust_ratios()[param].item() == pytest.approx(expected.item(), rel=1e-9)


@pytest.mark.slow
def test_imports_stay_light_and_torchs_thread_count_stays():
    code = """
import sys, toolkit.rules, toolkit.schedules
assert not {"numba", "lightning"} & sys.modules.keys()
torch.set_num_threads(2)
print(step(), torch.get_num_threads(), "numba" in sys.modules)
"""
    assert python("-c", STEP + code, NUMBA_NUM_THREADS="4").split() == ["0.5", "2", "True"]


@pytest.mark.slow
def test_a_kernel_runs_after_a_fork():
    code = """
import os, signal
torch.set_num_threads(2)
weight = torch.nn.Parameter(torch.ones(600, 600))
weight.grad = torch.ones(600, 600)
optimizer = LARS([weight], lr=1, momentum=0, trust_coefficient=0.5, backend="fused")
optimizer.step()
if os.fork() == 0:
    signal.alarm(60)
    optimizer.step()
    print(weight[-1, -1].item(), flush=True)
    os._exit(0)
os.wait()
"""
    assert python("-c", STEP + code).split() == ["0.25"]


@pytest.mark.slow
def test_a_read_only_install_works(tmp_path):
    # Files where the cache folders would go stop even root from writing.
    package = tmp_path / "site/toolkit"
    shutil.copytree(ROOT / "toolkit", package, ignore=shutil.ignore_patterns("__pycache__"))
    blocked = package / "optim/kernels/cpu/__pycache__"
    blocked.touch()
    places = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocked))
    code = STEP + "import toolkit; print(step(), toolkit.__file__)"
    output = python("-c", code, PYTHONPATH=str(package.parent), **places)
    assert output.split() == ["0.5", str(package / "__init__.py")]
