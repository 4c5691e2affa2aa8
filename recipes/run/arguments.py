"""Prepare `layerwise fit`'s arguments for the parser: find configs and spell out short names."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch.optim import lr_scheduler

from recipes.data.checks import BOTH_BATCH_SIZES, DEFAULT_BATCH_SIZE
from recipes.data.sources.shards import shard_files
from recipes.methods.opening import places_of_a_teacher
from recipes.run.catalogue import EDITION, find_config
from recipes.run.run_dir import CHECKPOINT, CONFIG
from recipes.run.stored_run import DATA_PLACES, StoredRun, vetted
from recipes.run.yaml_text import parse, read_config
from toolkit import optim
from toolkit.errors import BadValue

_SHORT_NAMES = ("optimizer", "schedule")
_OPTIMIZATION_FLAGS = ("--model.optimization", "--model.init_args.optimization")
_YAML = (".yaml", ".yml")
_PER_PROCESS, _GLOBAL = "data.batch_size", "data.global_batch_size"
_READ_HERE = ("ckpt_path", "run_dir", "model", "model.init_args", "data", _PER_PROCESS, _GLOBAL)

Settings = dict[str, Any]


@dataclass(frozen=True)
class Command:
    configs: list[str]  # for the parser, which takes these first
    options: list[str]
    name: str
    run_dir: Path | None
    stored: StoredRun | None  # the run to go on with


def prepare(
    arguments: Sequence[str], sections: Sequence[Settings] = (), whole: bool = False
) -> Command:
    """Configs come first, wherever they stand; then options; then the sections from Python.

    With `whole`, the first of the sections is a config, so that a stored one is not wanted.
    """
    names, words = _configs_and_options(arguments)
    named_configs = [read_config(find_config(name)) for name in names]
    run_dir, named = (
        _last_path(key, named_configs, words, sections) for key in ("run_dir", "ckpt_path")
    )
    continues = run_dir is not None and (run_dir / CHECKPOINT).exists()
    checkpoint = run_dir / CHECKPOINT if run_dir and continues else named
    stored = StoredRun.read(checkpoint) if checkpoint else None

    paths = [_as_the_run_began(name, stored) for name in names]
    configs = list(map(read_config, paths))
    if not (configs or whole):
        new_model = "--model" in words
        if named and continues and named.exists():  # the same base as the first time
            configs = [_own_config(StoredRun.read(named))]
        elif stored and (named or not new_model):
            configs = [_own_config(stored)]
        elif run_dir and (run_dir / CONFIG).is_file() and not new_model:
            configs = [vetted(read_config(run_dir / CONFIG), run_dir / CONFIG, resumes=False)]
    first, last = _as_arguments(configs), [*_spelt_out(words), *_as_arguments(sections)]
    last += _unset_the_earlier_batch_size([*first, *last])
    name = paths[0].stem if paths and paths[0].stem != "config" else "run"
    return Command(first, last, name, run_dir, stored)


def _configs_and_options(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The names of the configs, and the other words, with those that are read here split at =."""
    ours = (*(f"--{key}=" for key in _READ_HERE), *_OPTIMIZATION_FLAGS)
    names, words = [], []
    rest = iter(arguments)
    for word in rest:
        flag, equals, value = word.partition("=")
        if flag == "-c" or (flag.startswith("--co") and "--config".startswith(flag)):
            if not (name := value if equals else next(rest, "")):
                raise BadValue("--config needs a file, or a name from `layerwise configs`")
            names.append(name)
        else:
            words += word.split("=", 1) if word.startswith(ours) else [word]
    return names, words


def _as_the_run_began(name: str, stored: StoredRun | None) -> Path:
    path = find_config(name, stored.edition if stored else EDITION)
    if path != find_config(name):
        rank_zero_info(f"{name} has changed since this run began, which keeps {path}")
    return path


def _as_arguments(configs: Sequence[Settings]) -> list[str]:
    return [word for config in configs if config for word in ("--config", _as_text(config))]


def _as_text(settings: Settings) -> str:
    return json.dumps(_spell_out(settings), ensure_ascii=False, default=str)


def _spelt_out(words: list[str]) -> list[str]:
    prepared: list[str] = []
    for flag, word in pairwise(["", *words]):
        if flag == "--model" and word.endswith(_YAML):
            word = _as_text(read_config(find_config(word)))
        elif _needs_nesting(flag, word):
            prepared[-1], word = "--model", _as_text(_nested(flag, word))
        prepared.append(word)
    return prepared


