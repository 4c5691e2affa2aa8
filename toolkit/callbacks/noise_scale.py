"""See how large a batch a model can use (McCandlish et al. 2018, arXiv:1812.06162)."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from lightning.pytorch.utilities.data import extract_batch_size
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from toolkit.callbacks.gradients.norms import norm_of
from toolkit.callbacks.gradients.watch import Carried, GradientWatch
from toolkit.errors import BadValue
from toolkit.loop.order import Place, Placed
from toolkit.loop.weighting import Count, weighted_batch, weighted_count
from toolkit.support.devices import as_vector, constant, sum_dtype
from toolkit.support.lightning_internals import (
    also_for_pytorch_lightning,
    lightnings_callbacks,
    shards_weights,
)


class _Part(NamedTuple):
    """A batch that has had a backward pass."""

    norms: list[Tensor]  # of its own gradients
    size: Count  # its samples
    share: Count  # in the step's gradient, relative to the other parts
    weight: Count  # by which its gradient was multiplied


class NoiseScaleMonitor(Placed):
    """Logs `noise_scale`: the number of samples at which a gradient's noise equals its signal.

    Below it, a larger batch saves steps almost in proportion. Above it, it mostly adds work.

    A gradient of b samples has an expected squared norm of |G|² + S/b. The parts of a step, which
    are its accumulated batches and its ranks, give that at one b, and their mean at another. Both
    unknowns follow, and each is smoothed before S/|G|² is taken.

    Args:
        every_n_steps: The interval in optimizer steps.
        smoothing: The decay of the EMAs that smooth both estimates.
        batch_size: The samples in each batch, where that is neither the count of `weighted` nor
            the length of its first tensor.
    """

    place = Place.MONITOR

    def __init__(
        self, every_n_steps: int = 5, smoothing: float = 0.99, batch_size: int | None = None
    ) -> None:
        if every_n_steps < 1:
            raise BadValue(f"every_n_steps must be at least 1, got {every_n_steps}")
        if not 0 <= smoothing < 1:
            raise BadValue(f"smoothing must be in [0, 1), got {smoothing}")
        if batch_size is not None and batch_size < 1:
            raise BadValue(f"batch_size must be at least 1, got {batch_size}")
        also_for_pytorch_lightning(NoiseScaleMonitor)
        self.every_n_steps, self.smoothing, self.batch_size = every_n_steps, smoothing, batch_size
        self._signal = self._noise = 0.0  # |G|² and S, up to a factor that they share
        self._global_batch = 0
        self._obstacle: str | None = None
        self._hooks: list[RemovableHandle] = []
        self._params: list[Tensor] = []
        self._batch: Any = None
        self._parts: list[_Part] = []
        self._pending: Carried | None = None

    @property
    def noise_scale(self) -> float | None:
        """The noise scale, or None before a measurement and while noise hides the signal."""
        return max(self._noise, 0) / self._signal if self._signal > 0 else None

    def advice(self) -> str:
        """A line on the batch size that the noise scale suggests, or on why there is none."""
        if self._obstacle or not self._global_batch:
            return f"The gradient noise scale {self._obstacle or 'has not been measured yet'}."
        batch = f"this run's {self._global_batch:,}"
        if (scale := self.noise_scale) is None:
            return f"Noise hides the gradient: a batch well above {batch} should still save steps."
        suggested = 2 ** round(math.log2(max(scale, 1)))
        return (
            f"The gradient noise scale is {scale:,.0f} samples, which suggests a global batch of "
            f"about {suggested:,}, against {batch}."
        )

    def parameters(self, module: LightningModule) -> Iterable[Tensor]:
        """The parameters whose gradients are measured."""
        return module.parameters()

    def say(self, trainer: Trainer) -> None:
        (rank_zero_warn if self._obstacle else rank_zero_info)(self.advice())

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._forget_step()
        GradientWatch.of(trainer)
        self._obstacle = _obstacle(trainer, pl_module)
        if self._obstacle:
            self.say(trainer)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._obstacle or (trainer.global_step + 1) % self.every_n_steps:
            return
        if batch_idx % trainer.accumulate_grad_batches == 0:
            self._forget_step()
            stepped = set(GradientWatch.of(trainer).layout(trainer.optimizers[0])[0])
            params = (param for param in self.parameters(pl_module) if param in stepped)
            self._params = [p for p in params if p.requires_grad and not is_lazy(p)]
            # A tensor's hook sees each gradient before it is accumulated or averaged.
            self._hooks = [param.register_hook(self._note) for param in self._params]
        self._batch = batch

    def on_before_backward(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        batch, self._batch = self._batch, None
        if not self._hooks:
            return
        # Lightning divides each loss by the accumulation, also in an epoch's last, shorter step.
        weight = 1 / trainer.accumulate_grad_batches
        if counted := weighted_batch(trainer):
            size = self.batch_size or counted.count
            self._parts.append(_Part([], size, counted.count, counted.weight * weight))
        else:
            self._parts.append(_Part([], self.batch_size or extract_batch_size(batch), 1, weight))

    def _note(self, grad: Tensor | None) -> None:
        if grad is not None and self._parts:
            self._parts[-1].norms.append(norm_of(grad))

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        params, parts = set(self._params), [part for part in self._parts if part.norms]
        self._forget_step()
        if not parts or len(parts) * trainer.world_size < 2:
            return
        squares = torch.stack([_sum_of_squares(part.norms) for part in parts])
        watch = GradientWatch.of(trainer)
        measured = tuple(param in params for param in watch.layout(optimizer)[0])
        shares = watch.squares(optimizer)
        whole = shares.where(constant(measured, torch.bool, shares.device), 0).sum()
        if (scale := watch.loss_scale(whole)) is not None:
            squares /= scale.square()
        if weighted_count(trainer) is None:
            whole *= (trainer.accumulate_grad_batches / len(parts)) ** 2  # so that it is a mean
        _, *columns = zip(*parts, strict=True)
        size, share, weight = (as_vector(column, whole) for column in columns)
        counts = share > 0  # a batch that counted nothing is no part
        sums = (share * squares / weight.square(), share / size, share, counts.to(whole), size)
        totals = torch.stack(sums).where(counts, 0).sum(dim=1)
        self._pending = watch.carry(torch.cat([totals, whole[None]]))

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        """Read the measurement. Without a guard that syncs, so the optimizer's work goes first."""
        if self._pending is None:
            return
        totals, self._pending, ranks = self._pending, None, trainer.world_size
        small, per_sample, shares, parts, samples, big = totals.result()
        if parts < 2 or not math.isfinite(small + big):  # an overflow, which a GradScaler skips
            return
        if (watch := totals.watch).is_dropped or watch.is_clipped:  # one spike would outweigh all
            return
        small, per_sample = small / shares, per_sample / shares
        signal = (parts * big - small) / (parts - 1)
        self._signal = self.smoothing * self._signal + signal
        self._noise = self.smoothing * self._noise + (small - signal) / per_sample
        if parts == ranks * trainer.accumulate_grad_batches or not self._global_batch:
            self._global_batch = round(samples)
        self._log(trainer)

    def _log(self, trainer: Trainer) -> None:
        if (scale := self.noise_scale) is None:
            trainer.callback_metrics.pop("noise_scale", None)
            return
        trainer.callback_metrics["noise_scale"] = torch.tensor(scale)
        interval = trainer.log_every_n_steps  # type: ignore[attr-defined]
        if interval and trainer.global_step % interval < self.every_n_steps:
            for logger in trainer.loggers:
                logger.log_metrics({"noise_scale": scale}, step=trainer.global_step - 1)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._forget_step()
        if not self._obstacle:
            self.say(trainer)

    def on_exception(self, *_: Any, **__: Any) -> None:
        self._forget_step()

    def _forget_step(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self._params, self._parts = [], []

    def state_dict(self) -> dict[str, Any]:
        if not self._global_batch:
            return {}
        return {"signal": self._signal, "noise": self._noise, "global_batch": self._global_batch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._signal, self._noise = float(state_dict["signal"]), float(state_dict["noise"])
        self._global_batch = int(state_dict["global_batch"])


def _obstacle(trainer: Trainer, module: LightningModule) -> str | None:
    if not module.automatic_optimization:
        return "needs automatic optimization, where each batch has one backward pass"
    if shards_weights(trainer):
        return "needs whole gradients, which a sharding strategy does not keep"
    may_grow = lightnings_callbacks(trainer, "GradientAccumulationScheduler")
    if trainer.accumulate_grad_batches * trainer.world_size < 2 and not may_grow:
        return (
            "needs each step's gradient in parts: set accumulate_grad_batches to 2 or more, or "
            "use several devices"
        )
    return None


def _sum_of_squares(norms: Iterable[Tensor]) -> Tensor:
    stacked = torch.stack(list(norms))
    return stacked.to(sum_dtype(stacked.device)).square().sum()
