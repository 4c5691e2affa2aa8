"""On two ranks under FSDP2: a run with a marked matrix, and a plain loop with a plain head.

`sharded_groups.py FOLDER` stores the first for the installed version; with `resume` after the
folder it goes on from it, and prints how far each run is from its unbroken one.
"""

import json
import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from lightning.pytorch import seed_everything
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

from tests.modules import Regressor, SaveAt, dataset, loader, trainer
from toolkit import Optimization, param_groups
from toolkit.optim import Muon

muon = partial(Muon, lr=0.02, weight_decay=0.5, precision="float32")


def network():
    seed_everything(0, verbose=False)
    return nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 8), nn.Linear(8, 6))


def whole(model):
    return torch.cat([param.full_tensor().detach().flatten() for param in model.parameters()])


class Marked(Regressor):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])
        self.net[0].weight._no_weight_decay = True


def train_marked(*callbacks, ckpt_path=None):
    (model := Marked(Optimization(muon))).net = network()
    settings = {"strategy": ModelParallelStrategy(2, 1), "devices": 2, "max_epochs": 3}
    trainer(callbacks=list(callbacks), **settings).fit(model, loader(), ckpt_path=ckpt_path)
    return whole(model)


def plain_loop(steps, start=None, end=None):
    model = fully_shard(network())
    optimizer, (inputs, targets) = muon(param_groups(model)), dataset().tensors

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    if start:
        dcp.load(read := state(), checkpoint_id=start)
        set_state_dict(
            model, optimizer, model_state_dict=read["model"], optim_state_dict=read["optimizer"]
        )
    for _ in range(steps):
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
    if end:
        dcp.save(state(), checkpoint_id=end)
    return whole(model)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    if sys.argv[2:] == ["resume"]:
        reached = torch.load(folder / "reached.pt")
        runs = [
            train_marked(SaveAt(5), ckpt_path=folder / "3.ckpt"),
            train_marked(ckpt_path="5.ckpt"),
        ]
        distances = [(run - reached).abs().max().item() for run in (*runs, train_marked())]
        plain_loop(2, end="loop")
        distances.append((plain_loop(2, start="loop") - plain_loop(4)).abs().max().item())
        print(json.dumps({"distances": distances}))
    else:
        torch.save(train_marked(SaveAt(3)), folder / "reached.pt")
    torch.distributed.barrier()
