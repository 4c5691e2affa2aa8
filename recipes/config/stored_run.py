"""A checkpoint's record of the run that wrote it, and the settings that continue that run."""

import warnings
from copy import deepcopy
from dataclasses import dataclass, field
from inspect import signature
from pathlib import Path
from typing import Any, Self

from lightning.pytorch import Callback, LightningDataModule
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import CheckpointIO, ClusterEnvironment, LayerSync, Precision
from lightning.pytorch.profilers import Profiler
from lightning.pytorch.strategies import Strategy

from recipes.augment import Augment
from recipes.config.arguments import Arguments
from recipes.config.keys import Settings, arguments_of, as_list, last_name, leaves, without
from recipes.config.spelling import find_class, spelt_out
from recipes.data import ImageData
from recipes.encoder.budget import ModelBudget
from recipes.encoder.kind import is_transformer
from recipes.encoder.stored import (
    KEY,
    prepare_checkpoint,
    reading,
    stored_architecture,
    weights_below,
)
from recipes.methods import Method
from recipes.methods.base.stored_settings import BACKBONE_SETTINGS, backbone_settings, teacher_paths
from recipes.migrate.configs import is_a_runs_config, read_migrated_config
from recipes.support.paths import CONFIG, shard_files
from recipes.support.secrets import WITHHELD, without_secrets
from recipes.support.yaml_text import parse_config
from toolkit.checkpoint.allowlist import Allowed, check_allowed, takes_text
from toolkit.checkpoint.load import CheckedCheckpoint, load_checkpoint
from toolkit.checkpoint.serialization import ALLOWLIST
from toolkit.errors import BadValue
from toolkit.support.lightning_internals import epochs_done

STATE_KEY = "RunFolder"  # among the checkpoint's callbacks
_DATA_PATHS = ("root", "val_root", "download_dir", "labels", "cache_dir")
_ADVICE = "if you trust them, give the run's config.yaml with --config"
_COLUMNS = ("image_column", "label_column", "split_column", "group_column")

_LIGHTNING = ("lightning.",)
_PLUGINS = (CheckpointIO, ClusterEnvironment, LayerSync, Precision)
_LOCAL_LOGGERS = ("lightning.pytorch.loggers.csv_logs", "lightning.pytorch.loggers.tensorboard")
_ALLOWLIST = ALLOWLIST | {
    "model": Allowed((Method,)),
    "data": Allowed((LightningDataModule,), ("recipes.",)),
    "views": Allowed((Augment,)),
    "callbacks": Allowed((Callback,), (*_LIGHTNING, "toolkit.callbacks.")),
    "logger": Allowed((Logger,), _LOCAL_LOGGERS),
    "strategy": Allowed((Strategy,), _LIGHTNING),
    "accelerator": Allowed((Accelerator,), _LIGHTNING),
    "profiler": Allowed((Profiler,), _LIGHTNING),
    "plugins": Allowed(_PLUGINS, _LIGHTNING),
}


@dataclass(frozen=True)
class RunState:
    """The state that `fit` adds to a checkpoint. The defaults suit one from another Trainer."""

    config: str = "{}"
    packaged_configs: list[str] = field(default_factory=list)  # that it began with
    objects: list[str] = field(default_factory=list)  # settings given in Python, not in `config`
    id: str = ""  # the same through every resume
    precision: Any = "32-true"  # whether it was set, or chosen for the machine
    working_dir: str = "."  # where relative paths start
    baselines: dict[str, float] = field(default_factory=dict)
    earlier: list[tuple[str, int]] = field(default_factory=list)  # its folders, up to which step


