"""Weight each batch's gradient by its count, so that a step gets the mean over all that counted."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from toolkit.errors import BadType, BadValue
from toolkit.loop.empty_batch import finite_if_empty
from toolkit.loop.order import Place, Placed, in_order
from toolkit.support import lightning_internals as internals
from toolkit.support.devices import local_shard, multiply_all, sum_dtype
from toolkit.support.ranks import replicas, sum_over_replicas

Count = float | Tensor  # a tensor is never read here, as that would sync with its device
LAST_COUNT = "layerwise_last_count"  # on a module and in a checkpoint: a batch's mean count


@dataclass
class WeightedBatch:
    count: Count = 0
    calls: int = 0
    weight: Count = 1  # of its gradient, known once the backward pass begins


@dataclass
class _Step:
    reference: Count | None = None  # the count of a batch whose weight is 1
    own_count: Count = 0
    total: Count = 0  # of all ranks
    has_unweighted: bool = False


@torch.compiler.disable
def weighted(module: LightningModule, loss: Tensor, count: Any) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        given = f"has the shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"is {loss!r}"
        raise BadType(f"weighted takes a batch's mean loss, a tensor of one value. This {given}")
    count, trainer = _checked(count), internals.attached_trainer(module)
    if trainer is not None and not internals.is_lightnings(trainer, "Trainer"):
        raise BadValue("weighted needs Lightning's Trainer, which tells the batches of a step")
    if trainer is None or not trainer.training or not torch.is_grad_enabled():
        return finite_if_empty(loss, count, ())
    if not module.automatic_optimization:
        raise BadValue("weighted needs automatic optimization, which tells the batches of a step")
    loss = finite_if_empty(loss, count, module.parameters())
    (internals.find_callback(trainer, Weighting) or Weighting.add_to(trainer)).add(loss, count)
    return loss


def weighted_batch(trainer: Trainer) -> WeightedBatch | None:
    """The present batch's count and weight, or None if it is not weighted."""
    weighting = internals.find_callback(trainer, Weighting)
    return weighting.batch if weighting else None


def weighted_count(trainer: Trainer) -> Count | None:
    """The count of all ranks in the step that is being taken, or None if it is not weighted."""
    weighting = internals.find_callback(trainer, Weighting)
    return weighting.step_count if weighting else None


class Weighting(Placed):
    """Weights the gradients of a fit. The first call of `weighted` adds it to the callbacks.

    A batch's gradient is multiplied by its count over a reference that all ranks share, which keeps
    the weights near 1, as float16 needs. Without accumulation the reference is the ranks' mean
    count, and that is all. With it, the step's total is known only after its last batch, so the
    summed gradient is corrected then.
    """

    place = Place.FIRST  # so that guards and monitors see the final gradient

    def __init__(self) -> None:
        self.batch: WeightedBatch | None = None  # the present one, if it is weighted
        self.step_count: Count | None = None  # of all ranks, from a step until the next batch
        self._step = _Step()

    @classmethod
    def add_to(cls, trainer: Trainer) -> "Weighting":
        added, index = cls(), internals.next_batch_index(trainer) - 1
        is_first = index % trainer.accumulate_grad_batches == 0
        added._step.has_unweighted = not is_first and any(g.any() for g in _gradients(trainer))
        callbacks = [*internals.callbacks_of(trainer), added]
        is_sweep = internals.swept_lr(trainer) is not None  # which needs its own callback first
        internals.set_callbacks(trainer, callbacks if is_sweep else in_order(callbacks))
        return added

    def add(self, loss: Tensor, count: Count) -> None:
        """Count a loss of the present batch. Several share its weight by their counts."""
        batch = self.batch = self.batch or WeightedBatch()
        batch.count = batch.count + count if batch.calls else count
        batch.calls += 1

        def share(grad: Tensor) -> Tensor:
            return _times(grad, _ratio(count, batch.count)) if batch.calls > 1 else grad

        if loss.requires_grad:
            loss.register_hook(share)

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self.batch = self.step_count = None

    def on_before_zero_grad(self, *_: Any, **__: Any) -> None:
        self._step = _Step()

    def on_before_backward(self, trainer: Trainer, module: LightningModule, loss: Tensor) -> None:
        batch, step = self.batch, self._step
        step.has_unweighted |= batch is None
        if step.has_unweighted and (batch or step.reference is not None):
            raise BadValue(
                "only some batches of this step were weighted: return self.weighted(loss, count) "
                "for each, with a count of 0 for one that is to be left out"
            )
        if batch is None:
            return
        if step.reference is None:
            step.total = sum_over_replicas(trainer, batch.count)
            step.reference = _reference(trainer, step.total / replicas(trainer))
        step.own_count = step.own_count + batch.count
        batch.weight = _ratio(batch.count, step.reference)
        loss.register_hook(partial(_times, factor=batch.weight))

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        step, self._step, self.batch = self._step, _Step(), None
        if step.reference is not None and (batches := trainer.accumulate_grad_batches) > 1:
            step.total = sum_over_replicas(trainer, step.own_count)
            mean = vars(pl_module)[LAST_COUNT] = step.total / (batches * replicas(trainer))
            multiply_all(_gradients(trainer), _ratio(step.reference, mean))
        self.step_count = None if step.has_unweighted else step.total

    def teardown(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        internals.remove_callback(trainer, self)

    on_exception = teardown


def _reference(trainer: Trainer, mean: Count) -> Count:
    """A step's reference, from the mean count of its first batches."""
    if trainer.accumulate_grad_batches == 1:
        return mean
    if trainer.strategy.handles_gradient_accumulation:
        raise BadValue(
            f"weighted cannot reach the gradients that {type(trainer.strategy).__name__} "
            "accumulates: set accumulate_grad_batches to 1, or use DDP or FSDP2"
        )
    last = vars(trainer.lightning_module).get(LAST_COUNT, 0)  # as these may have counted little
    if isinstance(mean, Tensor):
        larger = mean.clamp(min=last.to(mean) if isinstance(last, Tensor) else last)
        return larger.where(larger > 0, 1)
    return max(mean, float(last)) or 1


def _checked(count: Any) -> Count:
    if isinstance(count, Tensor):
        if count.numel() != 1:
            raise BadType(f"weighted takes one count, such as mask.sum(), not {list(count.shape)}")
        if not count.is_cpu:
            return count.detach().reshape(()).to(sum_dtype(count.device))
    count = count.item() if hasattr(count, "item") else count
    if not isinstance(count, int | float) or not 0 <= count < math.inf:
        raise BadValue(f"weighted takes a count that is finite and not negative, got {count!r}")
    return count


def _ratio(numerator: Count, denominator: Count) -> Count:
    """The ratio of two counts. A denominator of 0, where nothing counted, is taken as 1."""
    if isinstance(denominator, Tensor):
        return numerator / denominator.where(denominator > 0, 1)
    return numerator / (denominator or 1)


def _times(grad: Tensor, factor: Count) -> Tensor:
    return (grad * factor).to(grad.dtype)


def _gradients(trainer: Trainer) -> list[Tensor]:
    params = (p for group in trainer.optimizers[0].param_groups for p in group["params"])
    return [local_shard(param.grad) for param in params if param.grad is not None]
