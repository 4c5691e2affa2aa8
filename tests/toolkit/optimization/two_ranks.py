"""Under torchrun: the runs beside their loops, and what else needs several processes."""

import json
import os
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import SGD, AdamW
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader

from tests.documents import run_examples
from tests.modules import Record, Regressor, SaveAt, dataset, trainer
from tests.toolkit.optimization.by_hand import SCENARIOS, errors, share
from toolkit import Optimization, Rule, WarmupCosine
from toolkit.optim import LARS, Muon

RANK = int(os.environ["RANK"])
DDP = {"devices": 2, "strategy": "ddp_find_unused_parameters_true"}


def run(model, data=None, ckpt_path=None, callbacks=(), **settings):
    runner = trainer(
        callbacks=[record := Record(), *callbacks], **DDP | {"max_epochs": 3} | settings
    )
    runner.fit(model, data or share(RANK, 2), ckpt_path=ckpt_path)
    weights = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    return {"lr": record.first, "weights": torch.cat([w.flatten() for w in weights]).tolist()}


class Sharded(Regressor):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


class ManualAndSharded(Sharded):
    def __init__(self, optimization):
        super().__init__(optimization)
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(super().training_step(batch))
        self.optimizers().step()
        self.optimizers().zero_grad()


def fsdp2(model, **settings):
    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    return run(model, strategy=strategy, **settings)


class Orders(Callback):
    def __init__(self):
        self.seen = {}

    def on_train_batch_start(self, trainer, module, batch, index):
        self.seen.setdefault(trainer.current_epoch, []).append(batch[0][0, 0].item())

    def on_train_epoch_end(self, trainer, module):
        trainer.save_checkpoint(f"epoch{trainer.current_epoch}.ckpt")


class StuckOnRankZero(Regressor):
    def on_train_epoch_end(self):
        self.log("metric", 1.0 if RANK == 0 else 1.0 / (self.current_epoch + 1))


def two_optimizers(wrap=partial):
    rule = Rule("net.[03].weight", optimizer=wrap(LARS, lr=1.0, trust_coefficient=0.1))
    return Optimization(wrap(AdamW, lr=0.01), WarmupCosine(warmup_steps=2), rules=[rule])


def zero(kind, **settings):
    return partial(ZeroRedundancyOptimizer, optimizer_class=kind, **settings)


results = {name: errors(scenario, RANK, 2, **DDP) for name, scenario in SCENARIOS.items()}

results["two"] = run(Regressor(two_optimizers()))
results["two under zero"] = run(Regressor(two_optimizers(zero)), callbacks=[SaveAt(4)])
results["two under zero, resumed"] = run(Regressor(two_optimizers(zero)), ckpt_path="4.ckpt")
regrouped = two_optimizers(zero)
regrouped.rules += (Rule("net.3.*", name="head"),)
results["two under zero, regrouped"] = run(Regressor(regrouped), ckpt_path="4.ckpt")


class WithEmbeddings(Regressor):
    def __init__(self, optimization):
        super().__init__(optimization)
        self.tables = nn.ModuleList(nn.Embedding(2, 6) for _ in range(2))

    def training_step(self, batch):
        rows = sum(table((batch[0][:, 0] > 0).long()) for table in self.tables)
        return super().training_step((batch[0] + rows, batch[1]))


for name, wrap in (("Muon", partial), ("Muon under zero", zero)):
    torch.manual_seed(0)
    results[name] = run(WithEmbeddings(Optimization(wrap(Muon, lr=0.02))))

Path("sharded").mkdir(exist_ok=True)
os.chdir("sharded")
results["two under fsdp2"] = fsdp2(Sharded(two_optimizers()), callbacks=[SaveAt(4)])
results["two under fsdp2, resumed"] = fsdp2(Sharded(two_optimizers()), ckpt_path="4.ckpt")

# Without momentum there is no state, so each save takes a step of its own to look for some.
stateless = Optimization(partial(SGD, lr=0.1), WarmupCosine())
results["manual fsdp2"] = fsdp2(ManualAndSharded(stateless), callbacks=[SaveAt(2, 8)])["lr"]

own = Optimization(partial(run_examples("docs/optimizers.md")["Normalised"], lr=0.01))
results["own"], results["own under fsdp2"] = run(Regressor(own)), fsdp2(Sharded(own))

results["orders"] = []
for path in (None, "epoch1.ckpt"):
    shuffled = DataLoader(dataset(), 4, shuffle=True, num_workers=1)
    run(Regressor(stateless), shuffled, path, [orders := Orders()])
    results["orders"].append(orders.seen)

plateau = Optimization(
    partial(SGD, lr=1e-2), partial(ReduceLROnPlateau, patience=0), monitor="metric"
)
results["plateau"] = run(StuckOnRankZero(plateau))["lr"]
results["timed"] = run(Regressor(stateless), max_epochs=None, max_time={"seconds": 1})["lr"]

dist.all_gather_object(ranks := [None, None], results)
if RANK == 0:
    print(json.dumps(ranks))
dist.barrier()  # exiting while gloo's thread still frees a collective's tensors aborts Python
dist.destroy_process_group()
