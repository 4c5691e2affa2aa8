"""See what a layer-wise optimizer does to each layer."""

from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from toolkit.errors import BadValue
from toolkit.optimization.inspection import is_zero, layers, layerwise_part
from toolkit.rules.naming import parameter_names


class TrustRatioMonitor(Callback):
    """Logs `trust_ratio/NAME`, `weight_norm/NAME` and `update_norm/NAME` for each parameter.

    The ratio is the one that the step applied; other optimizers than LARS, LAMB and LARSWrapper
    give only the norms. A logged step holds one extra copy of the trained weights.

    Args:
        every_n_steps: The interval in optimizer steps, starting with the first.
    """

    def __init__(self, every_n_steps: int = 50) -> None:
        if every_n_steps < 1:
            raise BadValue(f"every_n_steps must be at least 1, got {every_n_steps}")
        self.every_n_steps = every_n_steps
        self._hook: RemovableHandle | None = None

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        self._remove_hook()
        step = trainer.global_step
        if step % self.every_n_steps:
            return
        names = {param: known[0] for param, known in parameter_names(pl_module).items()}
        params = (param for group in optimizer.param_groups for param in group["params"])
        before = {p: p.detach().clone() for p in params if p.grad is not None and p in names}

        def log(*_: Any) -> None:
            metrics = _metrics(optimizer, before, names)
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=step)

        # A step that a GradScaler skips never reaches the hook, so nothing stale is logged.
        self._hook = optimizer.register_step_post_hook(log)

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._remove_hook()

    def _remove_hook(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None


def _metrics(
    optimizer: Optimizer, before: dict[Tensor, Tensor], names: dict[Any, str]
) -> dict[str, float]:
    part = layerwise_part(optimizer)
    applied = part.trust_ratios() if part else {}
    scalars = {f"trust_ratio/{names[p]}": ratio for p, ratio in applied.items()}
    scalars |= _norms(before, names)
    values = torch.stack(list(scalars.values())).tolist() if scalars else []  # one wait for all
    metrics = dict(zip(scalars, values, strict=True))
    if not any(map(is_zero, layers(optimizer))):
        return metrics
    shares: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(shares, metrics)
    return {name: value for share in shares for name, value in share.items()}


@torch.no_grad()
def _norms(before: dict[Tensor, Tensor], names: dict[Any, str]) -> dict[str, Tensor]:
    norms = {}
    for param, old in before.items():
        old = old.to(torch.promote_types(old.dtype, torch.float32))
        norms[f"weight_norm/{names[param]}"] = _norm(old)
        norms[f"update_norm/{names[param]}"] = _norm(old.sub_(param))
    return norms


def _norm(tensor: Tensor) -> Tensor:
    total = tensor.square().sum()  # unlike norm(), sum() does not drift on large tensors
    return (total.full_tensor() if isinstance(total, DTensor) else total).sqrt()
