"""On two ranks: each accident under each strategy, beside plain Lightning on the other batches."""

import json
import os
from dataclasses import asdict
from functools import partial

import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

from tests.modules import SaveAt
from tests.toolkit.callbacks.spikes.runs import ADAM, Net, batches, fit, poisoned, without
from toolkit.callbacks import NonFiniteGuard, SafeCheckpoint, SpikeGuard

RANK = int(os.environ["RANK"])
DATA = batches(100, seed=RANK)


class Sharded(Net):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def sharding(in_parts):
    strategy = ModelParallelStrategy(2, 1, save_distributed_checkpoint=in_parts)
    return Sharded(ADAM, nn.LayerNorm), strategy


ZERO = partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW, lr=0.01)
KINDS = {
    "ddp": lambda: (Net(ADAM, nn.LayerNorm), "ddp"),
    "zero": lambda: (Net(ZERO, nn.LayerNorm), "ddp"),
    "fsdp2": partial(sharding, True),
    "fsdp2 in one file": partial(sharding, False),
}


class CorruptOneRank(Callback):
    def __init__(self, rank):
        self.rank = rank

    def on_train_batch_start(self, trainer, module, batch, index):
        if self.rank == RANK and index == 66:
            weight = module.net[3].weight.data
            getattr(weight, "to_local", lambda: weight)()[0, 0] = 1e4


def run(kind, data, *callbacks, change=lambda module: None, **settings):
    module, strategy = KINDS[kind]()
    change(module)
    settings |= {"devices": 2, "strategy": strategy, "use_distributed_sampler": False}
    fit(data, *callbacks, module=module, **settings)
    weights = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in module.parameters()]
    return torch.cat([weight.flatten() for weight in weights]).tolist()


results = {}
bad_data = poisoned(DATA, [12, *range(16, 24)] if RANK == 1 else [])
for kind in KINDS:
    # DDP's checkpoint would mend rank 1, as it holds the weights of rank 0.
    steps, corrupt = (17, 18, 23, 66, 67, 68), CorruptOneRank(0 if kind == "ddp" else 1)
    found = results[kind] = {
        "guarded": run(kind, bad_data, corrupt, SaveAt(*steps), guard := SpikeGuard())
    }
    found["events"] = [asdict(event) for event in guard.events]
    found["oracle"] = run(kind, without(DATA, range(29), range(54, 71)))
    found["resumed"] = [
        run(kind, bad_data, corrupt, SpikeGuard(), ckpt_path=f"{n}.ckpt") for n in steps
    ]
    if kind == "zero":  # the shards of its copy do not fit another strategy
        found["as ddp"] = run("ddp", DATA, SpikeGuard(), ckpt_path="23.ckpt")
    dist.barrier()
    for step in steps if RANK == 0 else ():
        os.rename(f"{step}.ckpt", f"{kind} {step}.ckpt")  # noqa: PTH104
    dist.barrier()

    try:
        data = poisoned(DATA, range(30, 100) if RANK == 1 else [], torch.nan)
        run(kind, data, SpikeGuard(trial_steps=9), SafeCheckpoint(kind), enable_checkpointing=True)
    except FloatingPointError as error:
        found["stop"] = str(error)
    found["after the stop"] = run(kind, DATA[:41], ckpt_path=f"{kind}/last.ckpt")


def spoil_gradients(factor, module):
    """On rank 1 alone, behind a loss that is as usual."""

    def hook(layer, inputs, output):
        if RANK == 1 and module.global_step == 30:
            output.register_hook(lambda grad: grad * factor)

    module.net[1].register_forward_hook(hook)


run("ddp", DATA[:32], guard := SpikeGuard(), change=partial(spoil_gradients, 1e4))
results["gradient alone"] = asdict(guard.events[0])
try:
    run("ddp", DATA[:32], NonFiniteGuard(), change=partial(spoil_gradients, torch.inf))
except FloatingPointError as error:
    results["infinite gradient"] = str(error)

dist.all_gather_object(ranks := [None, None], results)
if RANK == 0:
    print(json.dumps(ranks))
dist.barrier()
dist.destroy_process_group()
