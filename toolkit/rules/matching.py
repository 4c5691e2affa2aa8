"""Which parameters a pattern, a module type or a predicate stands for."""

import difflib
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from toolkit.errors import BadType, BadValue
from toolkit.rules.names import named_modules

Match = type[nn.Module] | str | Callable[[str, Tensor], bool]
Names = dict[nn.Parameter, list[str]]


def as_list(one_or_more: Any) -> list[Any]:
    return list(one_or_more) if isinstance(one_or_more, list | tuple) else [one_or_more]


def check_match(matches: object, what: str) -> None:
    for match in as_list(matches) or [matches]:
        if isinstance(match, nn.Module) or not (isinstance(match, str) or callable(match)):
            raise BadType(
                f"{what} matches by name pattern, module type or predicate, "
                f"not by a {type(match).__name__} object"
            )


def matching(
    matches: Match | list[Match], module: nn.Module, names: Names, what: str
) -> list[nn.Parameter]:
    """The parameters that any match, in the order of `names`. Each match must find one."""
    found = {param for match in as_list(matches) for param in _matching(match, module, names, what)}
    return [param for param in names if param in found]


def _matching(match: Match, module: nn.Module, names: Names, what: str) -> list[nn.Parameter]:
    hint = ""
    if isinstance(match, str):
        found = [p for p, known in names.items() if any(fnmatchcase(n, match) for n in known)]
        if not found:
            every = [name for known in names.values() for name in known]
            hint = f". Near names: {', '.join(difflib.get_close_matches(match, every, cutoff=0))}"
    elif isinstance(match, type):
        owners = (owner for _, owner in named_modules(module) if _is_a(owner, match))
        inside = {param for owner in owners for param in owner.parameters()}
        found = [param for param in names if param in inside]
    else:
        found = [p for p, known in names.items() if any(match(name, p) for name in known)]
    if not found:
        raise BadValue(f"{what} {match!r} matches no parameter{hint}")
    return found


def _is_a(module: nn.Module, kind: type) -> bool:
    # A synchronised BatchNorm may say what it replaced, so that a rule holds on any number of GPUs.
    return isinstance(module, kind) or issubclass(getattr(module, "replaced", object), kind)
