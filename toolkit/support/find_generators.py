"""Find the random generators that some objects hold, however deep they lie."""

import random
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

KINDS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
_LEAVES = (str, bytes, int, float, type(None), type, ModuleType, PurePath, torch.Tensor)
_ARRAYS = (np.ndarray, np.generic, torch.optim.Optimizer)  # which are large, and hold none
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"_modules"}
_LONG = 1000  # items; a longer container is searched only if its first item holds a generator
_DEPTH = 24


def find_generators(holders: Iterable[object], skip: Iterable[object] = ()) -> dict[str, Any]:
    """The generators in attributes, containers, closures and the globals that code names.

    Each is named by its attribute, its class and a count, which are the same in the next process.
    """
    search = _Search(skip)
    search.visit([("", holder) for holder in holders], _DEPTH)
    return search.found


class _Search:
    def __init__(self, skip: Iterable[object]) -> None:
        self.found: dict[str, Any] = {}
        self._counts: Counter[str] = Counter()
        self._seen = {id(value): value for value in (*skip, torch.default_generator)}

    def visit(self, parts: Iterable[tuple[str, Any]], depth: int) -> None:
        """Note the generators among `parts`, and then those inside the others."""
        holders = []
        for name, value in parts:
            kind: Any = type(value)
            if _is_leaf(kind) or id(value) in self._seen:
                continue
            self._seen[id(value)] = value
            if not issubclass(kind, KINDS):
                holders.append((name, value))
            elif not issubclass(kind, random.SystemRandom):
                label = f"{name} {kind.__name__}"
                self.found[f"{label} {self._counts[label]}"] = value
                self._counts[label] += 1
        for name, value in holders if depth else ():
            self._look_into(name, value, depth - 1)

    def _look_into(self, name: str, holder: Any, depth: int) -> None:
        kind = type(holder)
        if not issubclass(kind, list | tuple | dict | deque):
            return self.visit(_attributes(holder), depth)
        # A key is no name: it may be a file's or a class's, which a checkpoint must not tell.
        items, count = dict.values(holder) if issubclass(kind, dict) else holder, len(self.found)
        if len(items) > _LONG:
            self.visit(((name, item) for item in islice(items, 1)), depth)
        if len(items) <= _LONG or len(self.found) > count:
            self.visit([(name, item) for item in items], depth)


@cache
def _is_leaf(kind: type) -> bool:
    return issubclass(kind, _LEAVES + _ARRAYS)


def _attributes(holder: Any) -> Iterator[tuple[str, Any]]:
    kind: Any = type(holder)
    if kind is FunctionType:
        for name, cell in zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True):
            with suppress(ValueError):  # it has no value yet
                yield name, cell.cell_contents
        yield from _globals_of(holder)
    elif kind is MethodType:
        yield "self", holder.__self__
    elif kind is partial:
        yield from [("func", holder.func), ("args", holder.args), *holder.keywords.items()]
    else:
        with suppress(AttributeError):
            attributes = object.__getattribute__(holder, "__dict__")
            usual = _OF_EVERY_MODULE if issubclass(kind, nn.Module) else ()
            yield from [(name, value) for name, value in attributes.items() if name not in usual]
        for method in _methods_with_generators(kind):
            yield from _globals_of(method)


def _globals_of(function: Any) -> list[tuple[str, Any]]:
    named = ((name, function.__globals__.get(name)) for name in function.__code__.co_names)
    return [(name, value) for name, value in named if issubclass(type(value), KINDS)]


@cache
def _methods_with_generators(kind: type) -> list[FunctionType]:
    members = (member for base in kind.__mro__ for member in vars(base).values())
    return [member for member in members if type(member) is FunctionType and _globals_of(member)]
