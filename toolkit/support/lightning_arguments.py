"""A module's arguments, in the undocumented form that Lightning and its CLI store."""

import traceback
from collections.abc import Callable, Mapping
from copy import deepcopy
from inspect import signature
from typing import Any, NamedTuple

from lightning.pytorch import LightningModule, Trainer

from toolkit.support.lightning_names import CLI_PARSER, CLI_SCHEDULERS


def stored_arguments(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that `load_from_checkpoint` reads, from two older keys as well."""
    keys = ("hparams", "module_arguments", "hyper_parameters")
    return {name: value for key in keys for name, value in dict(checkpoint.get(key, {})).items()}


def as_parsed_arguments(class_path: str, init_args: dict[str, Any]) -> dict[str, Any]:
    """Hyperparameters that `load_from_checkpoint` will put through a LightningCLI parser."""
    marks = {"_class_path": class_path, "_instantiator": "lightning.pytorch.cli.instantiate_module"}
    return marks | init_args


def goes_through_a_parser(arguments: Mapping[str, Any]) -> bool:
    return "_instantiator" in arguments


class CommandLine(NamedTuple):
    """The parser and the config of a LightningCLI's subcommand."""

    parser: Any
    config: Any
    parse_again: Callable[[], Any]  # what it was given, on top of that config


def running_cli(trainer: Trainer) -> CommandLine | None:
    """The command line of the LightningCLI whose constructor is running this Trainer.

    Only that constructor's frame has it: a Trainer knows no CLI, the CLI keeps no `args`, and its
    callback is optional. Without it, a resume would drop the user's settings unseen.
    """
    for frame, _ in traceback.walk_stack(None):
        cli = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None
        is_its_own = frame.f_globals.get("__name__", "").endswith(("pytorch.cli", "lightning.cli"))
        if (
            is_its_own
            and getattr(cli, "trainer", None) is trainer
            and getattr(cli, "subcommand", None)
        ):
            return _command_line_of(cli, frame.f_locals["args"])
    return None


def _command_line_of(cli: Any, given: Any) -> CommandLine:
    parser, config = CLI_PARSER.read(cli)(cli.subcommand), cli.config[cli.subcommand]
    if given is None or isinstance(given, list | tuple):
        return _from_words(parser, config)
    return CommandLine(
        parser, config, lambda: cli.parser.parse_object(given, cli.config.clone())[cli.subcommand]
    )


def savers_cli(saver: Any) -> CommandLine | None:
    """The command line that a SaveConfigCallback knows, unless the CLI was given a dict."""
    return _from_words(saver.parser, saver.config) if hasattr(saver.parser, "args") else None


def _from_words(parser: Any, config: Any) -> CommandLine:
    return CommandLine(
        parser, config, lambda: parser.parse_args(parser.args, namespace=config.clone())
    )


def has_unlinked_scheduler(cli: CommandLine) -> bool:
    """Whether it has an `lr_scheduler` that no link hands to the model."""
    if not cli.config.get("lr_scheduler"):
        return False
    return CLI_SCHEDULERS.read(cli.parser).get("lr_scheduler", ())[1:] == ("AUTOMATIC",)


def dumped(parser: Any, config: Any, key: str) -> Any:
    """A parsed setting in the form in which a LightningCLI stores it."""
    import yaml

    value = yaml.safe_load(parser.dump(config, skip_link_targets=False, skip_none=False))
    for name in key.split("."):
        value = value[name]
    return value


def built_argument(kind: type, name: str, stored: Any) -> Any:
    """Build one argument of a class from the form in which a LightningCLI stores it."""
    from jsonargparse import ArgumentParser

    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(
        kind, fail_untyped=False, instantiate=False, skip=_others(kind, name)
    )
    parsed = parser.parse_object({name: deepcopy(stored)})  # it changes lists in place
    return parser.instantiate(parsed)[name]


def _others(kind: Any, name: str) -> set[Any]:
    return {other for base in kind.__mro__ for other in signature(base.__init__).parameters} - {
        name
    }


def first_hyperparameters(module: LightningModule) -> dict[str, Any]:
    """The dict that `hparams_initial` copies, unless that is a config of OmegaConf's."""
    first = getattr(module, "_hparams_initial", None)
    return first if isinstance(first, dict) else {}


def set_hyperparameter(module: LightningModule, name: str, value: Any) -> None:
    """Set a hyperparameter for checkpoints, and for loggers, which read a copy."""
    module.hparams[name] = first_hyperparameters(module)[name] = value


def without_parser_marks(arguments: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value for key, value in arguments.items() if key not in as_parsed_arguments("", {})
    }


def stored_class_path(arguments: dict[str, Any], asked_for: type) -> Any:
    return arguments.get("_class_path", f"{asked_for.__module__}.{asked_for.__name__}")