def _own_config(stored: StoredRun) -> Settings:
    """The config beside a checkpoint, or else the one in it, made to hold in any directory."""
    beside = stored.path.with_name(CONFIG)
    if beside.is_file():
        settings = vetted(read_config(beside), beside, resumes=True)
    elif stored.settings:
        settings = vetted(stored.settings, stored.path, resumes=True)
    else:
        raise BadValue(f"{stored.path} was not written by `layerwise fit`: give its --config")
    data, started_in = settings.get("data") or {}, stored.working_dir.resolve()
    model = settings["model"].get("init_args", settings["model"])
    places = [(data, key) for key in DATA_PLACES] + [(model, k) for k in places_of_a_teacher(model)]
    for section, key in places if started_in != Path.cwd() else ():
        if isinstance(section.get(key), str):
            place = started_in / section[key]
            section[key] = str(place) if place.exists() or shard_files(place) else section[key]
    return settings


def _last_path(
    key: str, configs: list[Settings], words: list[str], sections: Sequence[Settings]
) -> Path | None:
    """A top-level setting, which is needed before the parser can run."""
    options = [
        {key: None if v == "null" else v} for flag, v in pairwise(words) if flag == f"--{key}"
    ]
    value = None
    for settings in (*configs, *options, *sections):
        value = settings.get(key, value)
    if value == "":
        raise BadValue(f"{key} is empty: give a path")
    return None if value is None else Path(str(value)).expanduser()


def _batch_sizes(prepared: list[str]) -> Iterator[tuple[str, bool]]:
    """Each mention of a batch size, in order: which of the two, and whether it is an option."""
    for flag, word in pairwise(prepared):
        if flag.removeprefix("--") in (_PER_PROCESS, _GLOBAL) and word != "null":
            yield flag.removeprefix("--"), True
        elif flag in ("--config", "--data"):
            given = read_config(Path(word)) if word.endswith(_YAML) else _nested(flag, word)
            data = given.get("data") if flag != "--data" else given
            data = data if isinstance(data, dict) else {}
            if data.get("global_batch_size") is None:
                yield from [(_PER_PROCESS, False)] * ("batch_size" in data)
            elif data.get("batch_size", DEFAULT_BATCH_SIZE) != DEFAULT_BATCH_SIZE:
                raise BadValue(BOTH_BATCH_SIZES)
            else:
                yield _GLOBAL, False


def _unset_the_earlier_batch_size(prepared: list[str]) -> list[str]:
    """The two are one setting, so that either overrides a config's."""
    mentions = list(_batch_sizes(prepared))
    if len({key for key, is_option in mentions if is_option}) == 2:
        raise BadValue(BOTH_BATCH_SIZES)
    if not mentions:
        return []
    by_process = mentions[-1][0] == _PER_PROCESS
    return [f"--{_GLOBAL}=null" if by_process else f"--{_PER_PROCESS}={DEFAULT_BATCH_SIZE}"]


def _needs_nesting(flag: str, text: str) -> bool:
    if not flag.startswith(_OPTIMIZATION_FLAGS):
        return flag in ("--model", "--model.init_args") and "{" in text
    # In a dotted option this deep, jsonargparse turns null into the text "None".
    short = flag.removesuffix(".class_path").endswith(".optimizer") or text in lr_scheduler.__all__
    return "null" in text or "{" in text or short


def _nested(flag: str, text: str) -> Any:
    """--model.a.b 1 as {a: {b: 1}}."""
    value = parse(text, f"{flag} {text[:80]}")
    for key in reversed(flag.split(".")[1:]):
        value = {key: value}
    return value


def _spell_out(value: Any, names_class: bool = False, in_rule: bool = False) -> Any:
    if isinstance(value, dict):
        if not isinstance(value.get("class_path", ""), str):
            raise BadValue(f"class_path must name a class, but it is {value['class_path']!r}")
        return {
            key: _spell_out(
                item,
                key in _SHORT_NAMES or (names_class and key == "class_path"),
                in_rule or key in ("rules", "rules+"),
            )
            for key, item in value.items()
        }
    if isinstance(value, list):  # rules
        return [_spell_out(item, in_rule=True) for item in value]
    if names_class and in_rule and value == "Muon":
        return "torch.optim.Muon"  # which takes only matrices, so configs have named it in rules
    return _class_path(value) if names_class and isinstance(value, str) else value


def _class_path(name: str) -> str:
    """torch and timm have optimizers with the same names as ours. Ours win, then torch's.

    Lightning has a namesake of one of torch's schedulers.
    """
    if name.endswith("LARSWrapper"):
        raise BadValue(
            "LARSWrapper goes around an optimizer: give it as model.optimization.wrapper, and the "
            "inner one as model.optimization.optimizer"
        )
    for module in (optim, torch.optim, lr_scheduler):
        if name in module.__all__:
            return f"{module.__name__}.{name}"
    return name
