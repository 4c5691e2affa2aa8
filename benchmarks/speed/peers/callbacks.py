"""The toolkit's callbacks as a user would write them for plain Lightning."""

from typing import Any

import torch
from lightly.utils.benchmarking import knn_predict
from lightly.utils.debug import std_of_l2_normalized
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import grad_norm
from torch import Tensor
from torch.nn.functional import normalize
from torch.nn.utils import get_total_norm
from torch.utils.data import DataLoader


def _total_norm(module: LightningModule) -> Tensor:
    return get_total_norm([param.grad for param in module.parameters() if param.grad is not None])


class StopAtNaN(Callback):
    def on_before_optimizer_step(self, _: Trainer, module: LightningModule, *__: Any) -> None:
        if not _total_norm(module).isfinite():
            raise FloatingPointError


class LayerNorms(Callback):
    """Logs each layer's gradient norm, weight norm and their ratio, every 50 steps."""

    def on_before_optimizer_step(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        if trainer.global_step % 50 == 0:
            norms: dict[str, Any] = grad_norm(module, 2)
            for name, param in module.named_parameters():
                norms[f"weight/{name}"] = weight = param.detach().norm()
                norms[f"ratio/{name}"] = weight / norms[f"grad_2.0_norm/{name}"]
            module.log_dict(norms)


class NoiseScale(Callback):
    """Compares the first micro-batch's gradient with the whole step's, every 5 steps."""

    first: Tensor | None = None

    def on_after_backward(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.global_step % 5 == 0 and self.first is None:
            self.first = _total_norm(module) * trainer.accumulate_grad_batches

    def on_before_optimizer_step(self, _: Trainer, module: LightningModule, *__: Any) -> None:
        if self.first is not None:
            module.log("noise_scale", (self.first / _total_norm(module)).square() - 1)
            self.first = None


@torch.no_grad()
def _features(module: LightningModule, loader: DataLoader) -> tuple[Tensor, Tensor]:
    module.eval()
    features, labels = zip(*((module(rows), labels) for rows, labels in loader), strict=True)
    module.train()
    return torch.cat(features), torch.cat(labels)


def knn_accuracy(module: LightningModule, bank: DataLoader, queries: DataLoader) -> float:
    (known, votes), (features, truth) = _features(module, bank), _features(module, queries)
    known, classes = normalize(known).T, int(votes.max()) + 1
    parts = normalize(features).split(256)
    guesses = torch.cat(
        [knn_predict(part, known, votes, classes, 20, 0.07)[:, 0] for part in parts]
    )
    return (guesses == truth).float().mean().item()


def spread_and_rank(module: LightningModule, loader: DataLoader) -> tuple[float, float]:
    features, _ = _features(module, loader)
    values = torch.linalg.svdvals(normalize(features))
    rank = torch.special.entr(values / values.sum()).sum().exp()
    return std_of_l2_normalized(features).item(), rank.item()
