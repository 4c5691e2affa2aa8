"""From parsed settings to the objects that they name."""

import json
from contextlib import suppress
from functools import partial
from typing import Any

import yaml
from jsonargparse import ArgumentParser, Namespace

from recipes.data import ImageData
from recipes.methods import Method
from recipes.methods.opening import backbone_settings
from recipes.run.failures import as_refusal
from recipes.run.stored_run import StoredRun
from toolkit.support.lightning_arguments import as_parsed_arguments


def instantiate(parser: ArgumentParser, config: Namespace, objects: dict[str, Any]) -> Namespace:
    """`model` comes back as a function that builds the method. `objects` were given in Python."""
    builder = _Builder(objects)
    try:
        return parser.instantiate(config, instantiators=[(builder, object, True)])
    except Exception as error:
        failure = builder.failure or error
        raise failure from failure.__cause__


class _Builder:
    """The parser would bury a constructor's error in one of its own, so this keeps the first."""

    def __init__(self, objects: dict[str, Any]) -> None:
        self.datasets = {
            key.removeprefix("data."): value
            for key, value in objects.items()
            if key.startswith("data.")
        }
        self.failure: Exception | None = None

    def __call__(self, kind: type, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(kind, type) and issubclass(kind, Method):
            return partial(kind, *args, **kwargs)
        if kind is ImageData:
            kwargs |= self.datasets
        try:
            return kind(*args, **kwargs)
        except Exception as error:
            refusal = as_refusal(error, "lightning", "torch", "timm", about=f"{kind.__name__}: ")
            self.failure = self.failure or refusal or error
            if refusal:
                raise refusal from error
            raise


def name_own_backbone(model: Namespace) -> None:
    """As a name with `backbone_args`, a checkpoint can say how to build it again."""
    spec = model.get("backbone")
    if not isinstance(spec, Namespace) or model.get("backbone_args"):
        return
    arguments = spec.get("init_args", Namespace()).as_dict() | spec.get("dict_kwargs", {})
    with suppress(TypeError):
        if "class_path" not in json.dumps(arguments):
            model["backbone"], model["backbone_args"] = spec.class_path, arguments


def take_stored_backbone(model: Namespace, stored: StoredRun) -> None:
    """In place of the pretrained weights, which may be gone and are not needed."""
    settings = stored.architecture.as_settings()
    if stored.architecture.is_own and model.get("backbone"):
        settings = {"pretrained": False}
    else:
        settings |= backbone_settings(settings, str(stored.path), {})
    for key, value in settings.items():
        model[key] = value


def note_settings(model: Method, parser: ArgumentParser, config: Namespace) -> None:
    """For its checkpoints and the loggers."""
    settings = yaml.safe_load(parser.dump(config, skip_link_targets=False, skip_none=False))
    spec = settings["model"]
    arguments = spec.get("init_args", {}) | spec.get("dict_kwargs", {})
    model.hparams.clear()
    model.hparams.update(as_parsed_arguments(spec["class_path"], arguments))
    del settings["trainer"]["logger"]  # which may hold a password
    model.run_settings = settings
