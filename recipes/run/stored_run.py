"""What a checkpoint says about the run that wrote it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import yaml
from lightning.pytorch import Callback
from lightning.pytorch.loggers import Logger
from lightning.pytorch.strategies import Strategy
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from recipes import encoder
from recipes.encoder.backbones import Architecture
from recipes.run.catalogue import EDITION
from toolkit import Schedule
from toolkit.support.lightning_internals import epochs_done

STATE_KEY = "RunFolder"  # among the checkpoint's callbacks
# A checkpoint is data. Settings that come from one may name only these kinds, from these packages.
_KINDS = (nn.Module, Optimizer, LRScheduler, Schedule, Callback, Logger, Strategy)
_PACKAGES = ("recipes", "toolkit", "torch.nn", "torch.optim", "timm.optim", "lightning.pytorch")
_PLAIN_TEXT = (
    *("backbone", "pretrained", "default_root_dir", "ckpt_path", "max_time"),
    *("dirpath", "filename", "monitor", "save_dir", "name", "version"),
)


@dataclass(frozen=True)
class StoredRun:
    path: Path
    step: int
    epochs: int  # that are done
    architecture: Architecture
    state: dict[str, Any]  # of RunRecord; empty if the run was assembled in Python

    @classmethod
    def read(cls, path: Path) -> Self:
        checkpoint = encoder.read_checkpoint(path)
        if "optimizer_states" not in checkpoint:
            raise ValueError(f"{path} holds only weights: start from them with model.pretrained")
        return cls(
            path,
            checkpoint["global_step"],
            epochs_done(checkpoint),
            Architecture(**checkpoint[encoder.KEY]["architecture"]),
            checkpoint["callbacks"].get(STATE_KEY, {}),
        )

    @property
    def settings(self) -> dict[str, Any]:
        return yaml.safe_load(self.state.get("config", "{}"))

    @property
    def edition(self) -> int:
        """That of the packaged configs with which the run began."""
        return self.state.get("edition", 1) if self.state else EDITION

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

    def harmless_settings(self) -> dict[str, Any]:
        """The stored settings, for a run that has no config to go by."""
        if not (settings := self.settings):
            raise ValueError(f"{self.path} was not written by `layerwise fit`: give its --config")
        for key, text in _strings({k: v for k, v in settings.items() if k != "data"}):
            if not _is_harmless(key, text):
                raise ValueError(
                    f"the settings in {self.path} name {text[:80]!r}, and a checkpoint may not "
                    "bring in code: give the run's config with --config"
                )
        if any(key == "class_path" for key, _ in _strings(settings.get("data"))):
            raise ValueError(f"the data settings in {self.path} name a class")
        return settings


def _strings(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from _strings(item, str(name))
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item, key)


def _is_harmless(key: str, text: str) -> bool:
    if key in _PLAIN_TEXT or re.fullmatch(r"[\w,-]*|[\d:.]*", text):
        return True
    module, _, name = text.rpartition(".")
    if any(f"{module}.".startswith(f"{package}.") for package in _PACKAGES) and "__" not in text:
        try:
            kind = getattr(import_module(module), name, None)
        except ImportError:
            return False
        return isinstance(kind, type) and issubclass(kind, _KINDS)
    # A rule's pattern, which the parser first tries to import.
    top = text.partition(".")[0]
    is_pattern = key == "match" and re.fullmatch(r"[\w.*?\[\]!-]+", text)
    return bool(is_pattern) and not (top.isidentifier() and find_spec(top))
