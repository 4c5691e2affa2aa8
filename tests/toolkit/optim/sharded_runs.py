"""Under torchrun: FSDP2 and ZeRO against one process, across a save and a resume."""

import copy
import json
import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

from tests.optimizer_cases import KERNEL_CASES, MUON
from toolkit.optim.engine import backends

dist.init_process_group("gloo")
RANK, MESH = dist.get_rank(), dist.init_device_mesh("cpu", (2,))
torch.manual_seed(0)
DATA = torch.randn(4, 8, 5)
# 7 rows shard unevenly, and 1 row leaves a rank with nothing.
INITIAL = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3), nn.Tanh(), nn.Linear(3, 1))


def train(model, optimizer, batches):
    """Return the collectives in the last step."""
    for batch in batches:
        optimizer.zero_grad()
        (model(batch) - 1).square().mean().backward()
        with torch.profiler.profile() as profile:
            optimizer.step()
    return sum(event.name.startswith("c10d::") for event in profile.events())


def groups(model):
    return [
        {"params": list(model[0].parameters())},
        {"params": list(model[1:].parameters())},
    ]


def distance(weights, model):
    return max((a - b).abs().max().item() for a, b in zip(weights, model.parameters(), strict=True))


def fsdp(case, backend, folder):
    def build():
        model = fully_shard(copy.deepcopy(INITIAL), mesh=MESH)
        optimizer = case(groups(model), backend=backend)
        return model, optimizer

    def state(model, optimizer):
        return dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))

    model, optimizer = build()
    train(model, optimizer, DATA[:2, RANK::2])
    dcp.save(state(model, optimizer), checkpoint_id=folder)
    model, optimizer = build()
    dcp.load(saved := state(model, optimizer), checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optim"]
    )
    collectives = train(model, optimizer, DATA[2:, RANK::2])
    return [param.full_tensor() for param in model.parameters()], collectives


def zero(case):
    net = copy.deepcopy(INITIAL)
    model = nn.parallel.DistributedDataParallel(net)

    def build():
        return ZeroRedundancyOptimizer(groups(net), case, **case.settings)

    train(model, optimizer := build(), DATA[:2, RANK::2])
    optimizer.consolidate_state_dict()
    dist.broadcast_object_list(saved := [optimizer.state_dict() if RANK == 0 else None])
    (optimizer := build()).load_state_dict(saved[0])
    train(model, optimizer, DATA[2:, RANK::2])
    return list(net.parameters())


results, numba = {}, backends.KERNELS["cpu"]
for case in [*KERNEL_CASES, MUON]:
    single = copy.deepcopy(INITIAL)
    train(single, case(groups(single), backend="foreach"), DATA)
    kernels = ["numba", *["triton"] * ("TRITON_INTERPRET" in os.environ)]
    for engine in ["foreach", *kernels * (case is not MUON)]:
        backends.KERNELS["cpu"] = backends.KERNELS["cuda"] if engine == "triton" else numba
        backend = "foreach" if engine == "foreach" else "fused"
        weights, collectives = fsdp(case, backend, f"{case}-{engine}")
        results[f"{case} fsdp {engine}"] = [distance(weights, single), collectives]
    backends.KERNELS["cpu"] = numba
    results[f"{case} zero"] = [distance(zero(case), single), 0]
if RANK == 0:
    print(json.dumps(results))
dist.barrier()  # exiting while gloo's thread still frees a collective's tensors aborts Python
dist.destroy_process_group()
