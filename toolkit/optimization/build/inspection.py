"""Look through optimizers that hold others: Combined, LARSWrapper, ZeRO, Lookahead and the like."""

import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from toolkit.optim import Traits
from toolkit.optimization.build.combined import Combined
from toolkit.optimization.build.foreign import guessed_traits

_SCHEDULED = re.compile("lr|momentum|decay")  # in the keys that schedulers add to a group


def parts(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizers that stand side by side."""
    return optimizer.parts if isinstance(optimizer, Combined) else [optimizer]


def wrapper_chain(part: Optimizer) -> list[Optimizer]:
    """An optimizer and those inside it, outermost first."""
    inner = next((value for value in vars(part).values() if isinstance(value, Optimizer)), None)
    return [part] if inner is None else [part, *wrapper_chain(inner)]


def all_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    return [inner for part in parts(optimizer) for inner in wrapper_chain(part)]


def algorithm(part: Optimizer) -> str:
    """The classes that decide the update, such as 'toolkit.LARSWrapper around torch.SGD'."""
    kinds = [type(inner) for inner in wrapper_chain(part) if not is_zero(inner)]
    return " around ".join(f"{kind.__module__.split('.')[0]}.{kind.__name__}" for kind in kinds)


def defaults(part: Optimizer) -> dict[str, Any]:
    """An optimizer's defaults, with the inner one's, as ZeRO's hold only what it was given."""
    return {
        k: v
        for inner in wrapper_chain(part)[::-1]
        for k, v in getattr(inner, "defaults", {}).items()
    }


def traits(part: Optimizer) -> Traits:
    """The traits of an optimizer and its inner optimizers together."""
    each = [
        getattr(inner, "traits", None) or guessed_traits(inner) for inner in wrapper_chain(part)
    ]
    return Traits(
        adapts=any(one.adapts for one in each),
        whole_tensors=any(one.whole_tensors for one in each),
        fixed=tuple(key for one in each for key in one.fixed),
        settings={key: value for one in each for key, value in one.settings.items()},
        exclusion=next((one.exclusion for one in each if one.exclusion is not None), None),
        originals=each[-1].originals,
    )


def counters(optimizer: Optimizer) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    """Each group, with the numbers that are counted in it, as by schedule-free optimizers.

    An argument of any class that shares the groups is a setting, and no counter.
    """
    each = all_optimizers(optimizer)
    kinds = {kind for one in each for kind in type(one).__mro__ if issubclass(kind, Optimizer)}
    settings = {name for kind in kinds for name in inspect.signature(kind).parameters}

    def is_counter(key: str, value: Any) -> bool:
        return type(value) in (int, float) and key not in settings and not _SCHEDULED.search(key)

    groups = {id(group): group for one in each for group in one.param_groups}
    return [(g, {k: v for k, v in g.items() if is_counter(k, v)}) for g in groups.values()]


def is_zero(optimizer: object) -> bool:
    """Whether it is a ZeroRedundancyOptimizer, or that class."""
    return hasattr(optimizer, "consolidate_state_dict")


def hook_steps(
    optimizer: Optimizer, before: Callable[..., None], after: Callable[..., None]
) -> list[RemovableHandle]:
    """Hook every inner optimizer too: a wrapper may take no hooks, or step by another name."""
    handles = []
    for inner in dict.fromkeys([optimizer, *all_optimizers(optimizer)]):
        with suppress(AttributeError):
            handles += [inner.register_step_pre_hook(before), inner.register_step_post_hook(after)]
    return handles
