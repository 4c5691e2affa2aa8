"""A small language model with Muon, an untied head and a stack of experts, on shuffled data.

`python tests/released/language_runs.py FOLDER` stores a run for the installed version. On two
ranks the folder's name says how: `sharded` or `gathered` under FSDP2, or `zero`. With `resume`
after the folder it goes on from it.
"""

import os
import sys
from functools import partial
from pathlib import Path

import torch
from lightning.pytorch import LightningModule, seed_everything
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader

from tests.modules import trainer
from toolkit import Optimization, OptimizerMixin
from toolkit.optim import Muon


class Model(OptimizerMixin, LightningModule):
    def __init__(self, save_to=None):
        super().__init__()
        self.tokens, self.head = nn.Embedding(11, 4), nn.Linear(4, 11, bias=False)
        self.experts = nn.Parameter(torch.randn(2, 4, 4))
        self.optimization = Optimization(partial(Muon, lr=0.02, precision="float32"))
        self.save_to = save_to

    def forward(self, tokens):
        return self.head(torch.einsum("btc,ecd->btd", self.tokens(tokens), self.experts).tanh())

    def training_step(self, tokens):
        return nn.functional.cross_entropy(self(tokens[:, :-1]).mT, tokens[:, 1:])

    def on_train_epoch_end(self):
        if self.save_to and self.current_epoch == self.trainer.max_epochs - 2:
            self.trainer.save_checkpoint(self.save_to, weights_only=False)


class Sharded(Model):
    def configure_model(self):
        fully_shard(self, mesh=self.device_mesh["data_parallel"])


def run(epochs, ckpt_path=None, save_to=None):
    seed_everything(0, verbose=False)
    data, settings = DataLoader(torch.randint(11, (16, 5)), 4, shuffle=True), {}
    kind = Path(sys.argv[1]).name if "WORLD_SIZE" in os.environ else "whole"
    if is_sharded := kind in ("sharded", "gathered"):
        strategy = ModelParallelStrategy(2, 1, save_distributed_checkpoint=kind == "sharded")
        settings = {"strategy": strategy, "devices": 2}
    model = (Sharded if is_sharded else Model)(save_to)
    if kind == "zero":
        settings = {"strategy": "ddp", "devices": 2}
        zero = partial(ZeroRedundancyOptimizer, optimizer_class=Muon, lr=0.02, precision="float32")
        model.optimization = Optimization(zero)
    trainer(max_epochs=epochs, **settings).fit(model, data, ckpt_path=ckpt_path)
    whole = {k: v.full_tensor() if is_sharded else v for k, v in model.state_dict().items()}
    return {"weights": whole}


def resume(folder):
    """In two parts, so that a checkpoint of today's carries the old grouping too."""
    run(3, folder / "last.ckpt", "again.ckpt")
    return run(3, "again.ckpt")


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    if sys.argv[2:] == ["resume"]:
        folder, reached = Path(), resume(folder)
    else:
        run(2, save_to=folder / "last.ckpt")
        reached = run(3)
    if os.environ.get("RANK", "0") == "0":
        torch.save(reached, folder / "reached.pt")
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