@dataclass(frozen=True)
class StoredRun:
    path: Path
    step: int
    epochs: int  # that are done
    samples: float
    encoder: dict[str, Any]
    budget: ModelBudget
    has_transformer: bool
    state: RunState
    settings: Settings  # as stored: to compare with, and to use only once they are checked

    @classmethod
    def read(cls, path: Path, resumes: bool) -> tuple[Self, CheckedCheckpoint]:
        """Read a checkpoint, and return that too, so that the Trainer need not load it again."""
        checkpoint, name = CheckedCheckpoint(load_checkpoint(path, mmap=False)), str(path)
        prepare_checkpoint(checkpoint, name)
        if resumes and "optimizer_states" not in checkpoint:
            raise BadValue(f"{path} holds only weights: start from them with model.pretrained")
        with reading(name):
            state = RunState(**checkpoint.get("callbacks", {}).get(STATE_KEY, {}))
            step, epochs = int(checkpoint["global_step"]), int(epochs_done(checkpoint))
            position = step, epochs, _samples(checkpoint)
            weights = checkpoint["state_dict"]
            backbone = weights_below("backbone.", weights)
            model = ModelBudget.of_weights(weights, name), is_transformer(backbone)
            settings = parse_config(state.config, f"the config in {path}")
            return cls(path, *position, checkpoint[KEY], *model, state, settings), checkpoint

    def has_reached(self, max_steps: int, max_epochs: int | None, samples: float | None) -> bool:
        if samples and self.samples >= samples:
            return True
        return 0 <= max_steps <= self.step or 0 <= (max_epochs or -1) <= self.epochs

    def backbone_in_place_of_pretrained(self, names_backbone: bool) -> Settings:
        """Arguments that build the backbone without its pretrained weights, which may be gone."""
        architecture = stored_architecture(self.encoder["architecture"], str(self.path))
        if architecture.is_own and names_backbone:
            return {"pretrained": False}
        settings = architecture.as_settings()
        return settings | backbone_settings(settings, str(self.path), {})


def _samples(checkpoint: CheckedCheckpoint) -> float:
    states = (state for state in checkpoint.get("lr_schedulers", ()) if "position" in state)
    return max((float(state["position"]["now"].get("samples", 0)) for state in states), default=0)


def inherited_settings(
    arguments: Arguments, stored: StoredRun | None, folder: Path | None, data_class: type
) -> Settings:
    """The first config of a run that goes on: what it had, but for what the user gives now.

    The parser imports as it reads, so all of it must pass the allowlist.
    """
    folder = stored.path.parent if stored else folder
    if folder and (folder / CONFIG).is_file() and not arguments.configs:
        name, found = str(folder / CONFIG), read_migrated_config(folder / CONFIG)
    elif stored and stored.settings:
        name, found = str(stored.path), _with_its_secrets(stored)
    elif stored and not (arguments.configs or "model.class_path" in arguments.given()):
        raise BadValue(f"{stored.path} was not written by `layerwise fit`: give its --config")
    else:
        return {}
    if stored and (others := set(arguments.packaged_configs) - set(stored.state.packaged_configs)):
        raise BadValue(
            f"the run in {stored.path} did not begin with the config {min(others)}. To continue "
            "it, leave the config out; for a new run, give the checkpoint as model.pretrained"
        )
    for key in ("data", "data.views"):
        if stored and key in stored.state.objects and key not in arguments.objects:
            raise BadValue(f"this run's {key} was an object in Python: give it to `fit` again")
    layers = arguments.layers(
        packaged=False, has_transformer=bool(stored and stored.has_transformer)
    )
    given = [leaf for layer in layers for leaf in leaves(layer.settings)]
    with reading(name):
        settings = _not_given(spelt_out(found), given)
        if stored:
            _anchor_paths(settings, Path(stored.state.working_dir).resolve())
        _check_none_withheld(settings, "trainer.logger" in arguments.objects, name)
        _check_is_data(settings, dict(given), name, stored is not None, data_class)
    return settings


def _not_given(settings: Settings, given: list[tuple[str, Any]]) -> Settings:
    """The settings without those that the user replaces, or appends once more."""
    keys = {key for key, _ in given if not key.endswith(".class_path")}
    if isinstance(dict(given).get("model.backbone"), dict):  # which has its own arguments
        keys.add("model.backbone_args")
    settings = without(settings, {*keys, "ckpt_path", "run_dir"})
    lists = dict(leaves(settings))
    for key, value in given:
        if key.endswith("+") and isinstance(items := lists.get(key[:-1]), list):
            for appended in as_list(value):
                alike = [
                    item for item in items if _outline(appended).items() <= _outline(item).items()
                ]
                items[:] = [item for item in items if not alike or item is not alike[-1]]
    return settings


def _outline(item: Any) -> Settings:
    """An item's settings, as they compare whether it was typed or stored."""
    found = leaves({"model": item})
    return {k: last_name(v) if k.endswith("class_path") else v for k, v in found}


