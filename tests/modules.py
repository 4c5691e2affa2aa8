"""A user's own LightningModule, and a Trainer for it."""

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from toolkit import Optimization, OptimizerMixin


class Regressor(OptimizerMixin, LightningModule):
    def __init__(self, optimization: Optimization, norm: str = "LayerNorm"):
        super().__init__()
        self.save_hyperparameters(logger=False)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.net = nn.Sequential(
                nn.Linear(6, 6), getattr(nn, norm)(6), nn.Tanh(), nn.Linear(6, 6)
            )
        self.optimization = optimization

    def forward(self, inputs):
        return self.net(inputs)

    def training_step(self, batch):
        return (self(batch[0]).float() - batch[1]).square().mean()


def dataset(size=32):
    generator = torch.Generator().manual_seed(1)
    return TensorDataset(*torch.randn(2, size, 6, generator=generator))


def loader(batch_size=8, size=32, **settings):
    return DataLoader(dataset(size), batch_size, **settings)


def trainer(kind=Trainer, **settings):
    off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    return kind(**dict.fromkeys(off, False) | {"accelerator": "cpu", "devices": 1} | settings)


class Record(Callback):
    """Each group's setting at every optimizer step."""

    def __init__(self, key="lr"):
        self.key, self.rows = key, []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.rows.append([group[self.key] for group in optimizer.param_groups])

    @property
    def first(self):
        return [row[0] for row in self.rows]


class SaveAt(Callback):
    def __init__(self, *steps):
        self.steps = steps

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step in self.steps:
            trainer.save_checkpoint(f"{trainer.global_step}.ckpt")


def fit(optimization, data=None, ckpt_path=None, callbacks=(), key="lr", **settings):
    """The trained model, and what `Record` saw."""
    model, record = Regressor(optimization), Record(key)
    runner = trainer(callbacks=[record, *callbacks], **settings)
    runner.fit(model, loader() if data is None else data, ckpt_path=ckpt_path, weights_only=True)
    return model, record
