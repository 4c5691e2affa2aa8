"""Prepare `layerwise fit`'s arguments for the parser: find configs and spell out short names."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import yaml
from jsonargparse import get_loader
from lightning.pytorch.utilities import rank_zero_info

from recipes.data.module import BOTH_BATCH_SIZES, DEFAULT_BATCH_SIZE
from recipes.run.catalogue import EDITION, find_config
from recipes.run.run_dir import CHECKPOINT, CONFIG
from recipes.run.stored_run import StoredRun
from toolkit import optim

_CONFIG_FLAGS = ("--config", "-c")
_OPTIMIZATION_FLAGS = ("--model.optimization", "--model.init_args.optimization")
_PER_PROCESS, _GLOBAL = "data.batch_size", "data.global_batch_size"
_READ_HERE = ("config", "ckpt_path", "run_dir", "model", "data", _PER_PROCESS, _GLOBAL)


@dataclass(frozen=True)
class Command:
    arguments: list[str]  # for the parser
    name: str
    run_dir: Path | None
    stored: StoredRun | None  # the run to go on with


def prepare(arguments: Sequence[str]) -> Command:
    ours = (*(f"--{key}=" for key in _READ_HERE), *_OPTIMIZATION_FLAGS)
    words = [
        part
        for word in arguments
        for part in (word.split("=", 1) if word.startswith(ours) else [word])
    ]
    run_dir, named = (_last_path(words, key) for key in ("run_dir", "ckpt_path"))
    continues = run_dir is not None and (run_dir / CHECKPOINT).exists()
    checkpoint = run_dir / CHECKPOINT if run_dir and continues else named
    stored = StoredRun.read(checkpoint) if checkpoint else None

    prepared: list[str] = []
    if not set(_CONFIG_FLAGS) & set(words):
        if named and continues and named.exists():  # the same base as the first time
            prepared = _own_config(StoredRun.read(named))
        elif stored and (named or "--model" not in words):
            prepared = _own_config(stored)
        elif run_dir and (run_dir / CONFIG).is_file() and "--model" not in words:
            prepared = ["--config", _as_argument(_read(run_dir / CONFIG))]
    names = []
    for flag, word in zip(["", *words], words, strict=False):
        if flag in _CONFIG_FLAGS:
            path = find_config(word, stored.edition if stored else EDITION)
            if path != find_config(word):
                rank_zero_info(f"{word} has changed since this run began, which keeps {path}")
            names.append(path.stem)
            word = _as_argument(_read(path))
        elif flag.startswith(_OPTIMIZATION_FLAGS) and _needs_nesting(flag, word):
            prepared[-1], word = "--model", json.dumps(_spell_out(_nested(flag, word)))
        prepared.append(word)
    name = names[0] if names and names[0] != "config" else "run"
    return Command([*prepared, *_unset_the_earlier_batch_size(prepared)], name, run_dir, stored)


def _as_argument(settings: dict[str, Any]) -> str:
    return json.dumps(_spell_out(settings), ensure_ascii=False, default=str)


def _own_config(stored: StoredRun) -> list[str]:
    """The config beside a checkpoint, or else the one in it, made to hold in any directory."""
    beside = stored.path.with_name(CONFIG)
    settings = _read(beside) if beside.is_file() else stored.harmless_settings()
    data, started_in = settings.get("data") or {}, stored.working_dir.resolve()
    for key in ("root", "val_root", "download_dir") if started_in != Path.cwd() else ():
        if isinstance(data.get(key), str) and (started_in / data[key]).is_dir():
            data[key] = str(started_in / data[key])
    return ["--config", _as_argument(settings | {"ckpt_path": None, "run_dir": None})]


def _last_path(words: list[str], key: str) -> Path | None:
    """A top-level setting, which is needed before the parser can run."""
    value = None
    for flag, word in pairwise(words):
        if flag in _CONFIG_FLAGS:
            value = _read(find_config(word)).get(key, value)
        elif flag == f"--{key}":
            value = None if word == "null" else word
    if value == "":
        raise ValueError(f"{key} is empty: give a path")
    return None if value is None else Path(str(value)).expanduser()


def _batch_sizes(prepared: list[str]) -> Iterator[tuple[str, bool]]:
    """Each mention of a batch size, in order: which of the two, and whether it is an option."""
    for flag, word in pairwise(prepared):
        if flag.removeprefix("--") in (_PER_PROCESS, _GLOBAL) and word != "null":
            yield flag.removeprefix("--"), True
        elif flag in (*_CONFIG_FLAGS, "--data"):
            given = _read(Path(word)) if word.endswith((".yaml", ".yml")) else _nested(flag, word)
            data = given.get("data") if flag != "--data" else given
            data = data if isinstance(data, dict) else {}
            if data.get("global_batch_size") is None:
                yield from [(_PER_PROCESS, False)] * ("batch_size" in data)
            elif data.get("batch_size", DEFAULT_BATCH_SIZE) != DEFAULT_BATCH_SIZE:
                raise ValueError(BOTH_BATCH_SIZES)
            else:
                yield _GLOBAL, False


def _unset_the_earlier_batch_size(prepared: list[str]) -> list[str]:
    """The two are one setting, so that either overrides a config's."""
    mentions = list(_batch_sizes(prepared))
    if len({key for key, is_option in mentions if is_option}) == 2:
        raise ValueError(BOTH_BATCH_SIZES)
    if not mentions:
        return []
    by_process = mentions[-1][0] == _PER_PROCESS
    return [f"--{_GLOBAL}=null" if by_process else f"--{_PER_PROCESS}={DEFAULT_BATCH_SIZE}"]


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
