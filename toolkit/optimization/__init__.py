"""An optimizer, rules, a schedule and batch scaling, as one setting."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from toolkit.errors import BadType, BadValue
from toolkit.optim import LARSWrapper
from toolkit.optimization.inspection import algorithm, layerwise_part
from toolkit.optimization.planning import Planner
from toolkit.optimization.resume import prepare_for_resume
from toolkit.optimization.scheduler import GroupScheduler
from toolkit.optimization.unfreezing import LateGradientSync
from toolkit.rules import Rule, param_groups
from toolkit.schedules import Schedule
from toolkit.support.lightning_internals import callbacks_of

_EXPONENTS = {"linear": 1.0, "sqrt": 0.5, None: 0.0}


@dataclass
class Optimization:
    """How a LightningModule is trained.

    Args:
        optimizer: Makes any torch optimizer from parameter groups, as `partial(LARS, lr=0.3)` does.
        schedule: Multiplies the lr. A function that makes a torch scheduler serves too; it is
            stepped after every optimizer step.
        lr_scaling: How the lr grows with the global batch: batch size x processes x accumulation.
        rules: Settings for some parameters, on top of the default exclusion.
        exclude_bias_and_norm: Give biases, norm parameters and tokens neither decay nor adaptation.
        wrapper: Goes around the optimizer, as `partial(LARSWrapper, eta=0.02)` does.
        weight_decay_schedule: Multiplies the weight decay.
        reference_batch_size: The global batch that the optimizer's lr is meant for.
        batch_size: One process's batch size, where the loader does not tell it.
        total_steps: The schedule's length in optimizer steps, if it is not the Trainer's.
    """

    optimizer: Callable[[Iterable], Optimizer]
    schedule: Schedule | Callable[[Optimizer], LRScheduler] | None = None
    lr_scaling: Literal["linear", "sqrt"] | None = None
    rules: Sequence[Rule] = ()
    exclude_bias_and_norm: bool = True
    wrapper: Callable[[Optimizer], LARSWrapper] | None = None
    weight_decay_schedule: Schedule | None = None
    reference_batch_size: int = 256
    batch_size: int | None = None
    total_steps: int | None = None

    def __post_init__(self) -> None:
        if not callable(self.optimizer):
            raise BadType(
                "optimizer must make an optimizer from parameter groups, as "
                f"partial(LARS, lr=0.3) does; got a {type(self.optimizer).__name__}"
            )
        if self.lr_scaling not in ("linear", "sqrt", None):
            raise BadValue(f"lr_scaling must be 'linear', 'sqrt' or None: {self.lr_scaling!r}")
        for name in ("reference_batch_size", "batch_size", "total_steps"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise BadValue(f"{name} must be at least 1, got {value}")
        self.rules = tuple(self.rules)

    def configure(self, module: LightningModule) -> OptimizerLRSchedulerConfig:
        """What `configure_optimizers` should return."""
        if not module.automatic_optimization:
            raise BadValue("an Optimization needs Lightning's automatic optimization")
        groups = param_groups(module, self.rules, exclude_bias_and_norm=self.exclude_bias_and_norm)
        optimizer = self.optimizer(groups)
        if self.wrapper is not None:
            optimizer = self.wrapper(optimizer)
        for group in optimizer.param_groups:
            group["lr"] = float(group["lr"]) * group.pop("lr_scale", 1)
        self._check_settings_apply(optimizer)
        _check_tensors_are_whole(optimizer, module.trainer)
        prepare_for_resume(optimizer)

        scheduler = GroupScheduler(optimizer, self.schedule, self.weight_decay_schedule)
        helpers: list[Callback] = [Planner(self, scheduler)]
        if isinstance(module.trainer.model, DistributedDataParallel):
            helpers.append(LateGradientSync(module.trainer.model))
        # First, so that other callbacks see the final lr; and in place of an earlier fit's.
        callbacks = callbacks_of(module.trainer)
        others = [c for c in callbacks if not isinstance(c, Planner | LateGradientSync)]
        callbacks[:] = helpers + others
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }

    def lr_factor(self, global_batch: int) -> float:
        """What `lr_scaling` multiplies the lr by."""
        return (global_batch / self.reference_batch_size) ** _EXPONENTS[self.lr_scaling]

    def _check_settings_apply(self, optimizer: Optimizer) -> None:
        name, layerwise = algorithm(optimizer), layerwise_part(optimizer)
        if layerwise is None and any(rule.adapt for rule in self.rules):
            raise BadValue(f"a rule asks for adapt=True, but {name} does not read that switch")
        decays = self.weight_decay_schedule or any(rule.weight_decay for rule in self.rules)
        if decays and not all("weight_decay" in group for group in optimizer.param_groups):
            raise BadValue(f"a weight decay is set or scheduled, but {name} has none")
        # The groups' `adapt` keys override the optimizer's own shortcut. Refuse a contradiction.
        if isinstance(layerwise, LARSWrapper):
            contradicts = layerwise.exclude_bias_n_norm and not self.exclude_bias_and_norm
        else:
            shortcut = optimizer.param_groups[0].get("exclude_bias_n_norm", True)
            contradicts = self.exclude_bias_and_norm and not shortcut
        if contradicts:
            raise BadValue(
                f"exclude_bias_n_norm of {name} would have no effect: here "
                "Optimization(exclude_bias_and_norm=...) decides what is excluded"
            )


def _check_tensors_are_whole(optimizer: Optimizer, trainer: Trainer) -> None:
    cautious = any(group.get("caution") for group in optimizer.param_groups)
    flattens = isinstance(trainer.strategy, FSDPStrategy | DeepSpeedStrategy)
    if flattens and (cautious or layerwise_part(optimizer)):
        raise BadValue(
            f"{algorithm(optimizer)} needs statistics of whole layers, but FSDP1 and DeepSpeed "
            "flatten parameters across layers. Use FSDP2 (ModelParallelStrategy) or "
            "ZeroRedundancyOptimizer"
        )
