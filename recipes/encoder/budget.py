"""Stop the building of a model that is far too large, before it fills the memory."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor, nn
from torch.nn.modules import module as modules

from toolkit.errors import BadValue

_MAX_NUMBERS, _MAX_MULTIPLIER = 1 << 22, 100


@dataclass
class ModelBudget:
    layers: int = 10_000
    values: int = 1 << 33
    message: str = "the model is past the limit of 10,000 layers and 8.6 billion weights"

    @classmethod
    def of_weights(cls, weights: Mapping[str, Tensor], name: str) -> Self:
        """A budget for these weights, with room for parts such as a classifier that is dropped."""
        storages = [w.untyped_storage() for w in weights.values() if isinstance(w, Tensor)]
        size = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
        return cls.of_bytes(size, name, min(20 * len(weights) + 1000, cls.layers))

    @classmethod
    def of_bytes(cls, size: int, name: str, layers: int = layers) -> Self:
        message = f"the settings describe a far larger model than the weights in {name}"
        return cls(layers, size + (1 << 26), message)

    def spend(self, layers: int = 0, values: int = 0) -> None:
        self.layers, self.values = self.layers - layers, self.values - values
        if min(self.layers, self.values) < 0:
            raise BadValue(self.message)


_budget: ContextVar[ModelBudget | None] = ContextVar("budget", default=None)


@contextmanager
def limit_model_size(budget: ModelBudget | None = None) -> Iterator[None]:
    """Stop the building of a model that outgrows `budget`: by default, what the outer one has left.

    torch's layers register their weights before they fill them, so no memory is touched for those.
    """
    left = replace(budget or _budget.get() or ModelBudget())

    def count(owner: nn.Module, name: str, member: nn.Module | Tensor | None) -> None:
        if _budget.get() is not left:  # an inner block's, or another thread's
            return
        if isinstance(member, nn.Module):
            left.spend(layers=1)
        elif member is not None and not nn.parameter.is_lazy(member):
            left.spend(values=member.numel())

    token = _budget.set(left)
    try:
        with (
            modules.register_module_module_registration_hook(count),
            modules.register_module_parameter_registration_hook(count),
            modules.register_module_buffer_registration_hook(count),
        ):
            yield
    finally:
        _budget.reset(token)


def check_numbers(settings: Mapping[str, Any], name: str) -> None:
    """Limit the numbers in a model's settings, as libraries list all layers before they build."""
    multipliers = [value for key, value in settings.items() if key.endswith("multiplier")]
    if _sum_of(settings) > _MAX_NUMBERS or _sum_of(multipliers) > _MAX_MULTIPLIER:
        raise BadValue(
            f"{name} are past the limit: their numbers may add up to {_MAX_NUMBERS:,}, and "
            f"multipliers to {_MAX_MULTIPLIER}"
        )


def _sum_of(value: Any) -> float:
    if isinstance(value, dict | list | tuple):
        return sum(map(_sum_of, value.values() if isinstance(value, dict) else value))
    return abs(value) if isinstance(value, int | float) else 0
