"""Keep a run alive through spikes of its loss and gradients."""

from dataclasses import asdict
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch.optim import Optimizer

from toolkit.callbacks.checkpoint import replace_last_checkpoints
from toolkit.callbacks.gradients.watch import GradientWatch
from toolkit.callbacks.non_finite import NonFiniteGuard
from toolkit.callbacks.spikes.copies import Copies
from toolkit.callbacks.spikes.events import SpikeEvent, describe_outlier
from toolkit.callbacks.spikes.journal import Journal
from toolkit.callbacks.spikes.policy import Action, Course, Limits, Policy
from toolkit.errors import BadValue, RunDiverged, Unsupported
from toolkit.loop.step_end import StepEnd
from toolkit.support import lightning_internals as internals
from toolkit.support.lightning_loop import is_last_step


class SpikeGuard(Callback):
    """Skips steps whose loss or gradient is an outlier, and goes back if the trouble lasts.

    It keeps two copies of the weights, buffers, averages and optimizer state in host memory. A
    lasting change in the data is learnt. If going back does not help, it saves good weights and
    raises FloatingPointError. It logs `spikes/skipped` and `spikes/rollbacks`, and lists what it
    has done in `events`.

    Args:
        sigmas: An outlier lies at least this many standard deviations above the recent steps.
        patience: The outliers in a row after which the good copy is tried.
        copy_every_n_steps: The interval of the copies.
        trial_steps: Changed data that lasts for this many steps is taken as the new usual.
        max_rollbacks: Go back to one copy at most this many times. Then the run recovers or stops.
    """

    def __init__(
        self,
        sigmas: float = 6.0,
        patience: int = 2,
        copy_every_n_steps: int = 25,
        trial_steps: int = 200,
        max_rollbacks: int = 3,
    ) -> None:
        self.limits = Limits(sigmas, patience, copy_every_n_steps, trial_steps, max_rollbacks)
        for name, value in self.limits._asdict().items():
            is_whole = isinstance(value, int) or name == "sigmas"
            if not (is_whole and value > 0):
                kind = "positive" if name == "sigmas" else "a whole number of at least 1"
                raise BadValue(f"{name} must be {kind}, got {value}")
        internals.also_for_pytorch_lightning(SpikeGuard)
        self._reset()

    def _reset(self) -> None:
        self._journal = Journal()
        self._policy: Policy | None = None
        self._stored: dict[str, Any] | None = None  # from a checkpoint, until training starts
        self._judged = (-1, -1)  # the latest step, and its optimizer

    @property
    def events(self) -> list[SpikeEvent]:
        """The guard's events in this run, up to the latest 1,000."""
        return self._journal.events

    @property
    def skipped(self) -> int:
        """The number of optimizer steps that were dropped, with those that tried the good copy."""
        return self._journal.skipped

    @property
    def rollbacks(self) -> int:
        """The number of times that the run has gone back."""
        return self._journal.rollbacks

    def start_afresh(self) -> None:
        """Take the next step's weights as good, and learn anew what is usual.

        Call it on all ranks when you change the weights or the loss on purpose. It has no effect
        in the middle of trouble, where the weights may not be good.
        """
        if self._policy is not None:
            self._policy.course.starts_afresh = True

    # The hooks of a fit

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        if internals.is_lightnings(trainer.strategy, "FSDPStrategy", "DeepSpeedStrategy"):
            raise Unsupported(
                f"SpikeGuard cannot reach the state that {type(trainer.strategy).__name__} keeps: "
                "use DDP, or FSDP2 with ModelParallelStrategy"
            )
        callbacks = list(internals.callbacks_of(trainer))
        if sum(isinstance(callback, SpikeGuard) for callback in callbacks) > 1:
            raise BadValue("a Trainer takes one SpikeGuard, as two would undo each other's work")
        if other := internals.find_callback(trainer, NonFiniteGuard):  # which must come after
            first, second = sorted(map(callbacks.index, (self, other)))
            callbacks[second : second + 1] = self, other
            internals.set_callbacks(trainer, callbacks[:first] + callbacks[first + 1 :])
        self._reset()
        GradientWatch.of(trainer, guards=True).after_step.append(self._after_step)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._policy is None:  # only now are all averages made and all optimizers loaded
            self._policy = Policy(self.limits, copies := Copies(trainer), self._tell)
            stored, self._stored = self._stored, None
            if stored and copies.load(stored["copies"]):
                self._policy.course = Course(**stored["course"])
            else:
                copies.keep("good")
        if batch_idx == 0 and internals.lightnings_callbacks(trainer, "ModelPruning"):
            self.start_afresh()  # or going back would undo the last epoch's pruning
        if self._policy.before_step():
            StepEnd.of(trainer).buffers.save()  # again, as a dropped step puts them back

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        step, index = trainer.global_step, trainer.optimizers.index(optimizer)
        if self._policy is None or self._judged == (step, index):  # as in LBFGS's line search
            return
        self._judged, watch = (step, index), GradientWatch.of(trainer)
        reading, was_calm = watch.read(optimizer), self._policy.course.is_calm
        decision = self._policy.decide(index, reading)
        if decision.news:
            loss = decision.verdict.loss
            source = watch.source(loss.usual if loss.score > 1 else None)
            event = describe_outlier(step, reading, decision, source)
            is_new = self._policy.course.age < self.limits.patience
            self._journal.note_outlier(event, is_first=was_calm, warns=is_new)
        if decision.drops:
            self._journal.skipped += 1
            watch.drop(optimizer)
        elif decision.clips:
            watch.clip(optimizer, decision.verdict.clip_factor)

    def _after_step(self) -> None:
        if (policy := self._policy) is None:
            return
        trainer = policy.copies.trainer
        policy.after_step()
        self._journal.log(trainer)
        if is_last_step(trainer):  # before its validation and its checkpoint
            self._park()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._park():
            replace_last_checkpoints(trainer)

    def _park(self) -> bool:
        if self._policy is None or not self._policy.park():
            return False
        good, origin = self._policy.copies.kept["good"].step, self._journal.origin
        rank_zero_warn(
            f"the fit ends in the middle of trouble, so it ends with the weights of step {good}. "
            f"It began at {origin and origin.cause}"
        )
        return True

    def _tell(self, action: Action) -> None:
        policy = self._policy
        assert policy is not None
        event = self._journal.note_action(action, policy.copies, policy.course)
        if action == "stop":
            self._journal.log(policy.copies.trainer)
            policy.course = Course()  # for a resume, with other settings or other data
            replace_last_checkpoints(policy.copies.trainer)
            raise RunDiverged(str(event))

    # In a checkpoint

    def state_dict(self) -> dict[str, Any]:
        return self._journal.state_dict() | {"run": self._stored}

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._policy is not None:
            course = self._policy.course
            names = ["good", "spare"] if course.needs_spare else ["good"]
            run = {"course": asdict(course), "copies": self._policy.copies.save(names, checkpoint)}
            checkpoint["callbacks"][self.state_key]["run"] = run

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._reset()
        self._journal.load_state_dict(state_dict)
        self._stored = state_dict["run"]
