"""What a checkpoint says about the run that wrote it, and the settings that continue that run."""

import warnings
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import Any, Self

from lightning.pytorch import Callback
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import CheckpointIO, ClusterEnvironment, LayerSync, Precision
from lightning.pytorch.profilers import Profiler
from lightning.pytorch.strategies import Strategy

from recipes.augment import Augment
from recipes.config.merge import PLAIN_DICTS, Settings, as_list, merge
from recipes.config.parse import find_class, model_arguments
from recipes.config.request import Request
from recipes.encoder.budget import ModelBudget
from recipes.encoder.kind import is_transformer, starts_as_transformer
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
from toolkit.checkpoint.allowlist import Allowed, check_allowed
from toolkit.checkpoint.load import CheckedCheckpoint, load_checkpoint
from toolkit.checkpoint.serialization import ALLOWLIST
from toolkit.errors import BadValue, MissingFile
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
    """What `fit` adds to a checkpoint. The defaults are for one from the user's own Trainer."""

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
    encoder: dict[str, Any]
    budget: ModelBudget
    has_transformer: bool
    state: RunState
    settings: Settings  # as stored: to compare with, and to use only once they are checked

    @classmethod
    def read(cls, path: Path) -> tuple[Self, CheckedCheckpoint]:
        """Also returns the checkpoint, so that the Trainer need not load it again."""
        checkpoint, name = CheckedCheckpoint(load_checkpoint(path, mmap=False)), str(path)
        prepare_checkpoint(checkpoint, name)
        if "optimizer_states" not in checkpoint:
            raise BadValue(f"{path} holds only weights: start from them with model.pretrained")
        with reading(name):
            state = RunState(**checkpoint["callbacks"].get(STATE_KEY, {}))
            position = int(checkpoint["global_step"]), int(epochs_done(checkpoint))
            weights = checkpoint["state_dict"]
            backbone = weights_below("backbone.", weights)
            model = ModelBudget.of_weights(weights, name), is_transformer(backbone)
            settings = parse_config(state.config, f"the config in {path}")
            return cls(path, *position, checkpoint[KEY], *model, state, settings), checkpoint

    def has_reached(self, max_steps: int, max_epochs: int | None) -> bool:
        return 0 <= max_steps <= self.step or 0 <= (max_epochs or -1) <= self.epochs

    def backbone_in_place_of_pretrained(self, names_backbone: bool) -> Settings:
        """A method's arguments. The pretrained weights may be gone, and are not needed."""
        architecture = stored_architecture(self.encoder["architecture"], str(self.path))
        if architecture.is_own and names_backbone:
            return {"pretrained": False}
        settings = architecture.as_settings()
        return settings | backbone_settings(settings, str(self.path), {})


def merged_settings(request: Request, stored: StoredRun | None) -> Settings:
    """The stored run's, with the request's on top.

    A packaged config is not laid over the run that began with it: a release may have changed it.
    """
    if request.depends_on_backbone:
        is_one = stored.has_transformer if stored else _has_transformer(request)
        request = replace(request, has_transformer=is_one)
    folder = stored.path.parent if stored else request.path("run_dir")
    if folder and (folder / CONFIG).is_file() and not request.configs:
        source, found = folder / CONFIG, read_migrated_config(folder / CONFIG)
    elif stored and stored.settings:
        source, found = stored.path, _with_its_secrets(stored)
    elif stored and not (request.configs or "model" in request.merged()):
        raise BadValue(f"{stored.path} was not written by `layerwise fit`: give its --config")
    else:
        return request.merged()
    if stored and (others := set(request.packaged_configs) - set(stored.state.packaged_configs)):
        raise BadValue(
            f"the run in {stored.path} did not begin with the config {min(others)}. To continue "
            "it, leave the config out; for a new run, give the checkpoint as model.pretrained"
        )
    with reading(str(source)):
        base = merge({}, found) | {"ckpt_path": None, "run_dir": None}
        if stored:
            _anchor_paths(base, Path(stored.state.working_dir).resolve())
        settings = reduce(merge, request.layers(packaged=False), base)
        _check_none_withheld(settings, request, str(source))
        _check_inherited(settings, request.merged(packaged=False), str(source), stored is not None)
    return settings


