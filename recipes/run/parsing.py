"""The parser behind `layerwise fit`, with messages of one line."""

import argparse
import difflib
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NoReturn

import torch
import yaml
from jsonargparse import Namespace
from lightning.pytorch.cli import LightningArgumentParser

import toolkit
from recipes import methods
from recipes.run.arguments import Command, prepare
from toolkit import optim
from toolkit.errors import BadValue

_NOISE = (
    *("Does not validate", "Subtypes:", "Errors:", "Given value"),
    *("Expected a <class 'NoneType'>", "Type collections.abc.Callable[[torch.optim"),
)
_KEY = re.compile(r'Parser key "([\w.]+)": ')
_UNKNOWN_CLASS = re.compile(r"Expected a dot import path string: (\w+)")
_UNKNOWN_OPTION = re.compile(
    r"[Uu]nrecognized arguments: ([\w.-]+)|Option '([\w.-]+)' is not accepted"
    r"|does not accept option '([\w.-]+)'"
)
_OTHER_NAMES = {
    "learning_rate": "lr",
    "epochs": "max_epochs",
    "gpus": "devices",
    "wd": "weight_decay",
}
_OTHER_NAMES |= {"seed": "seed_everything", "resume": "ckpt_path", "workers": "num_workers"}
_MAX_LENGTH = 300


class Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """Leave out the pages of usage, and the list of types that a value was tried as."""
        lines = (line.strip(" -") for line in message.splitlines())
        raise BadValue(" ".join(line for line in lines if not line.startswith(_NOISE))) from ex


def parse(parser: LightningArgumentParser, command: Command) -> Namespace:
    if "--help_all" in command.options:
        _print_all_options(parser)
    try:
        return parser.parse_args([*command.configs, *command.options])
    except BadValue as error:
        raise _explained(error, parser, command) from error


def _known_settings(parser: LightningArgumentParser, command: Command) -> dict[str, Any]:
    """Those of the command's configs, or of a typical one if the mistake is in them."""
    for configs in (command.configs, prepare(["--config=quickstart"]).configs):
        with suppress(BadValue):
            return yaml.safe_load(parser.dump(parser.parse_args(configs), skip_none=False))
    return {}


def _print_all_options(parser: LightningArgumentParser) -> NoReturn:
    """The parser's own help lacks the model's options, as they depend on its class."""
    shared = Parser(prog=parser.prog, usage=argparse.SUPPRESS, description="", add_help=False)
    shared.add_class_arguments(methods.Method, "model", skip={"image_size"})
    print(parser.format_help(), shared.format_help(), sep="\n")
    print("For a method's further options, see --model.help NAME")
    raise SystemExit(0)


def _explained(error: BadValue, parser: LightningArgumentParser, command: Command) -> BadValue:
    """The parser's error, with a suggestion where there is one."""
    message = str(error)
    keys = [key for key in _KEY.findall(message) if key != "config"]
    if found := _UNKNOWN_OPTION.search(message):
        name = next(group for group in found.groups() if group)
        return _unknown_option(
            name, ".".join(keys), list(_options(_known_settings(parser, command)))
        )
    if found := _UNKNOWN_CLASS.search(message):
        classes = [*methods.__all__, *toolkit.__all__, *torch.optim.__all__, *optim.__all__]
        by_lower = {name.lower(): name for name in classes}
        near = [by_lower[name] for name in difflib.get_close_matches(found[1].lower(), by_lower, 1)]
        hint = f"Did you mean {near[0]}?" if near else "Give one of your own as module.Class"
        if near != [found[1]]:
            return BadValue(f"there is no class {found[1]}. {hint}")
        return BadValue(f"{found[1]} is not of the kind that its setting takes")
    if message.endswith("required: model"):
        return BadValue("there is no model: give --config, with a name from `layerwise configs`")
    message = ".".join(keys) + ": " * bool(keys) + _KEY.sub("", message)
    message = re.sub(r"<class '([\w.]+)'>", r"\1", message)
    message = re.sub(r"Expected a \w+ (?=Problem with|the following)", "", message)
    return BadValue(message if len(message) < _MAX_LENGTH else f"{message[:_MAX_LENGTH]}...")


def _unknown_option(name: str, section: str, options: list[str]) -> BadValue:
    near = [f"--{option}" for option in _near_options(name, options)]
    hint = f"Did you mean {' or '.join(near)}?" if near else "See `layerwise fit --help`"
    if section.startswith("model") and (not near or f"--{section}.{name}" in near):
        hint = "Its class_path decides which settings it has"
    return BadValue(f"there is no setting {name}{f' in {section}' * bool(section)}. {hint}")


def _options(settings: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in settings.items():
        if isinstance(value, dict) and value:
            yield from _options(value, prefix if key == "init_args" else f"{prefix}{key}.")
        yield from [f"{prefix}{key}"] * (key not in ("init_args", "class_path"))


def _near_options(name: str, options: list[str]) -> list[str]:
    last = name.lstrip("-").rpartition(".")[2].replace("-", "_")
    last = _OTHER_NAMES.get(last, last)
    endings = {option.rpartition(".")[2] for option in options}
    best = difflib.get_close_matches(last, endings, 1, cutoff=0.7)
    matches = (option for option in options if [option.rpartition(".")[2]] == best)
    return sorted(
        set(matches), key=lambda option: (not option.startswith(("model.", "data.")), len(option))
    )[:2]