def _with_its_secrets(stored: StoredRun) -> Settings:
    """A checkpoint's settings, from the `config.yaml` beside it if that is the same run's."""
    file = stored.path.with_name(CONFIG)
    whole = read_migrated_config(file) if is_a_runs_config(file) else {}
    return whole if without_secrets(whole) == stored.settings else stored.settings


def _check_none_withheld(settings: Settings, has_logger: bool, name: str) -> None:
    """Leave out a logger whose settings were withheld. Any other such setting is an error."""
    trainer = settings.get("trainer") or {}
    loggers = as_list(trainer.get("logger"))
    if len(kept := [one for one in loggers if WITHHELD not in str(one)]) < len(loggers):
        trainer["logger"] = kept or None
        if not has_logger:
            why = f"{name} does not keep its settings, which may be secret"
            warnings.warn(f"this run goes on without a logger, as {why}", stacklevel=1)
    for section in ("model", "data", "trainer"):
        for key, value in arguments_of(settings.get(section)).items():
            if WITHHELD in str(value):
                raise BadValue(
                    f"{name} does not keep the texts in {section}.{key}, which may be secret: give "
                    "that setting again, or the run's config.yaml with --config"
                )


def _anchor_paths(settings: Settings, started_in: Path) -> None:
    """Make the relative paths hold in any working directory."""
    if started_in == Path.cwd():
        return
    data, model = arguments_of(settings.get("data")), arguments_of(settings["model"])
    for section, keys in ((data, _DATA_PATHS), (model, teacher_paths(model))):
        for key in keys:
            if isinstance(section.get(key), str):
                path = started_in / section[key]
                section[key] = str(path) if path.exists() or shard_files(path) else section[key]


def _check_is_data(
    settings: Settings, given: Settings, name: str, resumes: bool, data_class: type
) -> None:
    """Refuse stored settings that would bring in code, but for classes that the user names now.

    The only paths that they may name are those of the data and its cache, a teacher and its cache,
    and the folder for new runs.
    """
    named = {key: find_class(path) for key, path in given.items() if key.endswith(".class_path")}
    kind = named.get("data.class_path") or data_class
    allowlist = _ALLOWLIST | {"data": Allowed((kind, ImageData))}
    if "data.class_path" not in named and (path := (settings.get("data") or {}).get("class_path")):
        allowlist, kind = _ALLOWLIST, next(iter(_ALLOWLIST["data"].classes(path)), None)
    rest, model = deepcopy(settings), arguments_of(settings["model"])
    exempt = {"data": _harmless(arguments_of(rest.get("data")), kind)}
    exempt["model"] = [*BACKBONE_SETTINGS, *teacher_paths(model)]  # the former are checked below
    if isinstance((rest.get("trainer") or {}).get("default_root_dir"), str):
        exempt["trainer"] = ["default_root_dir"]
    for section, keys in exempt.items():
        for key in keys:
            arguments_of(rest.get(section)).pop(key, None)
    check_allowed(rest, allowlist, name, _ADVICE)
    if hidden := set(BACKBONE_SETTINGS) & set(settings["model"].get("dict_kwargs", {})):
        raise BadValue(f"{name} has {min(hidden)} among its dict_kwargs: {_ADVICE}")
    if model.get("pretrained") and not resumes:
        raise BadValue(f"{name} names pretrained weights, and no checkpoint yet: {_ADVICE}")
    trusted = {key: given[f"model.{key}"] for key in BACKBONE_SETTINGS if f"model.{key}" in given}
    if not isinstance(trusted.get("backbone"), dict):
        safe = backbone_settings(model, name, trusted)
        model |= {key: safe[key] for key in safe.keys() - {"pretrained"}}


def _harmless(arguments: Settings, kind: Any) -> list[str]:
    """The arguments of a DataModule that may be paths: its defaults, and text that stays text."""
    if not (isinstance(kind, type) and issubclass(kind, LightningDataModule)):
        return []
    defaults = {key: one.default for key, one in signature(kind).parameters.items()}
    texts = (*_DATA_PATHS, *_COLUMNS) if issubclass(kind, ImageData) else ()
    return [
        key
        for key, value in arguments.items()
        if isinstance(value, str)
        and (key in texts or takes_text(kind, key) or value == defaults.get(key))
    ]