def _with_its_secrets(stored: StoredRun) -> Settings:
    """A checkpoint's settings, from the `config.yaml` beside it if that is the same run's."""
    file = stored.path.with_name(CONFIG)
    whole = read_migrated_config(file) if is_a_runs_config(file) else {}
    return whole if without_secrets(whole) == stored.settings else stored.settings


def _check_none_withheld(settings: Settings, request: Request, name: str) -> None:
    """Leave out a logger whose settings were withheld. Any other such setting is an error."""
    trainer = settings.get("trainer") or {}
    loggers = as_list(trainer.get("logger"))
    if len(kept := [one for one in loggers if WITHHELD not in str(one)]) < len(loggers):
        trainer["logger"] = kept or None
        if "trainer.logger" not in request.objects:
            why = f"{name} does not keep its settings, which may be secret"
            warnings.warn(f"this run goes on without a logger, as {why}", stacklevel=1)
    for section in ("model", "data", "trainer"):
        for key, value in (settings.get(section) or {}).items():
            if WITHHELD in str(value):
                raise BadValue(
                    f"{name} does not keep the texts in {section}.{key}, which may be secret: give "
                    "that setting again, or the run's config.yaml with --config"
                )


def _has_transformer(request: Request) -> bool:
    try:
        return starts_as_transformer(
            model_arguments(request.merged()) | request.objects_in("model")
        )
    except MissingFile as error:
        if not request.prints_config:  # which may come before the run that makes the model
            raise
        warnings.warn(f"{error}. A transformer would get other settings", stacklevel=1)
        return False


def _anchor_paths(settings: Settings, started_in: Path) -> None:
    """So that they hold in any directory."""
    if started_in == Path.cwd():
        return
    data, model = settings.get("data") or {}, settings["model"]
    for section, keys in ((data, _DATA_PATHS), (model, teacher_paths(model))):
        for key in keys:
            if isinstance(section.get(key), str):
                path = started_in / section[key]
                section[key] = str(path) if path.exists() or shard_files(path) else section[key]


def _check_inherited(settings: Settings, given: Settings, name: str, resumes: bool) -> None:
    """Settings that the user has not given now are only data, and may bring in no code.

    The only paths that they may name are those of the images, their labels and their cache, a
    teacher and its cache, and the folder for new runs.
    """
    inherited = _without(settings, given)
    for section, keys in (("data", _DATA_PATHS + _COLUMNS), ("trainer", ("default_root_dir",))):
        for key in keys:
            if isinstance(inherited.get(section, {}).get(key), str):
                del inherited[section][key]
    model, others = settings["model"], inherited.get("model", {})
    pretrained = others.get("pretrained")
    for key in (*BACKBONE_SETTINGS, *teacher_paths(model)):
        others.pop(key, None)
    check_allowed(inherited, _ALLOWLIST, name, _ADVICE)
    if hidden := set(BACKBONE_SETTINGS) & set(others.get("dict_kwargs", {})):
        raise BadValue(f"{name} has {min(hidden)} among its dict_kwargs: {_ADVICE}")
    if pretrained and not resumes:
        raise BadValue(f"{name} names pretrained weights, and no checkpoint yet: {_ADVICE}")
    trusted = {key: value for key, value in given.get("model", {}).items() if value == model[key]}
    if not isinstance(trusted.get("backbone"), dict):
        safe = backbone_settings(model, name, trusted)
        model |= {key: safe[key] for key in safe.keys() - trusted.keys() - {"pretrained"}}


def _without(settings: Settings, given: Settings) -> Settings:
    rest: Settings = {}
    for key, value in settings.items():
        other = given.get(key)
        if isinstance(value, dict) and key not in PLAIN_DICTS:
            if (inner := _without(value, other if isinstance(other, dict) else {})) or not other:
                rest[key] = inner
        elif key in given and isinstance(value, list):
            rest[key] = [item for item in value if item not in as_list(other)]
        elif key not in given or value != other:
            rest[key] = value
    if rest and "class_path" in given:  # which says what its arguments may be
        find_class(given["class_path"])
        rest["class_path"] = settings["class_path"]
    return rest
