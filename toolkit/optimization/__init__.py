"""An optimizer, rules, a schedule and batch scaling, as one setting."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from toolkit.errors import BadType, BadValue
from toolkit.optim import LARSWrapper
from toolkit.optimization.build.assembly import Assembly
from toolkit.optimization.helper import Helper, active_helpers, finish_helpers, install, trainer_of
from toolkit.optimization.integrations.ddp import LateGradientSync, SharedMuon
from toolkit.optimization.integrations.finetuning import AddedGroups
from toolkit.optimization.integrations.lr_finder import FoundLr, follows_a_finder
from toolkit.optimization.integrations.schedule_free import ModeSwitch, with_modes
from toolkit.optimization.resume.exact import ExactResume, drop_exact_resume
from toolkit.optimization.resume.marks import excludes_marked
from toolkit.optimization.resume.optimizer_state import Resume
from toolkit.optimization.resume.plain_checkpoint import PlainCheckpoint
from toolkit.optimization.schedule.planner import Planner
from toolkit.optimization.schedule.scheduler import GroupScheduler
from toolkit.rules import AnySchedule, Rule, check_factory
from toolkit.rules.matching import Match, as_list, check_match
from toolkit.schedules import Schedule
from toolkit.support.lightning_arguments import first_hyperparameters
from toolkit.support.omegaconf import open_to_omegaconf, unpacked

_EXPONENTS = {"linear": 1.0, "sqrt": 0.5, None: 0.0}


@open_to_omegaconf
@dataclass
class Optimization:
    """The optimizer, rules and schedule of a LightningModule, or of some of its parameters.

    Args:
        optimizer: Makes any torch optimizer from parameter groups, as `partial(LARS, lr=0.3)` does.
        schedule: Multiplies the lr. A function of the step serves too, and so does one that makes
            a torch scheduler.
        lr_scaling: How the lr grows with the global batch: batch size x processes x accumulation.
        rules: Settings for some parameters, on top of the default exclusion.
        exclude_bias_and_norm: Give biases, norm parameters and tokens neither decay nor adaptation.
        wrapper: Goes around `optimizer`, as `partial(LARSWrapper, eta=0.02)` does.
        weight_decay_schedule: Multiplies the weight decay.
        reference_batch_size: The global batch that the optimizer's lr is meant for.
        batch_size: One process's batch size, where the loader does not tell it.
        total_steps: The schedule's length in optimizer steps, if it is not the Trainer's.
        parameters: The parameters to train, matched as by a rule or by several. By default all.
        interval: The unit that the lr's torch scheduler counts, needed where either could be
            meant. A plain function counts steps unless this says otherwise.
        monitor: The logged metric that ReduceLROnPlateau follows.
        saved_order: For a checkpoint of a plain `configure_optimizers`: names or patterns, in the
            order in which its optimizer was given the parameters; or a function from the module to
            that optimizer, its groups or its parameters.
        exact_resume: Resume at the stored batch, with its random numbers. False, in any of a
            module's Optimizations, leaves loaders and loops as Lightning has them.
        total_samples: The schedule's length in samples, or in whatever `weighted` counts. The run
            ends with the step that reaches it.
    """

    optimizer: Callable[[Iterable], Optimizer]
    schedule: AnySchedule | None = None
    lr_scaling: Literal["linear", "sqrt"] | None = None
    rules: Sequence[Rule] = ()
    exclude_bias_and_norm: bool = True
    wrapper: Callable[[Optimizer], LARSWrapper] | None = None
    weight_decay_schedule: Schedule | Callable[..., float] | None = None
    reference_batch_size: int = 256
    batch_size: int | None = None
    total_steps: int | None = None
    parameters: list[Match] | Match | None = None  # in this order, or a CLI cannot save a list
    interval: Literal["step", "epoch"] | None = None
    monitor: str | None = None
    saved_order: list[str] | Callable[..., Any] | None = None
    exact_resume: bool = True
    total_samples: int | float | None = None  # a float, so that a config can say 1e9

    def __post_init__(self) -> None:
        vars(self).update({name: unpacked(value) for name, value in vars(self).items()})
        check_factory(self.optimizer)
        if self.lr_scaling not in ("linear", "sqrt", None):
            raise BadValue(f"lr_scaling must be 'linear', 'sqrt' or None: {self.lr_scaling!r}")
        if self.interval not in ("step", "epoch", None):
            raise BadValue(f"interval must be 'step' or 'epoch': {self.interval!r}")
        for name in ("reference_batch_size", "batch_size", "total_steps", "total_samples"):
            if (value := getattr(self, name)) is not None and not 1 <= value < math.inf:
                raise BadValue(f"{name} must be at least 1 and finite, got {value}")
        if self.total_steps and self.total_samples:
            raise BadValue("give total_steps or total_samples, not both")
        self.rules = tuple(self.rules)
        if self.parameters is not None:
            check_match(self.parameters, "parameters")
        if isinstance(self.saved_order, str):
            raise BadType("saved_order must be a list of names or patterns, or a function")

    def configure(self, module: LightningModule) -> OptimizerLRSchedulerConfig:
        """Build the optimizer and its scheduler, as `configure_optimizers` returns them."""
        trainer = trainer_of(module)
        in_use = (
            one.scheduler.optimizer in trainer.optimizers
            for one in active_helpers(trainer, Planner)
        )
        if module.automatic_optimization or any(in_use):
            finish_helpers(trainer)
        assembly = Assembly(self, module, excludes_marked(module))
        earlier = active_helpers(trainer, Planner)
        for other in earlier:
            if both := [p for p in assembly.names if p in other.scheduler.assembly.names]:
                raise BadValue(
                    f"two Optimizations would both train {assembly.names[both[0]][0]}: give each "
                    "its own `parameters`"
                )
        scheduler = GroupScheduler(assembly)
        added, planner = AddedGroups(scheduler), Planner(scheduler, len(earlier))
        plain = PlainCheckpoint(added, len(earlier))
        finder = [FoundLr(scheduler)] if follows_a_finder(module) else []
        # Those before the planner must see an lr that a callback has written before it is replaced.
        helpers: list[Helper] = [added, *finder, planner, Resume(added, plain)]
        if schedule_free := with_modes(assembly.optimizer):
            helpers.append(ModeSwitch(schedule_free))
        if not all(one.optimization.exact_resume for one in (*earlier, planner)):
            drop_exact_resume(trainer)
        elif not active_helpers(trainer, ExactResume):
            helpers.append(ExactResume(trainer))
        if isinstance(trainer.model, DistributedDataParallel):
            helpers.append(SharedMuon(trainer, assembly.parts))
            if not earlier:
                helpers.append(LateGradientSync(trainer.model))
        install(trainer, helpers)
        if not hasattr(module, "scheduled"):  # the mixin has a better form for this
            _describe_for_loggers(first_hyperparameters(module))
        return {
            "optimizer": assembly.optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }

    def lr_factor(self, global_batch: int) -> float:
        """The factor by which `lr_scaling` multiplies the lr."""
        return (global_batch / self.reference_batch_size) ** _EXPONENTS[self.lr_scaling]


def _describe_for_loggers(hyperparameters: dict[str, Any]) -> None:
    """Replace our settings by text, as loggers fail on frozen dataclasses with omegaconf."""
    for name, value in hyperparameters.items():
        if any(isinstance(item, Optimization | Rule | Schedule) for item in as_list(value)):
            hyperparameters[name] = repr(value)
