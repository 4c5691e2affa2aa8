"""Other guards, each written from its equations. Clipping is Lightning's own."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer


class SkipOutliers(Callback):
    """OLMo-core's rule: skip a step whose loss or gradient norm is 6 sigma from the last 128's."""

    def __init__(self) -> None:
        self.rows: list[list[float]] = []

    def on_before_backward(self, trainer: Trainer, module: LightningModule, loss: Tensor) -> None:
        self.loss = float(trainer.strategy.reduce(loss.detach().clone()))

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        grads = [param.grad for param in pl_module.parameters() if param.grad is not None]
        row, past = [self.loss, float(nn.utils.get_total_norm(grads))], torch.tensor(self.rows)
        self.rows = [*self.rows, row][-128:]
        if len(past) >= 64:
            deviation, mean = torch.std_mean(past, dim=0)
            if not ((torch.tensor(row) - mean).abs() <= 6 * deviation).all():
                optimizer.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.rows}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.rows = state_dict["rows"]


class AdaGC(Callback):
    """Wang et al. 2025 (arXiv:2502.11034): clip each tensor to 1.05 times its clipped norm's EMA.

    For the first 100 steps it clips the whole norm at 1, and keeps each tensor's lowest.
    """

    def __init__(self) -> None:
        self.norms: dict[str, float] = {}

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if is_warming_up := trainer.global_step < 100:
            nn.utils.clip_grad_norm_(pl_module.parameters(), 1.0)
        for name, param in pl_module.named_parameters():
            if param.grad is None:
                continue
            norm = float(param.grad.norm())
            usual = self.norms.get(name, norm)
            if is_warming_up:
                self.norms[name] = min(usual, norm)
                continue
            if norm > 1.05 * usual:
                param.grad.mul_(1.05 * usual / norm)
            self.norms[name] = 0.98 * usual + 0.02 * min(norm, 1.05 * usual)

    def state_dict(self) -> dict[str, Any]:
        return {"norms": self.norms}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.norms = state_dict["norms"]
