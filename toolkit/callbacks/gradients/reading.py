"""A step's loss and gradient norms, and where in the data and the model trouble came from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from os.path import commonprefix
from typing import NamedTuple

import numpy as np

_STANDS_OUT = 3  # times the usual norm
_MAX_NAMED = 3


@dataclass(frozen=True)
class Reading:
    """The loss and gradients that an optimizer is about to step with. All ranks have the same.

    Args:
        names: Those of the optimizer's parameters, in the model's order.
        norms: The norm of each one's gradient, or 0 where it has none.
        loss: The mean of the losses that went through Lightning's `backward`, if any did.
        samples: Their samples, or their counts where they were `weighted`.
        trainable: How many of the parameters are not frozen.
        is_scaled: A GradScaler has scaled the loss up, so an overflow may be its doing.
    """

    names: list[str]
    norms: np.ndarray
    loss: float | None
    samples: float
    trainable: int
    is_scaled: bool

    @property
    def has_finite_loss(self) -> bool:
        return self.loss is None or math.isfinite(self.loss)

    @cached_property
    def norm(self) -> float:
        return math.hypot(*self.norms.tolist())

    @property
    def is_finite(self) -> bool:
        return self.has_finite_loss and math.isfinite(self.norm)

    @property
    def is_scalers_overflow(self) -> bool:
        return self.is_scaled and self.has_finite_loss and not self.is_finite

    def non_finite_parts(self) -> str:
        """Say what is not finite. It spreads back to the inputs, so the last tensor is named."""
        parts = [] if self.has_finite_loss else ["the loss"]
        bad = self.non_finite_layers()
        if len(bad) == 1:
            parts.append(f"the gradient of {bad[0]}")
        elif bad and (parts or len(bad) == np.count_nonzero(self.norms)):
            owner = commonprefix(bad).rpartition(".")[0]  # noqa: RUF071 (names, not paths)
            count = f"{len(bad)} of {np.count_nonzero(self.norms)} gradients"
            parts.append(f"{count} of {owner}" if owner else count)
        elif bad:
            parts.append(f"the gradient of {bad[0]} and of {len(bad) - 1} earlier tensors")
        return f"NaN or infinity in {' and in '.join(parts)}"

    def non_finite_layers(self) -> list[str]:
        """The tensors whose gradients are not finite, from the model's end to its start."""
        return [self.names[place] for place in np.flatnonzero(~np.isfinite(self.norms))[::-1]]


def standing_out(names: Sequence[str], norms: np.ndarray, past: np.ndarray) -> dict[str, float]:
    """The few tensors that are furthest above their own past, each with its norm over its median.

    Args:
        names: The tensors.
        norms: The norm of each.
        past: A row of earlier norms for each step, with 0 where there was none.
    """
    ratios = {}
    for name, norm, column in zip(names, norms, past.T, strict=True):
        known = column[column > 0]
        if known.size and math.isfinite(norm) and norm > known.max():
            ratios[name] = float(norm / np.median(known))
    ranked = sorted(ratios.items(), key=lambda item: -item[1])[:_MAX_NAMED]
    return {name: ratio for name, ratio in ranked if ratio >= _STANDS_OUT}


def in_words(ratios: dict[str, float]) -> str:
    return ", ".join(f"{name} ({ratio:,.0f} times)" for name, ratio in ratios.items())


class Part(NamedTuple):
    """One rank's backward pass on one batch."""

    rank: int
    batch: int  # its index in the epoch
    loss: float
    witness: float  # the norm of its own gradient of one tensor, or 0 if that is unknown


class Source(NamedTuple):
    """The batches and ranks that stand out in a step, or all of them if none does."""

    epoch: int
    batches: list[int]
    ranks: list[int]
    world_size: int

    def __str__(self) -> str:
        batches = _listed("batch", "batches", self.batches)
        if 1 < len(self.ranks) == self.world_size:
            return f"epoch {self.epoch}, {batches}, all ranks"
        return f"epoch {self.epoch}, {batches}, {_listed('rank', 'ranks', self.ranks)}"


def suspects(parts: Sequence[Part], usual_loss: float | None) -> Sequence[Part]:
    """The parts that are to blame for a step.

    Args:
        parts: Those of the step.
        usual_loss: Give it if the step's loss was too high.
    """
    if found := [part for part in parts if not math.isfinite(part.loss)]:
        if len(found) < len(parts):
            return found
    elif usual_loss is not None:
        halfway = (usual_loss + max(part.loss for part in parts)) / 2
        if 0 < len(found := [part for part in parts if part.loss > halfway]) < len(parts):
            return found
    # The losses tell nothing, as where each rank returns the mean of all.
    witnesses = [part.witness if math.isfinite(part.witness) else math.inf for part in parts]
    ordinary = sorted(witnesses)[(len(parts) - 1) // 2]
    limit = max(_STANDS_OUT * ordinary, min(max(witnesses) / 2, np.finfo(float).max))
    return [part for part, norm in zip(parts, witnesses, strict=True) if norm > limit] or parts


def _listed(one: str, several: str, numbers: list[int]) -> str:
    shown = ", ".join(map(str, numbers[:8])) + (" and more" if len(numbers) > 8 else "")
    return f"{one if len(numbers) == 1 else several} {shown}"
