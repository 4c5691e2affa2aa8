"""The random numbers that a user's Dataset or transform draws."""

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def _states() -> tuple[Any, Any, torch.Tensor]:
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


@contextmanager
def seeded(seed: int, number: int) -> Iterator[None]:
    """Seed the global generators for a while, so that the draws repeat after a resume."""
    # Not Lightning's isolate_rng, which restores nothing when an item raises an error.
    states = _states()
    own = int(np.random.SeedSequence([seed, number]).generate_state(1)[0])
    random.seed(own)
    np.random.seed(own)
    torch.default_generator.manual_seed(own)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def is_random(read: Callable[[], np.ndarray]) -> bool:
    """Whether `read` draws from a global generator, or gives another result the second time."""

    def position() -> bytes:
        python, numpy, of_torch = _states()
        return pickle.dumps((python, numpy, of_torch.numpy()))

    with seeded(0, 0):
        before, first = position(), read().tobytes()
        return position() != before or read().tobytes() != first
