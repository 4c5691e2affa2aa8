"""Build a run's parts from its parsed config."""

import json
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from jsonargparse import ArgumentParser, Namespace
from lightning.pytorch import LightningDataModule
from torch.utils.data import Dataset

from recipes.config.keys import Settings
from recipes.config.stored_run import StoredRun
from recipes.data import ImageData
from recipes.encoder.budget import limit_model_size
from recipes.methods import Method
from recipes.process.failures import as_bad_setting
from toolkit.errors import BadValue
from toolkit.support.lightning_arguments import as_parsed_arguments


class _Instantiator:
    """Builds the parser's classes. An optimizer's factory keeps it, so it must be picklable."""

    def __init__(self, data_objects: dict[str, Any]) -> None:
        self.data_objects = data_objects
        self.failure: Exception | None = None  # the parser would bury it in an error of its own

    def __call__(self, kind: type, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(kind, type) and issubclass(kind, Method):
            return partial(kind, *args, **kwargs)
        if isinstance(kind, type) and issubclass(kind, ImageData):
            kwargs |= self.data_objects
        try:
            with as_bad_setting(kind):
                return kind(*args, **kwargs)
        except Exception as error:
            self.failure = self.failure or error
            raise


def instantiate(parser: ArgumentParser, config: Namespace, data_objects: Settings) -> Namespace:
    """Build all parts but the method, which comes as a function for `build_method`."""
    build = _Instantiator(data_objects)
    try:
        return parser.instantiate(config, instantiators=[(build, object, True)])
    except Exception as error:
        failure = build.failure or error
        raise failure from failure.__cause__
    finally:
        build.data_objects = {}  # or each optimizer's factory would keep them


def build_method(
    make: partial, spec: Settings, objects: Settings, stored: StoredRun | None, resumes: bool
) -> Method:
    """Build the method that `spec` describes. A stored run's takes the stored preprocessing."""
    arguments, changes = spec.get("init_args", {}) | spec.get("dict_kwargs", {}), {}
    if "image_size" in make.keywords:
        changes["image_size"] = make.keywords["image_size"] or (
            stored and stored.encoder["image_size"]
        )
    if stored and arguments.get("pretrained"):
        changes |= stored.backbone_in_place_of_pretrained(bool(arguments.get("backbone")))
        changes |= {"network": None} if arguments.get("network") else {}
    with limit_model_size(stored.budget if stored else None):
        model = make(**changes | objects)
    if stored:  # before the data is set up, which then measures nothing
        model.restore(stored.encoder, str(stored.path), resumes)
    model.hparams.clear()
    model.hparams.update(as_parsed_arguments(spec["class_path"], arguments | changes))
    return model


def name_own_backbone(model: Namespace) -> None:
    """Turn a backbone's class into a name with `backbone_args`, which a checkpoint can build."""
    spec = model.get("backbone")
    if isinstance(spec, Namespace) and not model.get("backbone_args"):
        arguments = spec.get("init_args", Namespace()).as_dict() | spec.get("dict_kwargs", {})
        with suppress(TypeError):
            if "class_path" not in json.dumps(arguments):
                model["backbone"], model["backbone_args"] = spec.class_path, arguments


def _is_loader(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, Dataset)


def data_arguments(data: Any) -> dict[str, Any]:
    """The arguments of Trainer.fit for a DataModule, a loader, or a pair of loaders."""
    if isinstance(data, LightningDataModule):
        return {"datamodule": data}
    loaders = data if isinstance(data, tuple | list) else [data]
    if len(loaders) > 2 or not all(_is_loader(loader) for loader in loaders):
        raise BadValue(
            "data must be settings, a LightningDataModule, a loader, or a training and a "
            'validation loader. Give a Dataset as data={"root": dataset}'
        )
    return dict(zip(("train_dataloaders", "val_dataloaders"), loaders, strict=False))
