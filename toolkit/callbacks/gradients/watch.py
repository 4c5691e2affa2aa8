"""The callback through which the guards and the monitors see a step, and change it."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from toolkit.callbacks.gradients.norms import norm_of, shard_count, squared_norms
from toolkit.callbacks.gradients.reading import Part, Reading, Source, suspects
from toolkit.callbacks.polling import poll
from toolkit.loop.order import Place, Placed, in_order
from toolkit.loop.step_end import StepEnd
from toolkit.loop.weighting import Count, weighted_batch
from toolkit.optimization.build.inspection import counters
from toolkit.rules.names import parameter_names
from toolkit.support import lightning_internals as internals
from toolkit.support.batches import rows_in
from toolkit.support.devices import as_vector, constant, local_shard, multiply_all, upload
from toolkit.support.ranks import from_all_ranks
from toolkit.support.shadowing import shadowed


class _Backward(NamedTuple):
    batch: int
    loss: Tensor
    weight: Count  # in the step's mean loss
    samples: Count
    witness: list[Tensor]


@dataclass
class Carried:
    """Values that travel with the step's one sync, and are summed over the ranks."""

    watch: "GradientWatch"
    values: Tensor
    sums: list[float] | None = None

    def result(self) -> list[float]:
        """The sums. If no guard has brought them, it syncs now, on all ranks together."""
        if self.sums is None:
            self.watch.sync()
        assert self.sums is not None
        return self.sums


