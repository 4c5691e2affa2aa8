"""Under torchrun: everything in the toolkit that depends on the number of processes."""

import json
import os
import signal
import warnings
from functools import partial

import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from tests.documents import run_examples
from tests.modules import Record, Regressor, SaveAt, dataset, trainer
from tests.toolkit import regression
from tests.toolkit.test_mixin import Thaw
from toolkit import Optimization, Rule, WarmupCosine, param_groups
from toolkit.callbacks import (
    CollapseMonitor,
    KNNMonitor,
    NoiseScaleMonitor,
    NonFiniteGuard,
    SafeCheckpoint,
    TrustRatioMonitor,
)
from toolkit.optim import LARS, Muon

RANK = int(os.environ["RANK"])
LARS_SETTINGS = {"lr": 8.0, "weight_decay": 0.01, "trust_coefficient": 0.1}
OPTIMIZATION = Optimization(partial(LARS, **LARS_SETTINGS), WarmupCosine(warmup_epochs=1), "linear")


class Sharded(Regressor):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def run(model=None, callbacks=(), ckpt_path=None, **settings):
    model, record = model or Regressor(OPTIMIZATION), Record()
    settings = {"devices": 2, "strategy": "ddp", "max_epochs": 3} | settings
    data = DataLoader(dataset(), 4, sampler=DistributedSampler(dataset(), 2, RANK, shuffle=False))
    trainer(callbacks=[record, *callbacks], **settings).fit(model, data, ckpt_path=ckpt_path)
    weights = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    return {"lr": record.first, "weights": torch.cat([w.flatten() for w in weights]).tolist()}


def monitored(name):
    logger = CSVLogger(".", name=name, version="")
    return {"logger": logger, "callbacks": [TrustRatioMonitor(1), NonFiniteGuard(), SaveAt(8)]}


class PoisonOneRank(Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        if trainer.global_step == 11 and RANK == 1:
            batch[0].fill_(torch.nan)


class TerminateOneRank(Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        if index == 2 and RANK == 1:
            os.kill(os.getpid(), signal.SIGTERM)


class Validated(Regressor):
    """Rank 1 has more validation batches than rank 0, and gets SIGTERM in its last."""

    def val_dataloader(self):
        return DataLoader(dataset(8 + 8 * RANK), 4)

    def validation_step(self, batch, index):
        if index == 3:
            os.kill(os.getpid(), signal.SIGTERM)


def failure(*args, **settings):
    try:
        run(*args, **settings)
    except (Exception, SystemExit) as error:
        return f"{type(error).__name__}: {error}"


def zero(lr=8.0):
    optimizer = partial(ZeroRedundancyOptimizer, optimizer_class=LARS, **LARS_SETTINGS | {"lr": lr})
    return Regressor(Optimization(optimizer, WarmupCosine(warmup_epochs=1), "linear"))


def fsdp2(**settings):
    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    return run(Sharded(OPTIMIZATION), strategy=strategy, **settings)


results = {"ddp": run(**monitored("ddp"))}
if RANK == 0:
    os.rename("8.ckpt", "ddp.ckpt")  # noqa: PTH104
results["thawed"] = run(callbacks=[Thaw()])
results["zero"] = run(zero(), **monitored("zero"))
results["zero resumed"] = run(zero(), ckpt_path="8.ckpt")
results["zero with half the lr"] = run(zero(4.0), ckpt_path="8.ckpt")
dist.barrier()
if RANK == 0:
    os.remove("8.ckpt")  # noqa: PTH107
results["fsdp2"] = fsdp2(**monitored("fsdp2"))
results["fsdp2 resumed"] = fsdp2(ckpt_path="8.ckpt")
manual = run_examples("docs/scaling.md")
results["manual"] = [
    run(manual["Sharded"](), strategy=manual["strategy"])["lr"],
    run(Regressor(manual["optimization"]))["lr"],
]
results["stop"] = failure(callbacks=[PoisonOneRank(), NonFiniteGuard()])
with warnings.catch_warnings(action="ignore"):
    results["skip"] = run(callbacks=[PoisonOneRank(), NonFiniteGuard("skip")])
results["sigterm"] = failure(
    callbacks=[TerminateOneRank(), SafeCheckpoint("sigterm")],
    enable_checkpointing=True,
    accumulate_grad_batches=2,
)
results["uneven validation"] = failure(
    Validated(OPTIMIZATION),
    [SafeCheckpoint("uneven")],
    enable_checkpointing=True,
    use_distributed_sampler=False,
)
fsdp2(callbacks=[SafeCheckpoint("sharded")], enable_checkpointing=True, max_epochs=2)

for accumulated in (1, 2):
    noise = NoiseScaleMonitor(every_n_steps=1)
    parts = DataLoader(regression.batches([64] * accumulated, seed=RANK), batch_size=None)
    settings = {"accumulate_grad_batches": accumulated, "use_distributed_sampler": False}
    runner = trainer(devices=2, strategy="ddp", max_epochs=1, callbacks=[noise], **settings)
    runner.fit(regression.Regression(), parts)
    results[f"noise scale of {accumulated}"] = noise.noise_scale
results["muon"] = run(Regressor(Optimization(partial(Muon, lr=0.01, precision="float32"))))

bank, queries = (TensorDataset(*tensors) for tensors in torch.load("knn.pt"))
monitor = KNNMonitor(bank, queries, features=torch.clone, batch_size=16)
runner = trainer(devices=2, strategy="ddp", max_epochs=1, callbacks=[monitor])
runner.fit(model := Regressor(OPTIMIZATION), DataLoader(dataset(), 4))
results["knn"] = runner.callback_metrics["val/knn_top1"].item()


class Validated(Regressor):
    def validation_step(self, batch):
        pass


def spread_and_statistics(model, callbacks, validation=None):
    runner = trainer(devices=2, strategy="ddp", max_epochs=2, callbacks=callbacks)
    runner.fit(model, DataLoader(dataset(), 4), validation)
    with torch.no_grad():
        features = torch.nn.functional.normalize(model.eval()(dataset().tensors[0]))
    return {
        "logged": float(runner.callback_metrics.get("val/feature_std", 0)),
        "own": features.var(dim=0, correction=0).sum().sqrt().item(),
        "statistics": model.net[1].running_mean.tolist(),
    }


normed = partial(Validated, OPTIMIZATION, "BatchNorm1d")
results["spread"] = {
    "unmonitored": spread_and_statistics(normed(), []),
    "after epochs": spread_and_statistics(normed(), [CollapseMonitor(dataset())]),
    "validated": spread_and_statistics(normed(), [CollapseMonitor()], DataLoader(dataset(), 4)),
}

wrapped = torch.nn.parallel.DistributedDataParallel(model.net)
results["names"] = [g["param_names"] for g in param_groups(wrapped, [Rule("0.*", lr_scale=1)])]

dist.all_gather_object(ranks := [None, None], results)
if RANK == 0:
    print(json.dumps(ranks))
dist.barrier()  # exiting while gloo's thread still frees a collective's tensors aborts Python
dist.destroy_process_group()
