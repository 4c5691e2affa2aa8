"""Runs whose groups or loaders today's rules would set up otherwise. As a script, it stores them.

Run it with a release's own code: python grouped_runs.py FOLDER
"""

import contextlib
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from lightning.pytorch import seed_everything
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.utils.data import DataLoader, Dataset

from tests.modules import Regressor, SaveAt, dataset, trainer
from toolkit import Optimization, param_groups
from toolkit.optim import LARS, Muon

STOPPED_AT, STEPS = 3, 8
OPTIMIZERS = {"adamw": torch.optim.AdamW, "lars": LARS, "muon": partial(Muon, precision="float32")}


def plain_loop(name, marked=None):
    """A model with a table and a plain head, its optimizer, and a function that takes steps."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))
    if marked is not None:
        model[marked].weight._no_weight_decay = True
    optimizer = OPTIMIZERS[name](param_groups(model), lr=0.02, weight_decay=0.1)

    def train(steps):
        for _ in range(steps):
            nn.functional.cross_entropy(model(torch.arange(9)), torch.arange(9) % 3).backward()
            optimizer.step()
            optimizer.zero_grad()

    return model, optimizer, train


def loop_state(model, optimizer, options=None):
    state = get_state_dict(model, optimizer, options=options)
    return dict(zip(("model", "optimizer"), state, strict=True))


class Noisy(Dataset):
    def __init__(self):
        self.rows, self.rng = dataset(), np.random.default_rng(0)

    def __getitem__(self, index):
        inputs, targets = self.rows[index]
        return inputs + self.rng.random(), targets


class Endless:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(1)

    def __iter__(self):
        while True:
            yield from torch.randperm(32, generator=self.generator).tolist()


def train_marked(*callbacks, ckpt_path=None, endless=False):
    """Muon on a model with a marked matrix and a plain head, and generators in its loader."""
    seed_everything(0, verbose=False)
    model = Regressor(Optimization(partial(OPTIMIZERS["muon"], lr=0.02, weight_decay=0.5)))
    model.net = nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 6))
    model.net[0].weight._no_weight_decay = True
    sampler = torch.utils.data.RandomSampler(range(32), generator=torch.Generator().manual_seed(1))
    rows = dataset() if endless else Noisy()
    loader = DataLoader(rows, 4, sampler=Endless() if endless else sampler)
    trainer(max_steps=STEPS, callbacks=list(callbacks)).fit(model, loader, ckpt_path=ckpt_path)
    return model


def store(with_mixin):
    for name in OPTIMIZERS:
        model, optimizer, train = plain_loop(name)
        train(STOPPED_AT)
        dcp.save(loop_state(model, optimizer), checkpoint_id=name)
        train(STEPS - STOPPED_AT)
        torch.save(model.state_dict(), Path(name, "reached.pt"))
    for name in ("marked", "endless") if with_mixin else ():
        Path(name).mkdir()
        with contextlib.chdir(name):
            model = train_marked(SaveAt(STOPPED_AT), endless=name == "endless")
            torch.save(model.state_dict(), "reached.pt")


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir()
    with contextlib.chdir(folder):
        store(with_mixin="format-3" in folder.resolve().parts)