class GradientWatch(Placed):
    """Reads each step once for all who ask. A fit has one, which `of` finds or adds.

    Nothing is measured that nobody asks for. All ranks must ask alike.
    """

    place = Place.MONITOR  # and first among them

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.after_step: list[Callable[[], None]] = []  # called before the other callbacks' hooks
        self.is_guarded = False
        self.is_dropped = self.is_clipped = False  # of the latest step
        self._batch = self._rows = 0
        self._backwards: list[_Backward] = []  # since the last step
        self._of_step: list[_Backward] = []
        self._waiting: list[Carried] = []
        self._layouts: dict[Optimizer, tuple[list[int], list[Tensor], list[str]]] = {}
        self._measured: tuple[list[Any], Tensor] | None = None
        self._reading: Reading | None = None
        self._at_batch_end, self._after_drop = ExitStack(), ExitStack()

    @classmethod
    def of(cls, trainer: Trainer, guards: bool = False) -> "GradientWatch":
        """The fit's watch. With `guards`, it notes the losses too, and can drop a step."""
        if not (watch := internals.find_callback(trainer, GradientWatch)):
            callbacks = [watch := cls(trainer), *internals.callbacks_of(trainer)]
            internals.set_callbacks(trainer, in_order(callbacks))
        if guards:
            watch.is_guarded = StepEnd.of(trainer).keeps_buffers = True
        return watch

    # Hooks

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if not self.is_guarded:
            return
        self._batch, self._rows = batch_idx, rows_in(batch) or 1
        if trainer.world_size * trainer.accumulate_grad_batches > 1:
            # Only a tensor's hook sees a part's own gradient. The first takes in all that is wrong.
            trained = (p for p in pl_module.parameters() if p.requires_grad and not is_lazy(p))
            for param in islice(trained, 1):
                self._at_batch_end.enter_context(param.register_hook(self._note_witness))

    def on_before_backward(self, trainer: Trainer, module: LightningModule, loss: Tensor) -> None:
        if self.is_guarded:
            counted = weighted_batch(trainer)
            weight, samples = (counted.count,) * 2 if counted else (1, self._rows)
            loss = local_shard(loss.detach())
            loss = loss.mean() if loss.ndim else loss
            self._backwards.append(_Backward(self._batch, loss, weight, samples, []))

    def _note_witness(self, grad: Tensor | None) -> None:
        if grad is not None and self._backwards:
            self._backwards[-1].witness.append(norm_of(grad))

    def on_before_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._after_drop.close()
        self._of_step, self._backwards = self._backwards, []
        self._measured = self._reading = None
        self.is_dropped = self.is_clipped = False

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._at_batch_end.close()
        if self.is_guarded and StepEnd.of(trainer).is_in_step:
            return
        for listener in self.after_step:
            listener()

    def teardown(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._at_batch_end.close()
        internals.remove_callback(trainer, self)

    on_exception = teardown

    # Reading

    def layout(self, optimizer: Optimizer) -> tuple[list[Tensor], list[str]]:
        """An optimizer's parameters in the model's order, and their names."""
        # Only these: another optimizer's gradients may be left over from an earlier step.
        own = [param for group in optimizer.param_groups for param in group["params"]]
        ids = list(map(id, own))
        if (known := self._layouts.get(optimizer)) is None or known[0] != ids:
            members, module = set(own), self.trainer.lightning_module
            names: dict[Tensor, str] = {
                param: all_names[0]
                for param, all_names in parameter_names(module).items()
                if param in members
            }
            names |= {p: f"parameter {n}" for n, p in enumerate(own) if p not in names}
            known = self._layouts[optimizer] = ids, list(names), list(names.values())
        return known[1:]

    def squares(self, optimizer: Optimizer) -> Tensor:
        """Each gradient's squared norm, in shares that add up over the ranks. It does not sync."""
        grads = [param.grad for param in self.layout(optimizer)[0]]
        stamps = [None if grad is None else (id(grad), grad._version) for grad in grads]
        if self._measured is None or self._measured[0] != stamps:  # as a callback may change them
            self._measured = stamps, self._measure(optimizer, torch.float32)
        return self._measured[1]

    def _measure(self, optimizer: Optimizer, at_least: torch.dtype) -> Tensor:
        trainer, params = self.trainer, self.layout(optimizer)[0]
        squares = squared_norms(params, trainer.strategy.root_device, at_least)
        if internals.is_lightnings(trainer.strategy, "ModelParallelStrategy"):
            shares = [shard_count(param) / trainer.world_size for param in params]
            squares *= upload(torch.tensor(shares, dtype=squares.dtype), squares.device)
        elif trainer.world_size > 1 and not internals.shards_weights(trainer):
            squares /= trainer.world_size
        if _unscales_by_itself(optimizer) and (scale := self.loss_scale(squares)) is not None:
            squares /= scale.square()
        return squares

    def loss_scale(self, like: Tensor) -> Tensor | None:
        """The GradScaler's scale, if there is one, without a sync."""
        scaler = scaler_of(self.trainer)
        return scaler and scaler.scale(torch.ones((), device=like.device)).to(like)

    def carry(self, values: Tensor) -> Carried:
        self._waiting.append(carried := Carried(self, values))
        return carried

    def sync(self) -> None:
        waiting, self._waiting = self._waiting, []
        sums = iter(poll(self.trainer, torch.cat([one.values for one in waiting])))
        for one in waiting:
            one.sums = list(islice(sums, len(one.values)))

    def read(self, optimizer: Optimizer) -> Reading:
        """The step's reading, for a guard's `on_before_optimizer_step`."""
        if self._reading is None:
            self._reading = self._read(optimizer)
        return self._reading

    def _read(self, optimizer: Optimizer) -> Reading:
        squares = self.squares(optimizer)
        carried = self.carry(squares), self.carry(self._loss_sums(squares))
        totals, (loss, weight, samples) = (one.result() for one in carried)
        scaler = scaler_of(self.trainer)
        is_finite = np.isfinite(totals).all()
        is_scaled = not is_finite and scaler is not None and scaler.get_scale() > 1
        if not is_finite and not is_scaled:  # finite gradients may have squares that are not
            totals = self.carry(self._measure(optimizer, squares.dtype)).result()
        mean = loss * self.trainer.accumulate_grad_batches / weight if weight else None
        params, names = self.layout(optimizer)
        trainable = sum(param.requires_grad for param in params)
        return Reading(names, np.sqrt(totals), mean, samples, trainable, is_scaled)

    def _loss_sums(self, like: Tensor) -> Tensor:
        """The weighted sum of the losses, the sum of their weights, and that of their samples."""
        if not self._of_step:
            return like.new_zeros(3)
        _, losses, weights, samples, _ = zip(*self._of_step, strict=True)
        if any(isinstance(count, Tensor) for count in weights):
            counts = as_vector([*weights, *samples], like).view(2, -1)
        else:
            counts = constant((weights, samples), like.dtype, like.device)
        return torch.cat([counts[:1] @ torch.stack(losses).to(like), counts.sum(dim=1)])

    def source(self, usual_loss: float | None = None) -> Source:
        """Find the step's worst batches and ranks, together. `suspects` tells the argument."""
        trainer, rank = self.trainer, self.trainer.global_rank
        own = [
            Part(
                rank,
                one.batch,
                float(one.loss) * trainer.accumulate_grad_batches,
                float(sum(one.witness)),
            )
            for one in self._of_step
        ]
        gathered = from_all_ranks(trainer, own or [Part(rank, self._batch, 0, 0)])
        found = suspects([part for parts in gathered for part in parts], usual_loss)
        batches, ranks = sorted({p.batch for p in found}), sorted({p.rank for p in found})
        return Source(trainer.current_epoch, batches, ranks, trainer.world_size)

    # Changing the step

    def clip(self, optimizer: Optimizer, factor: float) -> None:
        if factor < 1:
            params = self.layout(optimizer)[0]
            multiply_all([local_shard(p.grad) for p in params if p.grad is not None], factor)
            self.is_clipped = True

    def drop(self, optimizer: Optimizer) -> None:
        """Leave the weights as they are, and put the buffers back once the batch is over."""
        self.is_dropped = True
        module, scaler = self.trainer.lightning_module, scaler_of(self.trainer)
        self._at_batch_end.callback(StepEnd.of(self.trainer).buffers.restore)
        undo = self._at_batch_end.enter_context(self._after_drop)
        if scaler:  # which would halve its scale for each bad batch, until all gradients vanish
            undo.callback(scaler.load_state_dict, scaler.state_dict())
        for group, counted in counters(optimizer):  # which a step without gradients may advance
            undo.callback(group.update, counted)
        hook, once = module.on_before_optimizer_step, undo.enter_context(ExitStack())

        def hook_and_drop(*args: Any, **kwargs: Any) -> None:
            once.close()
            hook(*args, **kwargs)
            if scaler and self._of_step and _unscales_by_itself(optimizer):
                scaler.unscale_(optimizer)  # as it refuses a step whose gradients it has not seen
            optimizer.zero_grad(set_to_none=True)

        # The module's hook is the last. It and the other callbacks may count on the gradients.
        once.enter_context(shadowed(module, "on_before_optimizer_step", hook_and_drop))


def scaler_of(trainer: Trainer) -> Any:
    return getattr(trainer.precision_plugin, "scaler", None)


def _unscales_by_itself(optimizer: Optimizer) -> bool:
    """Whether Lightning leaves its gradients scaled, as it does for torch's fused optimizers."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)
