"""Turn the sections that `fit` is given in Python into what a config could say."""

import inspect
import os
import sys
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from recipes.encoder.backbones import READY_BUILT, placeholder
from toolkit import Schedule
from toolkit.errors import BadValue

# Settings that may be objects, and what stands in the config for them.
_TRAINER_OBJECTS = dict.fromkeys(("callbacks", "logger", "plugins", "profiler")) | dict.fromkeys(
    ("strategy", "accelerator"), "auto"
)
_NAMES_A_CLASS = ("optimizer", "wrapper", "schedule", "weight_decay_schedule")


class Sections(NamedTuple):
    settings: dict[str, Any]
    objects: dict[str, Any]  # by dotted key; they go past the parser


def split(sections: Mapping[str, Any]) -> Sections:
    settings, objects = dict(sections), {}
    if isinstance(model := settings.get("model"), Mapping):
        arguments = {k: v for k, v in model.items() if k not in ("class_path", "init_args")}
        arguments |= model.get("init_args", {})
        if isinstance(backbone := arguments.get("backbone"), nn.Module):
            objects["model.backbone"] = backbone
            # What the config says of its own backbone goes with that.
            arguments = READY_BUILT | arguments | {"backbone": placeholder(backbone)}
        named = {"class_path": model["class_path"]} if "class_path" in model else {}
        settings["model"] = named | {"init_args": arguments}
    if isinstance(data := settings.get("data"), Mapping):
        roots = {key: data.get(key) for key in ("root", "val_root")}
        given = {k: v for k, v in roots.items() if not isinstance(v, str | os.PathLike | None)}
        objects |= {f"data.{key}": value for key, value in given.items()}
        settings["data"] = {**data, **{key: placeholder(value) for key, value in given.items()}}
    if isinstance(trainer := settings.get("trainer"), Mapping):
        given = {k: v for k, v in trainer.items() if k in _TRAINER_OBJECTS and _holds_an_object(v)}
        objects |= {f"trainer.{key}": value for key, value in given.items()}
        settings["trainer"] = {**trainer, **{key: _TRAINER_OBJECTS[key] for key in given}}
    return Sections({key: _as_setting(value, key) for key, value in settings.items()}, objects)


def _holds_an_object(value: Any) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return not all(isinstance(item, str | bool | Mapping | None) for item in items)


def _as_setting(value: Any, key: str) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, timedelta):
        return {"seconds": round(value.total_seconds())}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {
            name: _as_setting(item, key if name == "init_args" else f"{key}.{name}")
            for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_as_setting(item, key) for item in value]
    if ".backbone_args" in key:
        raise BadValue(f"{key} must be plain data: build the backbone yourself, and give that")
    if is_dataclass(value) and not isinstance(value, type):
        arguments = {
            field.name: getattr(value, field.name) for field in fields(value) if field.init
        }
        if isinstance(value, Schedule):
            return _whole_class(type(value), arguments, key)
        return _as_setting(arguments, key)
    if isinstance(value, partial) and isinstance(value.func, type) and not value.args:
        return _whole_class(value.func, value.keywords, key)
    if isinstance(value, type) and key.rpartition(".")[2] in _NAMES_A_CLASS:
        return _whole_class(value, {}, key)
    return _import_path(value, key)


def _whole_class(kind: type, arguments: Mapping[str, Any], key: str) -> dict[str, Any]:
    """An object says everything itself, so none of the config's arguments carry over."""
    defaults = {
        name: parameter.default
        for name, parameter in list(inspect.signature(kind).parameters.items())[1:]
        if isinstance(parameter.default, bool | int | float | str | tuple | None)
    }
    init_args = _as_setting({**defaults, **arguments}, key)
    return {"class_path": _import_path(kind, key), "init_args": init_args}


def _import_path(value: Any, key: str) -> str:
    module, name = getattr(value, "__module__", ""), getattr(value, "__name__", "")
    if getattr(sys.modules.get(module), name, None) is not value:
        raise BadValue(
            f"{key} is a {name or type(value).__name__}, which a run's config cannot hold. Give "
            "plain values, a top-level class or function, or a partial of a class; or train "
            "under a Trainer of your own"
        )
    return f"{module}.{name}"
