"""The usual values of one optimizer's steps, and a step's distance from them."""

import math
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from toolkit.callbacks.gradients.reading import Reading, standing_out

WINDOW = 128  # steps, whose ups and downs set the margins
RECENT = 16  # steps, whose medians are the usual values
FEWEST = 4  # steps, before which nothing finite is an outlier
_LAG = 8  # steps before a rise of the loss widens its margin, so that a steepening climb is caught
# Large batches have so little noise that a run's ordinary bumps lie many deviations out.
_LEAST_NORM_RATIO = 10
_FITTED = 0.05  # of its worst loss, below which a model's steps are mostly tiny and at times not


class Rise(NamedTuple):
    """A value beside the usual one, and the margin within which it is no outlier."""

    value: float = 0.0
    usual: float = 0.0
    margin: float = math.inf

    @property
    def score(self) -> float:
        """The rise in margins, so that an outlier's is above 1."""
        return (self.value - self.usual) / self.margin if math.isfinite(self.value) else math.inf


class Verdict(NamedTuple):
    loss: Rise
    log_norm: Rise
    noise: float  # by how much a small batch widens the margins

    @property
    def score(self) -> float:
        return max(self.loss.score, self.log_norm.score)

    @property
    def is_finite(self) -> bool:
        return self.score < math.inf

    @property
    def clip_factor(self) -> float:
        """The factor that brings the gradient within its margin."""
        return math.exp(min(0, self.log_norm.usual + self.log_norm.margin - self.log_norm.value))


@dataclass
class History:
    """The steps that were found normal. Outliers stay out, or they would hide the next ones."""

    names: list[str] = field(default_factory=list)
    norms: list[np.ndarray] = field(default_factory=list)  # by tensor, of the recent steps
    losses: list[float] = field(default_factory=list)
    samples: list[float] = field(default_factory=list)
    loss_rises: list[float] = field(default_factory=list)  # over the usual value at the time
    norm_rises: list[float] = field(default_factory=list)
    worst_loss: float = -math.inf  # the highest that has been usual
    worst_norm: float = -math.inf  # its logarithm
    trainable: list[int] = field(default_factory=list)  # tensors, in each recent step

    @property
    def is_unfreezing(self) -> bool:
        return bool(self.trainable) and self.trainable[-1] > self.trainable[0]

    def judge(self, reading: Reading, sigmas: float) -> Verdict:
        # An epoch's last batch may be small, and noise falls with the root of the samples.
        noise = math.sqrt(max(1, median(self.samples or [0]) / (reading.samples or math.inf)))
        loss = Rise(0 if reading.has_finite_loss else math.nan)
        if reading.loss is not None and self.losses:
            usual = median(self.losses)
            highest = max(self.loss_rises[:-_LAG], default=0)
            margin = max(sigmas * _spread(self.loss_rises), 2 * highest, self._least_loss_rise())
            loss = Rise(reading.loss, usual, noise * margin)

        log_norm = Rise(0 if math.isfinite(reading.norm) else math.nan)
        past = self._past_norms(reading.names)
        # A layer that has just been unfrozen has no past, and is left out until it has one.
        known = 2 * np.count_nonzero(past, axis=0) > len(past)
        if log_norm.value == 0 and (norm := math.hypot(*reading.norms[known].tolist())):
            usual = math.log(median(np.linalg.norm(past[:, known], axis=1).tolist()))
            highest = max(self.norm_rises, default=0) + math.log(2)
            least = math.log(_LEAST_NORM_RATIO)
            if self._has_fitted():
                least = max(least, self.worst_norm - usual)
            margin = max(sigmas * _spread(self.norm_rises), highest, least)
            log_norm = Rise(math.log(norm), usual, margin + math.log(noise))
        return Verdict(loss, log_norm, noise)

    def _has_fitted(self) -> bool:
        return bool(self.losses) and 0 <= median(self.losses) < _FITTED * self.worst_loss

    def _least_loss_rise(self) -> float:
        """Half of what the run has gained, but between a fifth and a half of the usual loss."""
        usual = median(self.losses)
        if self._has_fitted():
            return self.worst_loss / 4
        return max(min(self.worst_loss - usual, abs(usual)) / 2, abs(usual) / 5, 1e-12)

    def add(self, reading: Reading, verdict: Verdict) -> None:
        self.add_norms(reading)
        self.samples = [*self.samples, reading.samples][-RECENT:]
        self.trainable = [*self.trainable, reading.trainable][-RECENT:]
        loss, log_norm, noise = verdict
        if reading.loss is not None:
            if self.losses:
                rises = self.loss_rises[1 - WINDOW :]
                # An outlier that is let in widens the margin at once.
                place = -_LAG if loss.score > 1 else len(rises)
                rises.insert(place, (loss.value - loss.usual) / noise)
                self.loss_rises = rises
            self.losses = [*self.losses, reading.loss][-RECENT:]
            self.worst_loss = max(self.worst_loss, median(self.losses))
        if log_norm != Rise():
            rise = log_norm.value - log_norm.usual - math.log(noise)
            self.norm_rises = [*self.norm_rises, rise][-WINDOW:]
            self.worst_norm = max(self.worst_norm, log_norm.usual)

    def add_norms(self, reading: Reading) -> None:
        if reading.names != self.names:
            self.names, self.norms = reading.names, list(self._past_norms(reading.names))
        self.norms = [*self.norms, reading.norms][-RECENT:]

    def standing_out(self, reading: Reading) -> dict[str, float]:
        return standing_out(reading.names, reading.norms, self._past_norms(reading.names))

    def risen_lately(self) -> dict[str, float]:
        """The tensors whose latest gradient stands out against the older half of the others."""
        if len(self.norms) < 2:
            return {}
        older = np.array(self.norms[: len(self.norms) // 2])
        return standing_out(self.names, self.norms[-1], older)

    def _past_norms(self, names: list[str]) -> np.ndarray:
        """A row for each recent step, with a column for each of these names."""
        past = np.array(self.norms).reshape(len(self.norms), len(self.names))
        if names == self.names:
            return past
        places = {name: place for place, name in enumerate(self.names)}
        return np.pad(past, ((0, 0), (0, 1)))[:, [places.get(name, -1) for name in names]]

    def as_data(self) -> dict[str, Any]:
        return vars(self) | {"norms": [row.tolist() for row in self.norms]}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "History":
        return replace(cls(**data), norms=[np.array(row) for row in data["norms"]])


def _spread(rises: list[float]) -> float:
    """The standard deviation, from differences of neighbours, which a trend does not inflate."""
    if len(rises) < FEWEST:
        return math.inf
    # For normal noise the mean distance of two values is 1.128 deviations. Few of them tell little.
    return float(np.abs(np.diff(rises)).mean()) / 1.128 * (1 + 8 / len(rises))
