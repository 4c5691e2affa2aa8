"""Turn the sections that `fit` is given in Python into what a config could say."""

import os
import sys
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from recipes.augment import Augment
from recipes.config.keys import CLASS_SETTINGS, Settings, as_list
from recipes.encoder.backbones import READY_BUILT
from recipes.support.placeholders import placeholder
from toolkit import Schedule
from toolkit.errors import BadValue

# Settings that may be objects, and what stands in the config for them.
_TRAINER_OBJECTS = dict.fromkeys(("callbacks", "logger", "plugins", "profiler")) | dict.fromkeys(
    ("strategy", "accelerator"), "auto"
)


def separate(sections: Mapping[str, Any]) -> tuple[Settings, dict[str, Any]]:
    """Separate the settings from the objects that no config can hold, which go by dotted keys."""
    settings, objects = dict(sections), {}
    if isinstance(model := settings.get("model"), Mapping):
        arguments = {**model, **model.get("init_args", {}), "init_args": {}}
        if isinstance(backbone := arguments.get("backbone"), nn.Module):
            objects["model.backbone"] = backbone
            # What the config says of its own backbone goes with that.
            settings["model"] = READY_BUILT | arguments | {"backbone": placeholder(backbone)}
    if isinstance(data := settings.get("data"), Mapping):
        roots = {key: data.get(key) for key in ("root", "val_root")}
        given = {k: v for k, v in roots.items() if not isinstance(v, str | os.PathLike | None)}
        objects |= {f"data.{key}": value for key, value in given.items()}
        settings["data"] = {**data, **{key: placeholder(value) for key, value in given.items()}}
        if any(callable(one) and type(one) is not Augment for one in as_list(data.get("views"))):
            objects["data.views"], settings["data"]["views"] = data["views"], None
    elif not isinstance(data, str | type | None):  # a DataModule or loaders
        objects["data"] = settings.pop("data")
    if isinstance(trainer := settings.get("trainer"), Mapping):
        given = {k: v for k, v in trainer.items() if k in _TRAINER_OBJECTS and _holds_an_object(v)}
        objects |= {f"trainer.{key}": value for key, value in given.items()}
        settings["trainer"] = {**trainer, **{key: _TRAINER_OBJECTS[key] for key in given}}
    return {key: _as_setting(value, key) for key, value in settings.items()}, objects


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
    if isinstance(value, type) and key.rpartition(".")[2] in CLASS_SETTINGS[2:]:
        return _whole_class(value, {}, key)
    return _import_path(value, key)


def _whole_class(kind: type, arguments: Mapping[str, Any], key: str) -> Settings:
    """A class that takes none of the arguments that an earlier config has given."""
    spec = {"class_path": _import_path(kind, key), "prior_init_args": "discard"}
    return spec | {"init_args": _as_setting(arguments, key)}


def _import_path(value: Any, key: str) -> str:
    module, name = getattr(value, "__module__", ""), getattr(value, "__name__", "")
    if getattr(sys.modules.get(module), name, None) is not value:
        raise BadValue(
            f"{key} is a {name or type(value).__name__}, which a run's config cannot hold. Give "
            "plain values, a top-level class or function, or a partial of a class; or train "
            "under a Trainer of your own"
        )
    return f"{module}.{name}"
