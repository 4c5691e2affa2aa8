"""See what a layer-wise optimizer does to each layer."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from toolkit.callbacks.gradients.watch import GradientWatch
from toolkit.errors import BadValue
from toolkit.loop.order import Place, Placed
from toolkit.optimization.build.inspection import all_optimizers, hook_steps, is_zero
from toolkit.rules.names import parameter_names
from toolkit.support.lightning_internals import also_for_pytorch_lightning


class TrustRatioMonitor(Placed):
    """Logs `trust_ratio/NAME`, `weight_norm/NAME`, `update_norm/NAME` and `grad_norm/NAME`.

    The ratio is the one that the step applied; other optimizers than LARS, LAMB and LARSWrapper
    give only the norms. Gradients are measured before any clipping, and `grad_norm` is that of them
    all. A logged step holds one extra copy of the trained weights.

    Args:
        every_n_steps: The interval in optimizer steps, starting with the first.
    """

    place = Place.MONITOR

    def __init__(self, every_n_steps: int = 50) -> None:
        if every_n_steps < 1:
            raise BadValue(f"every_n_steps must be at least 1, got {every_n_steps}")
        also_for_pytorch_lightning(TrustRatioMonitor)
        self.every_n_steps = every_n_steps
        self._hooks: list[RemovableHandle] = []
        self._pending: Callable[[], None] | None = None
        self._previous: dict[Optimizer, int] = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        GradientWatch.of(trainer).after_step.insert(0, self._flush)  # before a guard goes back
        self._previous = dict.fromkeys(trainer.optimizers, trainer.global_step - 1)

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        self._flush()
        step, interval = trainer.global_step, self.every_n_steps
        # Lightning counts all optimizers' steps together, so each one skips some numbers.
        previous = min(self._previous.get(optimizer, step), step - 1)
        self._previous[optimizer] = step
        if step // interval == previous // interval:
            return
        names = {param: known[0] for param, known in parameter_names(pl_module).items()}
        params = (param for group in optimizer.param_groups for param in group["params"])
        before = {p: p.detach().clone() for p in params if p.grad is not None and p in names}
        watch = GradientWatch.of(trainer)
        squares = watch.carry(watch.squares(optimizer))

        def log() -> None:
            by_param = dict(zip(watch.layout(optimizer)[0], squares.result(), strict=True))
            metrics = _metrics(optimizer, before, names)
            metrics |= {f"grad_norm/{names[p]}": math.sqrt(by_param[p]) for p in before}
            metrics["grad_norm"] = math.sqrt(sum(by_param.values()))
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=step)

        # A step that a GradScaler skips never reaches the hook, so nothing stale is logged.
        def stepped(*_: Any) -> None:
            if any(param.grad is not None for param in before):  # or else a guard has dropped it
                self._pending = log

        self._hooks = hook_steps(optimizer, lambda *_: None, stepped)

    def _flush(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        pending, self._pending = self._pending, None
        if pending:
            pending()


def _metrics(
    optimizer: Optimizer, before: dict[Tensor, Tensor], names: dict[Any, str]
) -> dict[str, float]:
    each: list[Any] = all_optimizers(optimizer)
    applied = [layer.trust_ratios() for layer in each[::-1] if hasattr(layer, "trust_ratios")]
    scalars = {
        f"trust_ratio/{names[p]}": q for some in applied for p, q in some.items() if p in names
    }
    scalars |= _norms(before, names)
    values = torch.stack(list(scalars.values())).tolist() if scalars else []  # one sync for all
    metrics = dict(zip(scalars, values, strict=True))
    if not any(map(is_zero, each)):
        return metrics
    by_rank: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, metrics)
    return {name: value for some in by_rank for name, value in some.items()}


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
    if isinstance(total, DTensor):  # which may have been offloaded from its mesh's device
        on_mesh: Any = total.to(total.device_mesh.device_type)
        total = on_mesh.full_tensor().to(tensor.device)
    return total.sqrt()
