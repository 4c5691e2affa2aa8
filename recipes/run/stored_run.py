"""What a checkpoint says about the run that wrote it."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from lightning.pytorch import Callback
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import CheckpointIO, ClusterEnvironment, LayerSync, Precision
from lightning.pytorch.profilers import Profiler
from lightning.pytorch.strategies import Strategy

from recipes.augment import Augment
from recipes.data import ImageData
from recipes.encoder.backbones import Architecture
from recipes.encoder.stored import StoredEncoder, check_weights, read_checkpoint, reading
from recipes.inputs import Inputs
from recipes.limits import ModelBudget
from recipes.methods import Method
from recipes.methods.opening import BACKBONE_SETTINGS, backbone_settings, places_of_a_teacher
from recipes.run.catalogue import EDITION
from recipes.run.yaml_text import parse_config
from toolkit.errors import BadValue
from toolkit.optimization.serialization import SLOTS
from toolkit.support.lightning_internals import epochs_done
from toolkit.support.stored_settings import Slot, vet

STATE_KEY = "RunFolder"  # among the checkpoint's callbacks
DATA_PLACES = ("root", "val_root", "download_dir", "labels", "cache_dir")
_COLUMNS = ("image_column", "label_column")

_LIGHTNING = ("lightning.",)
_PLUGINS = (CheckpointIO, ClusterEnvironment, LayerSync, Precision)
_LOCAL_LOGGERS = ("lightning.pytorch.loggers.csv_logs", "lightning.pytorch.loggers.tensorboard")
_SLOTS = SLOTS | {
    "model": Slot((Method,)),
    "views": Slot((Augment,)),
    "callbacks": Slot((Callback,), (*_LIGHTNING, "toolkit.callbacks.")),
    "logger": Slot((Logger,), _LOCAL_LOGGERS),
    "strategy": Slot((Strategy,), _LIGHTNING),
    "accelerator": Slot((Accelerator,), _LIGHTNING),
    "profiler": Slot((Profiler,), _LIGHTNING),
    "plugins": Slot(_PLUGINS, _LIGHTNING),
}


@dataclass(frozen=True)
class StoredRun:
    path: Path
    step: int
    epochs: int  # that are done
    architecture: Architecture
    inputs: Inputs
    data_state: dict[str, Any]
    budget: ModelBudget
    state: dict[str, Any]  # of RunRecord; empty if the run had a Trainer of the user's own
    settings: dict[str, Any]  # as stored: to compare with, and to use only once they are vetted

    @classmethod
    def read(cls, path: Path) -> Self:
        checkpoint, name = read_checkpoint(path), str(path)
        if "optimizer_states" not in checkpoint:
            raise BadValue(f"{path} holds only weights: start from them with model.pretrained")
        encoder = StoredEncoder.from_whole_checkpoint(checkpoint, name)
        with reading(name):
            for state in checkpoint["optimizer_states"][0]["state"].values():
                check_weights(state, name)
            state = checkpoint["callbacks"].get(STATE_KEY, {})
            return cls(
                path,
                int(checkpoint["global_step"]),
                int(epochs_done(checkpoint)),
                encoder.architecture,
                encoder.inputs,
                copy.deepcopy(dict(checkpoint.get(ImageData.__qualname__, {}))),  # not mapped
                ModelBudget.of_weights(checkpoint["state_dict"], name),
                state,
                parse_config(state.get("config", "{}"), f"the config in {path}"),
            )

    @property
    def edition(self) -> int:
        """That of the packaged configs with which the run began."""
        return min(max(self.state.get("edition", 1), 1), EDITION) if self.state else EDITION

    @property
    def precision(self) -> str | int:
        """What the run trained in, whether it was set or chosen for the machine."""
        setting = self.settings.get("trainer", {}).get("precision")
        return self.state.get("precision") or setting or "32-true"

    @property
    def working_dir(self) -> Path:
        """Where the run's relative paths start."""
        if "working_dir" in self.state or not self.state:
            return Path(self.state.get("working_dir", "."))
        runs = Path(self.state["earlier"][-1][0]).parent  # all that 0.1.0 stored
        root = Path(self.settings["trainer"]["default_root_dir"] or ".")
        return Path(*runs.parts[: len(runs.parts) - len(root.parts)])

    def has_reached(self, max_steps: int, max_epochs: int | None) -> bool:
        return 0 <= max_steps <= self.step or 0 <= (max_epochs or -1) <= self.epochs


def vetted(settings: dict[str, Any], source: Path, resumes: bool) -> dict[str, Any]:
    """A run's settings that the user has not named with --config, and which so are only data.

    The only places that they may name are those of the images, their labels and their cache, a
    teacher and its cache, and the folder for new runs.
    """
    settings = copy.deepcopy(settings) | {"ckpt_path": None, "run_dir": None}
    rest, name = copy.deepcopy(settings), str(source)
    advice = "if you trust them, give the run's config.yaml with --config"
    with reading(name):
        for section, keys in (("data", DATA_PLACES + _COLUMNS), ("trainer", ["default_root_dir"])):
            for key in keys:
                if isinstance(rest.get(section, {}).get(key), str):
                    del rest[section][key]
        model, others = (s["model"].get("init_args", s["model"]) for s in (settings, rest))
        pretrained = model.get("pretrained")
        for key in (*BACKBONE_SETTINGS, *places_of_a_teacher(others)):
            others.pop(key, None)
        vet(rest, _SLOTS, name, advice)
        if hidden := set(BACKBONE_SETTINGS) & set(settings["model"].get("dict_kwargs", {})):
            raise BadValue(f"{source} has {min(hidden)} among its dict_kwargs: {advice}")
        if pretrained and not resumes:
            raise BadValue(f"{source} names pretrained weights, and no checkpoint yet: {advice}")
        # On resuming, the checkpoint's weights take the place of any pretrained ones.
        model |= backbone_settings(model, name, {}) | {"pretrained": pretrained or False}
    return settings
