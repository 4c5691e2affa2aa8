"""Keep NaN and infinity out of the weights."""

from collections import defaultdict
from functools import reduce
from typing import Literal

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.optim import Optimizer

from toolkit.callbacks.checkpoint import save_before_stopping
from toolkit.callbacks.polling import poll
from toolkit.errors import BadValue, NonFiniteStep
from toolkit.loop.step_end import StepEnd
from toolkit.rules.names import parameter_names
from toolkit.support.devices import local_shard, upload
from toolkit.support.lightning_internals import also_for_pytorch_lightning
from toolkit.support.ranks import from_all_ranks


class NonFiniteGuard(Callback):
    """Checks the loss and gradients before each step, and acts on all ranks together.

    Buffers that the bad forward pass has moved, such as BatchNorm's, are put back. Under a
    GradScaler, bad gradients from a finite loss are its ordinary overflow, and are left to it as
    long as the scale is above 1.

    Args:
        action: "stop" raises FloatingPointError; "skip" warns and drops the step.
        max_skips: Stop after all when more steps than this are bad in a row.
    """

    def __init__(self, action: Literal["stop", "skip"] = "stop", max_skips: int = 10) -> None:
        if action not in ("stop", "skip"):
            raise BadValue(f"action must be 'stop' or 'skip', got {action!r}")
        also_for_pytorch_lightning(NonFiniteGuard)
        self.action, self.max_skips = action, max_skips
        self._skips: dict[int, int] = {}  # in a row, for each optimizer
        self._losses: list[Tensor] = []

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._losses = []
        if stage == "fit":
            StepEnd.of(trainer).keeps_buffers = True

    def on_before_backward(self, trainer: Trainer, module: LightningModule, loss: Tensor) -> None:
        self._losses.append(loss.detach())

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        losses, self._losses = self._losses, []
        # Another optimizer's gradients may be left over from a step that was dealt with.
        params = [p for group in optimizer.param_groups for p in group["params"]]
        grads = [_local(param.grad) for param in params if param.grad is not None]
        flags = torch.stack([_any_bad(side, pl_module.device) for side in (losses, grads)])
        bad_loss, bad_grads = poll(trainer, flags)
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        overflow = bad_grads and scaler is not None and scaler.get_scale() > 1
        if not bad_loss and (overflow or not bad_grads):
            self._skips[id(optimizer)] = 0
            return

        StepEnd.of(trainer).buffers.restore()
        skips = self._skips[id(optimizer)] = self._skips.get(id(optimizer), 0) + 1
        causes = ["the loss"] if bad_loss else []
        if bad_grads:
            causes.append(f"the gradient of {_first_bad(trainer, pl_module, set(params))}")
        message = f"step {trainer.global_step}: NaN or infinity in {' and in '.join(causes)}"
        if self.action == "stop" or skips > self.max_skips:
            save_before_stopping(trainer)
            raise NonFiniteStep(f"{message}. Stopped before the weights changed")
        rank_zero_warn(f"{message}. The step is skipped")
        if not (scaler and bad_grads):  # a scaler needs to see them, and then skips by itself
            optimizer.zero_grad(set_to_none=True)


def _local(tensor: Tensor) -> Tensor:
    return tensor.coalesce().values() if tensor.is_sparse else local_shard(tensor)


def _any_bad(tensors: list[Tensor], device: torch.device) -> Tensor:
    """Whether any is not finite, as a flag on `device`. Offloaded gradients lie elsewhere."""
    by_device = defaultdict(list)
    for tensor in tensors:
        if tensor.numel():
            by_device[tensor.device].append(tensor)
    flags = [upload(_has_bad_extreme(alike), device) for alike in by_device.values()]
    return reduce(torch.logical_or, flags) if flags else torch.zeros((), device=device).bool()


def _has_bad_extreme(tensors: list[Tensor]) -> Tensor:
    # The largest magnitude, unlike a sum, cannot overflow.
    if tensors[0].device.type != "cpu":
        extremes = torch._foreach_norm(tensors, torch.inf)
    else:
        extremes = tuple(value for tensor in tensors for value in tensor.aminmax())  # vectorised
    return ~torch.stack(extremes).isfinite().all()


def _first_bad(trainer: Trainer, module: LightningModule, among: set[Tensor]) -> str:
    """Name the first non-finite tensor in the model's order, on any rank."""
    bad = [
        (index, names[0])
        for index, (param, names) in enumerate(parameter_names(module).items())
        if param in among and param.grad is not None and not _local(param.grad).isfinite().all()
    ]
    ranks = from_all_ranks(trainer, bad)
    return min((entry for rank in ranks for entry in rank), default=(0, "a parameter"))[1]
