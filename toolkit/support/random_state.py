"""Get and set the state of all the random generators that some code may draw from."""

import json
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

RandomState = dict[str, Any]  # by the generator's name
_Access = tuple[Callable[[], Any], Callable[[Any], None]]
_KINDS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)


class Generators:
    """The global ones of torch, Python and NumPy, and more.

    Args:
        holders: Objects whose attributes may be generators of their own.
        device: A GPU, whose global generator then counts too.
    """

    def __init__(self, holders: Iterable[object] = (), device: torch.device | None = None) -> None:
        found: dict[str, Any] = {"torch": torch.default_generator, "python": random}
        found["numpy"] = np.random
        for holder in holders:
            for name, value in getattr(holder, "__dict__", {}).items():
                if isinstance(value, _KINDS) and not isinstance(value, random.SystemRandom):
                    found[f"{len(found)} {name} {type(value).__name__}"] = value
        self._access = {name: _access(generator) for name, generator in found.items()}
        if device is not None and device.type in ("cuda", "mps", "xpu"):
            gpus = torch.get_device_module(device)
            self._access[device.type] = _torch_access(
                partial(gpus.get_rng_state, device), partial(gpus.set_rng_state, device=device)
            )

    def state(self) -> RandomState:
        return {name: get() for name, (get, _) in self._access.items()}

    def restore(self, state: RandomState) -> None:
        """Those that it has no entry for stay as they are."""
        for name in state.keys() & self._access.keys():
            self._access[name][1](state[name])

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
    """JSON, as torch's safe loader takes neither NumPy's arrays nor its 128-bit numbers."""
    return json.dumps(value, default=lambda array: array.tolist(), separators=(",", ":"))


def _access(generator: Any) -> _Access:
    if isinstance(generator, torch.Generator):
        return _torch_access(generator.get_state, generator.set_state)
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return partial(getattr, bits, "state"), partial(setattr, bits, "state")
    if hasattr(generator, "get_state"):
        return partial(generator.get_state, legacy=False), generator.set_state
    return generator.getstate, lambda s: generator.setstate((s[0], tuple(s[1]), s[2]))


def _torch_access(get: Callable[[], torch.Tensor], put: Callable[[torch.Tensor], Any]) -> _Access:
    return lambda: get().numpy(), lambda s: put(torch.tensor(s, dtype=torch.uint8, device="cpu"))
