"""Sharpness-aware minimization (Foret et al. 2021, arXiv:2010.01412) around any optimizer."""

from functools import partial

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from toolkit import Optimization, OptimizerMixin, WarmupStableDecay
from toolkit.optim import LaProp


class SharpnessAware(OptimizerMixin, LightningModule):
    def __init__(self, radius: float = 0.05) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.net, self.radius = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 2)), radius
        self.optimization = Optimization(
            partial(LaProp, lr=0.02, weight_decay=0.01), WarmupStableDecay(warmup_steps=10)
        )

    def training_step(self, batch: list[Tensor]) -> None:
        self.differentiate(batch)
        # Take the gradient again from the worst point nearby, and step with that one.
        params = [param for param in self.parameters() if param.grad is not None]
        origins = [param.detach().clone() for param in params]
        norm = nn.utils.get_total_norm([param.grad for param in params])
        with torch.no_grad():
            for param in params:
                param.add_(param.grad * (self.radius / (norm + 1e-12)))
        self.differentiate(batch)
        with torch.no_grad():
            for param, origin in zip(params, origins, strict=True):
                param.copy_(origin)
        self.optimizers().step()

    def differentiate(self, batch: list[Tensor]) -> None:
        self.zero_grad()
        self.manual_backward(cross_entropy(self.net(batch[0]), batch[1]))

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("val/top1", (self.net(batch[0]).argmax(1) == batch[1]).float().mean())


def quadrants(count: int) -> DataLoader:
    points = torch.randn(count, 2)
    return DataLoader(TensorDataset(points, (points.prod(dim=1) > 0).long()), 128)


if __name__ == "__main__":
    torch.manual_seed(0)
    trainer = Trainer(max_epochs=5, devices=1, logger=False, enable_checkpointing=False)
    trainer.fit(SharpnessAware(), quadrants(2048), quadrants(512))
    print(f"accuracy {trainer.callback_metrics['val/top1']:.3f}")
