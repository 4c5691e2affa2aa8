"""An Optimization as plain data, so that checkpoints load with `weights_only=True`."""

import dataclasses
import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from toolkit.checkpoint.allowlist import Allowed, check_allowed, check_imported, takes_text
from toolkit.errors import BadValue
from toolkit.optimization import Optimization
from toolkit.rules import Rule
from toolkit.schedules import Schedule
from toolkit.support.lightning_arguments import goes_through_a_parser, without_parser_marks
from toolkit.support.omegaconf import type_of, unpacked

_BUILT = (Optimization, Rule, Schedule)
_MATCHES = ("match", "parameters")
_CALLED = (Optimizer, LRScheduler)
_NAMED = (*_CALLED, nn.Module)
# What the settings of an Optimization may name, in the form that a LightningCLI stores.
ALLOWLIST = {
    "optimization": Allowed((Optimization,)),
    "rules": Allowed((Rule,)),
    **dict.fromkeys(
        _MATCHES,
        Allowed((nn.Module,), ("torch.nn.", "timm.layers.", "timm.models.", "torchvision.")),
    ),
    **dict.fromkeys(("optimizer", "optimizer_class", "wrapper"), Allowed((Optimizer,))),
    **dict.fromkeys(("schedule", "weight_decay_schedule"), Allowed((Schedule, LRScheduler))),
}
ADVICE = "import a class of your own first, or pass that setting to load_from_checkpoint"


def check_arguments(kind: type, arguments: Mapping[str, Any], name: str) -> None:
    """Check the arguments that a LightningCLI stored. Our plain form imports nothing."""
    if goes_through_a_parser(arguments):
        ours = {key: value for key, value in arguments.items() if _is_an_optimization(key, value)}
        check_allowed(ours, ALLOWLIST, name, ADVICE)
        others = without_parser_marks(dict(arguments))
        for key in others.keys() - ours.keys():
            if not takes_text(kind, key):
                check_imported(others[key], key, name, ADVICE)


def _is_an_optimization(key: Any, value: Any) -> bool:
    if isinstance(value, list | tuple) and any(_is_an_optimization("", item) for item in value):
        return True
    named = str(key).partition(".")[0] == "optimization"
    return named or (isinstance(value, dict) and {"optimizer", "lr_scaling"} <= value.keys())


def plain_forms(hyperparameters: Mapping[str, Any]) -> dict[str, Any]:
    """The plain forms of the hyperparameters that are our settings, or lists of them."""
    return {name: to_plain(value) for name, value in hyperparameters.items() if _is_ours(value)}


def _is_ours(value: Any) -> bool:
    items = value if type_of(value) in (list, tuple) else [value]
    return len(items) > 0 and all(_is_built(type_of(item)) for item in items)


def _is_built(kind: type) -> bool:
    return issubclass(kind, _BUILT) and dataclasses.is_dataclass(kind)


def is_plain_form(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(map(is_plain_form, value))
    return isinstance(value, dict) and value.keys() == {"instance", "arguments"}


def readable(plain: Any) -> Any:
    """The plain form for a log: classes by their names, and nothing that is unset."""
    match plain:
        case list() | tuple():
            return [readable(item) for item in plain]
        case {"arguments": arguments}:
            name = (plain.get("instance") or plain["partial"]).rpartition(".")[2]
            given = {key: item for key, item in arguments.items() if item not in (None, ())}
            return {"class": name, **_map(readable, given)}
        case {"items": items}:
            return _map(readable, items)
        case dict():
            return readable(next(iter(plain.values())))
    return plain


def to_plain(value: Any) -> Any:
    value = unpacked(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Tensor) and value.numel() == 1:
        return {"tensor": value.item()}
    if type(value) is dict:
        return {"items": _map(to_plain, value)}
    if type(value) in (list, tuple):
        return type(value)(map(to_plain, value))
    if _is_built(type(value)):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {"instance": _path(type(value)), "arguments": _map(to_plain, fields)}
    if isinstance(value, partial) and not value.args and _is_class(value.func, _CALLED):
        return {"partial": _path(value.func), "arguments": _map(to_plain, value.keywords)}
    if _is_class(value, _NAMED):
        return {"class": _path(value)}
    return {"unsaved": getattr(value, "__qualname__", type(value).__qualname__)}


def from_plain(value: Any) -> Any:
    """Undo `to_plain`. It imports nothing, and builds only settings."""
    match value:
        case list() | tuple():
            return type(value)(map(from_plain, value))
        case {"instance": path, "arguments": arguments} if kind := _find(path, _BUILT):
            return kind(**{key: _in_its_place(key, item) for key, item in arguments.items()})
        case {"partial": path, "arguments": arguments} if kind := _find(path, _CALLED):
            return partial(kind, **_map(from_plain, arguments))
        case {"class": path} if kind := _find(path, _NAMED):
            return kind
        case {"items": dict(items)}:
            return _map(from_plain, items)
        case {"tensor": int(number) | float(number)}:
            return torch.tensor(number)
        case dict():
            return partial(_raise_unrestored, next(iter(value.values()), None))
    return value


def _in_its_place(key: str, plain: Any) -> Any:
    """Restore a value, but not a module's class outside a rule, where it would be called."""
    value = from_plain(plain)
    misplaced = _is_class(value, (nn.Module,)) and key not in _MATCHES
    return partial(_raise_unrestored, _path(value)) if misplaced else value


def _raise_unrestored(name: object, *_: Any) -> None:
    # Only on use: the checkpoint still serves for inference.
    raise BadValue(
        f"the checkpoint could not restore {name}, a function or a class that is not imported. "
        "To train on, pass the Optimization to load_from_checkpoint"
    )


def _map(function: Any, values: dict[str, Any]) -> dict[str, Any]:
    return {key: function(value) for key, value in values.items()}


def _is_class(value: Any, bases: tuple[type, ...]) -> bool:
    return isinstance(value, type) and issubclass(value, bases)


def _path(kind: Any) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _find(path: str, bases: tuple[type, ...]) -> Any:
    module, _, name = path.rpartition(".")
    kind = getattr(sys.modules.get(module), name, None)
    return kind if _is_class(kind, bases) else None
