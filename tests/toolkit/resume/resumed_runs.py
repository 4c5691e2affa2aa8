"""Runs that draw every kind of random number, stopped and resumed. As a script, on two ranks."""

import json
import random
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, seed_everything
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader, Dataset, WeightedRandomSampler

from tests.modules import trainer
from toolkit import Optimization, OptimizerMixin, WarmupCosine
from toolkit.optim import Muon

SAMPLES = 24


class Samples(Dataset):
    """Augmented, unless `noise` is 0. Each process notes what it loads in a file."""

    def __init__(self, noise=0.1):
        self.noise, self.rng = noise, np.random.default_rng(5)
        self.rows = torch.randn(SAMPLES, 6, generator=torch.Generator().manual_seed(1))

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        with Path("loaded").open("a") as file:
            file.write(f"{int(index)}\n")
        draws = torch.rand(6) + random.random() + np.random.rand() + self.rng.random()
        return self.rows[index] + self.noise * draws, index


def loaded():
    """Since it was last asked."""
    indices = list(map(int, Path("loaded").read_text().split())) if Path("loaded").exists() else []
    Path("loaded").unlink(missing_ok=True)
    return indices


class Model(OptimizerMixin, LightningModule):
    """Its epoch hooks draw numbers, set up what a step needs, and move what a checkpoint holds."""

    def __init__(self, noise=0.1):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 9), nn.Dropout(noise), nn.Linear(9, 6))
        self.register_buffer("epochs_begun", torch.zeros(()))
        muon = partial(Muon, lr=0.02, precision="float32")
        self.optimization = Optimization(muon, WarmupCosine(warmup_steps=2))
        self.noise, self.events = noise, []

    def on_train_epoch_start(self):
        self.target = self.current_epoch + self.noise * torch.rand(6)
        self.epochs_begun += 1
        self.events.append(("start", self.current_epoch))

    def training_step(self, batch, batch_idx):
        rows, indices = batch["a"] if isinstance(batch, dict) else batch
        if isinstance(batch, dict):
            rows = rows + batch["b"][0].mean(0)
        self.events.append(
            ("batch", self.current_epoch, batch_idx, torch.as_tensor(indices).tolist())
        )
        return (self.net(rows) - self.target).square().mean() * self.epochs_begun

    def validation_step(self, batch):
        self.events.append(("validation", self.global_step))

    def on_train_epoch_end(self):
        with torch.no_grad():
            self.net[0].bias += self.noise * self.trainer.strategy.broadcast(torch.rand(9))
        self.events.append(("end", self.current_epoch))

    @property
    def trained(self):
        return [index for kind, *rest in self.events if kind == "batch" for index in rest[-1]]


class SaveEach(Callback):
    """Numbered checkpoints from one hook, each with the count of events so far."""

    def __init__(self, hook):
        self.counts = []
        setattr(self, hook, self.save)

    def save(self, trainer, module, *_):
        if not trainer.sanity_checking:
            trainer.save_checkpoint(f"{len(self.counts)}.ckpt")
            self.counts.append(len(module.events))


def shuffled(batch_size=4, noise=0.1, **settings):
    return DataLoader(Samples(noise), batch_size, **{"shuffle": True} | settings)


def weighted():
    return shuffled(shuffle=False, sampler=WeightedRandomSampler(range(1, 25), SAMPLES))


@dataclass
class Run:
    loader: object = shuffled
    settings: dict = field(default_factory=dict)
    noise: float = 0.1
    seed: int | None = 3

    def __call__(self, *callbacks, ckpt_path=None, **changes):
        if self.seed is not None:
            seed_everything(self.seed, verbose=False)
        model, settings = Model(self.noise), {"max_epochs": 2} | self.settings | changes
        if settings.get("devices") == 2:
            settings["strategy"] = DDPStrategy()
        runner = trainer(callbacks=list(callbacks), **settings)
        validation = DataLoader(torch.zeros(4, 6), 4)
        runner.fit(model, self.loader(), validation, ckpt_path=ckpt_path, weights_only=True)
        return model


def distance(first, second):
    pairs = zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    return max((a - b).abs().max().item() for a, b in pairs)


def distances_after_each(run, hook="on_train_batch_end"):
    unbroken = run(saver := SaveEach(hook))
    return [distance(run(ckpt_path=f"{n}.ckpt"), unbroken) for n in range(len(saver.counts))]


if __name__ == "__main__":
    two = {"devices": 2}
    runs = {
        "shuffled": Run(partial(shuffled, 2), two | {"accumulate_grad_batches": 2}),
        "workers": Run(partial(shuffled, num_workers=2), two),
        "weighted": Run(weighted, two),
    }
    results = {name: distances_after_each(run) for name, run in runs.items()}

    class SeedEachRank(Callback):
        def on_fit_start(self, trainer, module):
            torch.manual_seed(trainer.global_rank)

    unbroken = runs["workers"](SeedEachRank(), SaveEach("on_train_batch_end"))
    results["a seed each"] = [
        distance(runs["workers"](SeedEachRank(), ckpt_path="3.ckpt"), unbroken)
    ]
    # Left for one process to resume.
    model = Run(partial(shuffled, 2, noise=0), two, noise=0)(SaveEach("on_train_batch_end"))
    if model.global_rank == 0:
        torch.save(model.state_dict(), "reached.pt")
        print(json.dumps(results))
    torch.distributed.barrier()
