"""Get and set the state of all the random generators that some code may draw from."""

import ctypes
import json
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

RandomState = dict[str, Any]  # by the generator's name
_TWISTER_BYTES = 624 * 4 + 4  # its words, and its place among them


class _NumPysGlobal:
    """NumPy's global generator. Its state is slow to read, so that waits until it has moved."""

    def __init__(self) -> None:
        self._last: tuple[bytes, Any] | None = None

    def get_state(self, legacy: bool) -> Any:
        source = np.random.get_bit_generator()  # type: ignore[attr-defined]
        if type(source) is not np.random.MT19937:
            return np.random.get_state(legacy=False)
        memory = ctypes.string_at(source.ctypes.state_address, _TWISTER_BYTES)
        # A spare normal number is used up without a change in that memory.
        if self._last is None or self._last[0] != memory or self._last[1]["has_gauss"]:
            self._last = memory, np.random.get_state(legacy=False)
        return self._last[1]

    def set_state(self, state: Any) -> None:
        self._last = None
        np.random.set_state(state)


_GLOBAL = {"torch": torch.default_generator, "python": random, "numpy": _NumPysGlobal()}


class Generators:
    """The global random generators of torch, Python and NumPy, and any others given.

    Args:
        own: Other generators, by name.
        device: A GPU, whose global generator then counts too.
    """

    def __init__(
        self, own: Mapping[str, Any] | None = None, device: torch.device | None = None
    ) -> None:
        self._own = dict(own or {})
        if device is not None and device.type in ("cuda", "mps", "xpu"):
            self._own[device.type] = device

    def state(self) -> RandomState:
        return {name: _get(generator) for name, generator in (_GLOBAL | self._own).items()}

    def moved_since(self, earlier: RandomState) -> RandomState:
        """The part of an earlier state whose generators have been drawn from since."""
        now = self.state()
        return {name: state for name, state in earlier.items() if not _is_same(state, now[name])}

    def restore(self, state: RandomState) -> None:
        """Restore the generators. One that `state` has no entry for stays as it is."""
        for name, generator in (_GLOBAL | self._own).items():
            if name in state:
                _set(generator, state[name])

    @contextmanager
    def rewound(self, state: RandomState) -> Iterator[None]:
        """Draw from an earlier state, and afterwards go on from the present one."""
        present = self.state()
        self.restore(state)
        try:
            yield
        finally:
            self.restore(present)


def as_text(value: Any) -> str:
    """The states as JSON: torch's safe loader takes neither NumPy's arrays nor its numbers."""
    return json.dumps(value, default=lambda array: array.tolist(), separators=(",", ":"))


def _is_same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if isinstance(first, dict):
        return all(map(_is_same, first.values(), second.values()))
    return first.tobytes() == second.tobytes() if isinstance(first, np.ndarray) else first == second


def _get(generator: Any) -> Any:
    if isinstance(generator, torch.device):
        return torch.get_device_module(generator).get_rng_state(generator).numpy()
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if hasattr(generator, "get_state"):  # NumPy's older kind
        return generator.get_state(legacy=False)
    return generator.getstate()


def _set(generator: Any, state: Any) -> None:
    """Set a generator's state, which may have been through JSON."""
    if isinstance(generator, torch.device):
        torch.get_device_module(generator).set_rng_state(_as_bytes(state), generator)
    elif isinstance(generator, torch.Generator):
        generator.set_state(_as_bytes(state))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        version, numbers, next_gauss = state
        generator.setstate((version, tuple(numbers), next_gauss))


def _as_bytes(state: Any) -> torch.Tensor:
    return torch.tensor(state, dtype=torch.uint8, device="cpu")
