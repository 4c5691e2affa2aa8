"""Prepare `layerwise fit`'s arguments for the parser: find configs and spell out short names."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import yaml
from jsonargparse import get_loader

from recipes.catalogue import find_config
from toolkit import optim

_CONFIG_FLAGS = ("--config", "-c")


def prepare(arguments: Sequence[str]) -> tuple[list[str], str]:
    """The arguments, and a name for the run."""
    words = [
        part
        for word in arguments
        for part in (
            word.split("=", 1) if word.startswith(("--config=", "--ckpt_path=")) else [word]
        )
    ]
    if "--ckpt_path" in words[:-1] and not set(_CONFIG_FLAGS) & set(words):
        checkpoint = Path(words[words.index("--ckpt_path") + 1])
        words = ["--config", str(checkpoint.with_name("config.yaml")), *words]

    prepared, names = [], []
    for flag, word in zip(["", *words], words, strict=False):
        key, equals, value = word.partition("=") if word.startswith("--") else (flag, "", word)
        if flag in _CONFIG_FLAGS:
            path = find_config(word)
            names.append(path.stem)
            word = json.dumps(_spell_out(_read(path)), ensure_ascii=False, default=str)
        elif key.removesuffix(".class_path").endswith(".optimizer") and value:
            parsed = get_loader("yaml")(value)
            value = json.dumps(_spell_out(parsed, True)) if "{" in value else _class_path(value)
            word = f"{key}={value}" if equals else value
        prepared.append(word)
    return prepared, names[0] if names and names[0] != "config" else "run"


def _read(path: Path) -> Any:
    try:
        config = get_loader("yaml")(path.read_text(encoding="utf-8-sig"))
    except (yaml.YAMLError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} is not valid YAML in UTF-8: {error}") from error
    if not isinstance(config, dict):
        raise ValueError(f"{path} holds no settings")
    return config


def _spell_out(value: Any, names_optimizer: bool = False) -> Any:
    if isinstance(value, dict):
        return {
            key: _spell_out(item, key == "optimizer" or (names_optimizer and key == "class_path"))
            for key, item in value.items()
        }
    return _class_path(value) if names_optimizer and isinstance(value, str) else value


def _class_path(name: str) -> str:
    """torch and timm have optimizers with the same names as ours. Ours win, then torch's."""
    if name.endswith("LARSWrapper"):
        raise ValueError(
            "LARSWrapper goes around an optimizer: give it as model.optimization.wrapper, and the "
            "inner one as model.optimization.optimizer"
        )
    for module in (optim, torch.optim):
        if name in module.__all__:
            return f"{module.__name__}.{name}"
    return name
