"""Faults to put into the Triton kernels. Under torchrun, one rank's kernel has one."""

import json
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import triton
import triton.language as tl

from tests.optimizer_cases import parameters, take_steps
from toolkit.optim import LAMB, Adamax, LaProp
from toolkit.optim.engine import backends, consensus, tables
from toolkit.optim.kernels.cuda import adamax, launch, sweep
from toolkit.optim.kernels.cuda.adamax import apply as right_rule
from toolkit.optim.kernels.cuda.memory import store as right_store


@triton.jit
def _slightly_wrong(w, g, m, u, s, results):
    w, g, m, u, first, second = right_rule(w, g, m, u, s, results)
    return w * 1.001, g, m, u, first, second


@triton.jit
def _store_no_tail(block, values, mask):
    return right_store(block, values, mask) if mask is None else values


@triton.jit
def _unfinished(w, g, m, u, s, results):
    return tl.no_such_function(w)


def wrong_arithmetic(patch):
    patch.setattr(adamax, "apply", _slightly_wrong)


def tails_left_out(patch):
    patch.setattr(sweep, "store", _store_no_tail)


def a_write_past_the_end(patch):
    def chunks(sizes, device):
        table, firsts = tables.chunk_table(sizes, launch.BLOCK)
        table = table.copy()
        table[2, tables.LENGTH] += 1
        return torch.from_numpy(table).to(device), torch.from_numpy(firsts).to(device)

    patch.setattr(launch, "_chunks", chunks)


def alignment_taken_for_granted(patch):
    right = launch.Launcher.launch
    patch.setattr(launch.Launcher, "launch", lambda self, at, *more: right(self, at & ~15, *more))


def source_that_does_not_compile(patch):
    patch.setattr(adamax, "apply", _unfinished)


def main():
    dist.init_process_group("gloo")
    rank, results = dist.get_rank(), {}
    backends.KERNELS["cpu"] = backends.KERNELS["cuda"]

    def run(optimizer, backend="auto"):
        stepper = optimizer(params := parameters(), backend=backend)
        take_steps(stepper, params, range(3))
        return [torch.cat([p.flatten() for p in params]).tolist(), stepper._plan is not None]

    with warnings.catch_warnings(record=True, action="always") as caught:
        results["sound"] = run(LAMB)
        if rank == 1:
            wrong_arithmetic(pytest.MonkeyPatch())
        results["faulty"], results["foreach"] = run(Adamax), run(Adamax, "foreach")
        consensus.TIMEOUT = timedelta(seconds=0.5)
        for turn in range(2):  # so the other rank comes too late
            if rank == turn:
                results["alone"] = run(LaProp)
            dist.barrier()
    results["warnings"] = [str(warning.message) for warning in caught]
    Path(f"rank{rank}.json").write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
