"""Match parameters by a pattern, a module type or a predicate."""

import difflib
import fnmatch
import re
from collections.abc import Callable
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from toolkit.errors import BadType, BadValue
from toolkit.rules.names import named_modules

Match = type[nn.Module] | str | Callable[[str, Tensor], bool]
Names = dict[nn.Parameter, list[str]]

_WILDCARD = re.compile(r"[*?[]")
_ESCAPED = re.compile(r"\[([*?[])]")  # as glob.escape writes one


def as_list(one_or_more: Any) -> list[Any]:
    return list(one_or_more) if isinstance(one_or_more, list | tuple) else [one_or_more]


def check_match(matches: object, what: str) -> None:
    for match in as_list(matches) or [matches]:
        if isinstance(match, nn.Module) or not (isinstance(match, str) or callable(match)):
            raise BadType(
                f"{what} matches by name pattern, module type or predicate, "
                f"not by a {type(match).__name__} object"
            )


class Matcher:
    """Finds parameters among `names`. A pattern without a wildcard is looked up, not searched."""

    def __init__(self, module: nn.Module, names: Names) -> None:
        self.module, self.names = module, names

    @cached_property
    def _places(self) -> dict[nn.Parameter, int]:
        return {param: place for place, param in enumerate(self.names)}

    @cached_property
    def _by_name(self) -> dict[str, nn.Parameter]:
        return {name: param for param, known in self.names.items() for name in known}

    def require(self, matches: Match | list[Match], what: str) -> list[nn.Parameter]:
        """The parameters that any match, in the order of `names`. Each match must find one."""
        found: set[nn.Parameter] = set()
        for match in as_list(matches):
            if not (params := self.find(match)):
                raise BadValue(f"{what} {match!r} matches no parameter{self._hint(match)}")
            found.update(params)
        return sorted(found, key=self._places.__getitem__)

    def find(self, match: Match) -> list[nn.Parameter]:
        """The parameters that match, in any order. A tied one may come several times."""
        by_name = self._by_name
        if isinstance(match, str):
            if _WILDCARD.search(_ESCAPED.sub("", match)):
                fits = re.compile(fnmatch.translate(match)).match
                return [param for name, param in by_name.items() if fits(name)]
            name = _ESCAPED.sub(r"\1", match)
            return [by_name[name]] if name in by_name else []
        if isinstance(match, type):
            owners = (owner for _, owner in named_modules(self.module) if _is_a(owner, match))
            return [p for owner in owners for p in owner.parameters() if p in self.names]
        return [param for name, param in by_name.items() if match(name, param)]

    def _hint(self, match: Match) -> str:
        if not isinstance(match, str):
            return ""
        near = difflib.get_close_matches(match, self._by_name, cutoff=0)
        return f". Near names: {', '.join(near)}"


def _is_a(module: nn.Module, kind: type) -> bool:
    # A synchronised BatchNorm may say what it replaced, so that a rule holds on any number of GPUs.
    return isinstance(module, kind) or issubclass(getattr(module, "replaced", object), kind)
