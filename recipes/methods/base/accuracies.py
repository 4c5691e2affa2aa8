"""How a method's classifier is scored in a run."""

from itertools import islice
from typing import Any

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from recipes.data import ImageData
from recipes.distributed import spans_processes
from toolkit.callbacks import stop_if_terminated
from toolkit.support.accuracy import Accuracy
from toolkit.support.devices import upload
from toolkit.support.modes import evaluating


def balanced_name(name: str) -> str:
    """`val/balanced` for `val/top1`."""
    return name.removesuffix("top1") + "balanced"


class Accuracies(nn.Module):
    def __init__(self, classes: int, across_ranks: bool = True) -> None:
        super().__init__()
        settings = {"distributed_available_fn": spans_processes, "sync_on_compute": across_ranks}
        self.top1, self.balanced = (Accuracy(classes, b, **settings) for b in (False, True))

    def update(self, logits: Tensor, labels: Tensor) -> None:
        for metric in (self.top1, self.balanced):
            metric.update(logits.argmax(dim=1), labels)

    def named(self, name: str) -> dict[str, Accuracy]:
        return {name: self.top1, balanced_name(name): self.balanced}


@torch.no_grad()
def score_the_start(method: Any, data: ImageData) -> None:
    """Log its accuracy before the first step, on the images that its validations will see."""
    trainer = method.trainer
    if not (data.can_evaluate and (limit := trainer.limit_val_batches)):
        return
    accuracies = Accuracies(len(method.classes), across_ranks=False).to(method.device)
    with isolate_rng(include_cuda=torch.cuda.is_initialized()), evaluating(method):
        loader = data.val_dataloader()
        if isinstance(limit, float):
            limit = int(limit * -(-len(loader) // trainer.world_size))
        for images, labels in islice(loader, limit * trainer.world_size):
            stop_if_terminated(trainer)
            with trainer.precision_plugin.forward_context():
                logits = method.classifier(method(upload(images, method.device).to(method.dtype)))
            accuracies.update(logits, upload(labels, method.device))
    named = accuracies.named(method.accuracy_name)
    metrics = trainer.strategy.broadcast({name: m.compute().item() for name, m in named.items()})
    trainer.callback_metrics.update({name: torch.tensor(v) for name, v in metrics.items()})
    for logger in trainer.loggers:
        logger.log_metrics(metrics, step=0)
