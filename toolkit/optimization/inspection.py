"""Look through optimizers that hold others: Combined, LARSWrapper, ZeRO, Lookahead and the like."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from toolkit.optim import Traits
from toolkit.optimization.combined import Combined
from toolkit.optimization.foreign import guessed_traits


def parts(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizers that stand side by side."""
    return optimizer.parts if isinstance(optimizer, Combined) else [optimizer]


def layers(part: Optimizer) -> list[Optimizer]:
    """An optimizer and those inside it, outermost first."""
    inner = next((value for value in vars(part).values() if isinstance(value, Optimizer)), None)
    return [part] if inner is None else [part, *layers(inner)]


def all_layers(optimizer: Optimizer) -> list[Optimizer]:
    return [layer for part in parts(optimizer) for layer in layers(part)]


def algorithm(part: Optimizer) -> str:
    """The classes that decide the update, such as 'toolkit.LARSWrapper around torch.SGD'."""
    kinds = [type(layer) for layer in layers(part) if not is_zero(layer)]
    return " around ".join(f"{kind.__module__.split('.')[0]}.{kind.__name__}" for kind in kinds)


def defaults(part: Optimizer) -> dict[str, Any]:
    """ZeRO's own hold only what it was given."""
    return {k: v for layer in layers(part)[::-1] for k, v in getattr(layer, "defaults", {}).items()}


def traits(part: Optimizer) -> Traits:
    """Those of all its layers together."""
    each = [getattr(layer, "traits", None) or guessed_traits(layer) for layer in layers(part)]
    return Traits(
        adapts=any(one.adapts for one in each),
        whole_tensors=any(one.whole_tensors for one in each),
        fixed=tuple(key for one in each for key in one.fixed),
        settings={key: value for one in each for key, value in one.settings.items()},
        exclusion=next((one.exclusion for one in each if one.exclusion is not None), None),
        originals=each[-1].originals,
    )


def is_zero(optimizer: Optimizer) -> bool:
    return hasattr(optimizer, "consolidate_state_dict")


def hook_steps(
    optimizer: Optimizer, before: Callable[..., None], after: Callable[..., None]
) -> list[RemovableHandle]:
    """On every layer, as a wrapper may be stepped by another name, or take no hooks."""
    handles = []
    for layer in dict.fromkeys([optimizer, *all_layers(optimizer)]):
        with suppress(AttributeError):
            handles += [layer.register_step_pre_hook(before), layer.register_step_post_hook(after)]
    return handles
