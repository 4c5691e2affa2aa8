"""A plain LightningModule, its batches and its accidents.

The lr is constant, so a run that leaves batches out or undoes them must equal plain Lightning's run
on the others.
"""

import copy
import warnings
from functools import partial

import torch
from lightning.pytorch import Callback, LightningModule
from torch import nn
from torch.utils.data import DataLoader

from tests.modules import trainer

SGD = partial(torch.optim.SGD, lr=0.02, momentum=0.9)
ADAM = partial(torch.optim.AdamW, lr=0.01)


class Net(LightningModule):
    def __init__(self, optimizer=SGD, norm=nn.BatchNorm1d):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.net = nn.Sequential(nn.Linear(6, 16), norm(16), nn.Tanh(), nn.Linear(16, 2))
        self.make_optimizer = optimizer

    def training_step(self, batch):
        return (self.net(batch[0]).float() - batch[1]).square().mean()

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


class Taught(Net):
    """With a teacher, which the loss depends on."""

    def __init__(self, *args):
        super().__init__(*args)
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)

    def training_step(self, batch):
        gap = (self.net(batch[0]) - self.teacher(batch[0])).square().mean()
        return super().training_step(batch) + 0.1 * gap

    @torch.no_grad()
    def on_train_batch_end(self, *_):
        torch._foreach_lerp_([*self.teacher.parameters()], [*self.net.parameters()], 0.2)


def batches(count, size=32, seed=1):
    random = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, size, 6, generator=random)
    targets = (
        inputs[..., :2] - inputs[..., 2:4] + 0.5 * torch.randn(count, size, 2, generator=random)
    )
    return list(zip(inputs, targets, strict=True))


def poisoned(data, places, factor=255.0):
    return [(factor * x, factor * y) if at in places else (x, y) for at, (x, y) in enumerate(data)]


def without(data, *spans):
    return [batch for at, batch in enumerate(data) if not any(at in span for span in spans)]


class Corrupt(Callback):
    """Sets one weight of the last layer before these batches."""

    def __init__(self, *places, value=1e4):
        self.places, self.value = places, value

    def on_train_batch_start(self, trainer, module, batch, index):
        if index in self.places:
            module.net[3].weight.data[0, 0] = self.value


class RaiseLR(Callback):
    def __init__(self, places, factor=100):
        self.places, self.factor = places, factor

    def on_train_batch_start(self, trainer, module, batch, index):
        for group in trainer.optimizers[0].param_groups:
            usual = group.setdefault("initial_lr", group["lr"])
            group["lr"] = usual * (self.factor if index in self.places else 1)


def fit(data, *callbacks, module=None, ckpt_path=None, **settings):
    """Train for an epoch, and return the module. A resumed run takes the rest of the batches."""
    module = module or Net()

    class Rest(DataLoader):
        def __iter__(self):
            return iter(data[module.global_step :])

    runner = trainer(callbacks=list(callbacks), **{"max_epochs": 1} | settings)
    with warnings.catch_warnings(record=True) as module.warned:
        warnings.simplefilter("always")
        loader = Rest(data, None) if ckpt_path else DataLoader(data, None)
        try:
            runner.fit(module, loader, ckpt_path=ckpt_path, weights_only=True)
        finally:
            module.warned = [str(one.message) for one in module.warned]
    return module


def error_of(module, data):
    with torch.no_grad():
        losses = [Net.training_step(module.eval(), batch) for batch in data]
    return float(torch.stack(losses).mean())


def assert_equal_runs(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


def actions(guard):
    return [event.action for event in guard.events if event.action != "skip"]
