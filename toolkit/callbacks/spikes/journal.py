"""Tell what SpikeGuard does: as events, as warnings and as logged totals."""

from dataclasses import asdict, replace
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn

from toolkit.callbacks.spikes.copies import Copies
from toolkit.callbacks.spikes.events import SpikeEvent
from toolkit.callbacks.spikes.policy import Action, Course

_MAX_EVENTS = 1000
_OUTCOMES = {
    "skip": "The step is skipped",
    "admit": "Such batches keep coming, so they are learnt from now on",
    "trial": "the data has changed, and is learnt on trial, until the old data returns",
    "pass": "the trouble is the run's own, so it gets time to recover, with clipped gradients",
    "accept": "the run goes on from here, with its present steps as the usual ones",
    "rollback": "went back to the weights of step {good}",
    "stop": "{why}. Stopped with the weights of step {good}",
}
# By the phase in which the run stops.
_WHY = {
    "training": "{age} steps have not been finite, even with good weights. Look at the data",
    "trial": "training on the changed data makes it worse. Look at the data, or lower the lr",
    "pass": "going back has not helped, and the run does not recover. Good weights find the "
    "batches normal, so the steps do the harm: lower the lr, or warm up for longer",
}


class Journal:
    """The latest events of a run, and its totals."""

    def __init__(self) -> None:
        self.events: list[SpikeEvent] = []
        self.skipped = self.rollbacks = 0
        self.origin: SpikeEvent | None = None  # the first outlier of the present trouble
        self._logged: dict[str, int] = {}

    def note_outlier(self, event: SpikeEvent, is_first: bool, warns: bool) -> None:
        if is_first:
            self.origin = event
        self._add(replace(event, outcome=_OUTCOMES[event.action]), warns)

    def note_action(self, action: Action, copies: Copies, course: Course) -> SpikeEvent:
        """Note what the present trouble has led to. All ranks must call it together."""
        assert self.origin is not None
        why = _WHY[course.phase].format(age=course.age)
        outcome = _OUTCOMES[action].format(good=copies.kept["good"].step, why=why)
        if action in ("rollback", "stop") and (grown := copies.grown_weights()):
            peaks = ", ".join(f"{name} had reached {peak:,.6g}" for name, peak in grown.items())
            outcome += f" ({peaks})"
        step = copies.trainer.global_step - 1
        event = replace(self.origin, step=step, action=action, outcome=outcome)
        self.rollbacks += action == "rollback"
        self._add(event, warns=action != "stop")  # which is an error
        return event

    def _add(self, event: SpikeEvent, warns: bool) -> None:
        self.events = [*self.events, event][-_MAX_EVENTS:]
        if warns:
            rank_zero_warn(str(event))

    def log(self, trainer: Trainer) -> None:
        """Log the totals at the first step, and at each that changes them."""
        totals = {"spikes/skipped": self.skipped, "spikes/rollbacks": self.rollbacks}
        has_changed, self._logged = totals != self._logged, totals
        if has_changed or "spikes/skipped" not in trainer.callback_metrics:
            trainer.callback_metrics.update({k: torch.tensor(float(v)) for k, v in totals.items()})
        for logger in trainer.loggers if has_changed else ():
            logger.log_metrics(dict(totals), step=trainer.global_step - 1)

    def state_dict(self) -> dict[str, Any]:
        return {
            "skipped": self.skipped,
            "rollbacks": self.rollbacks,
            "events": [asdict(event) for event in self.events],
            "origin": self.origin and asdict(self.origin),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.skipped, self.rollbacks = state["skipped"], state["rollbacks"]
        self.events = [SpikeEvent(**event) for event in state["events"]]
        self.origin = state["origin"] and SpikeEvent(**state["origin"])
