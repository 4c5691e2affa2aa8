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
_OPTIMIZATION_FLAGS = ("--model.optimization", "--model.init_args.optimization")


def prepare(arguments: Sequence[str]) -> tuple[list[str], str]:
    """The arguments, and a name for the run."""
    ours = ("--config=", "--ckpt_path=", *_OPTIMIZATION_FLAGS)
    words = [
        part
        for word in arguments
        for part in (word.split("=", 1) if word.startswith(ours) else [word])
    ]
    if "--ckpt_path" in words[:-1] and not set(_CONFIG_FLAGS) & set(words):
        checkpoint = Path(words[words.index("--ckpt_path") + 1])
        words = ["--config", str(checkpoint.with_name("config.yaml")), *words]

    prepared: list[str] = []
    names = []
    for flag, word in zip(["", *words], words, strict=False):
        if flag in _CONFIG_FLAGS:
            path = find_config(word)
            names.append(path.stem)
            word = json.dumps(_spell_out(_read(path)), ensure_ascii=False, default=str)
        elif flag.startswith(_OPTIMIZATION_FLAGS) and _needs_nesting(flag, word):
            prepared[-1], word = "--model", json.dumps(_spell_out(_nested(flag, word)))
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


def _needs_nesting(flag: str, text: str) -> bool:
    # In a dotted option this deep, jsonargparse turns null into the text "None".
    return "null" in text or "{" in text or flag.removesuffix(".class_path").endswith(".optimizer")


def _nested(flag: str, text: str) -> Any:
    """--model.a.b 1 as {a: {b: 1}}."""
    try:
        value = get_loader("yaml")(text)
    except yaml.YAMLError as error:
        raise ValueError(f"{flag} {text} is not valid YAML: {error}") from error
    for key in reversed(flag.split(".")[1:]):
        value = {key: value}
    return value


def _spell_out(value: Any, names_optimizer: bool = False) -> Any:
    if isinstance(value, dict):
        if not isinstance(value.get("class_path", ""), str):
            raise ValueError(f"class_path must name a class, but it is {value['class_path']!r}")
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
