"""One thing that SpikeGuard has done, and the outlier that led to it."""

import math
from dataclasses import dataclass

from toolkit.callbacks.gradients.history import Verdict
from toolkit.callbacks.gradients.reading import Reading, Source, in_words
from toolkit.callbacks.spikes.policy import Decision


@dataclass(frozen=True)
class SpikeEvent:
    """One action of a SpikeGuard. One that follows outliers tells of the first of them.

    Args:
        step: The Trainer's `global_step` before the step that led to it.
        action: "skip", "rollback", "trial", "pass", "accept", "admit" or "stop".
        epoch: That of the outlier.
        batches: The indices, in the epoch, of the batches that stood out in the step.
        ranks: The ranks that stood out. If no batch or rank did, all of the step's are listed.
        layers: The parameters whose gradients stood out, each with its norm over its usual one.
        cause: All that as a sentence.
        outcome: What the guard did, as a sentence.
    """

    step: int
    action: str
    epoch: int
    batches: list[int]
    ranks: list[int]
    layers: dict[str, float]
    cause: str
    outcome: str = ""

    def __str__(self) -> str:
        if self.action in ("skip", "admit"):
            return f"{self.cause}. {self.outcome}"
        return f"step {self.step}: {self.outcome}. It began at {self.cause}"


def describe_outlier(step: int, reading: Reading, decision: Decision, source: Source) -> SpikeEvent:
    if reading.is_finite or reading.is_scalers_overflow:
        what, layers = _rises(decision.verdict), decision.history.standing_out(reading)
        where = f". The gradients stand out in {in_words(layers)}" if layers else ""
    else:
        what, layers = reading.non_finite_parts(), decision.history.risen_lately()
        where = f". The gradients had just risen in {in_words(layers)}" if layers else ""
        if reading.has_finite_loss:
            layers = {reading.non_finite_layers()[0]: math.inf} | layers
    cause, action = f"step {step}: {what} ({source}){where}", decision.news or "skip"
    return SpikeEvent(step, action, source.epoch, source.batches, source.ranks, layers, cause)


def _rises(verdict: Verdict) -> str:
    """Say which of the loss and the gradient is an outlier, or else which is nearer to one."""
    loss, log_norm, found = verdict.loss, verdict.log_norm, []
    if loss.score >= min(1, log_norm.score):
        found.append(f"the loss is {loss.value:.4g} against a usual {loss.usual:.4g}")
    if log_norm.score >= min(1, loss.score):
        ratio = math.exp(log_norm.value - log_norm.usual)
        found.append(f"the gradient is {ratio:,.1f} times its usual norm")
    return ", and ".join(found)
