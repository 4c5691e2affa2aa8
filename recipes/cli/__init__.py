"""The `layerwise` command. It checks what it can before it imports torch, which takes seconds."""

import gc
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.resources import files
from typing import TYPE_CHECKING, Any

from recipes.cli.commands import RECIPE_COMMANDS, parser
from recipes.config.arguments import Arguments
from recipes.process.allocator import keep_freed_memory
from recipes.process.cluster import find_cluster
from recipes.process.failures import errors_in_one_line
from recipes.process.signals import supervised
from recipes.support import paths
from recipes.support.catalogue import print_configs
from recipes.support.data_options import (
    DataOptions,
    check_precision_name,
    options_with_dashes,
    options_without_section,
)
from recipes.support.outputs import claim_export, claim_file, claim_report

if TYPE_CHECKING:
    from recipes.run.recipe_cli import RecipeCLI

__all__ = ["RecipeCLI", "main"]

_OUTPUTS: dict[str, Any] = {"output": claim_file, "json": claim_file}
_OUTPUTS |= {"folder": claim_export, "save": claim_export, "report": claim_report}


@contextmanager
def _quick_imports() -> Iterator[None]:
    """Pause the garbage collector, which would take a second as torch loads and one at exit."""
    if "torch" in sys.modules:  # somebody else's process
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def __getattr__(name: str) -> Any:
    """Import RecipeCLI only when it is asked for, as it needs torch."""
    if name != "RecipeCLI":
        raise AttributeError(name)
    return import_module("recipes.run.recipe_cli").RecipeCLI


def _run_recipe(words: Sequence[str]) -> None:
    """Run `fit`, `validate` or `test`."""
    variables = ("PL_CONFIG", f"PL_{words[0].upper()}__")
    is_empty = len(words) == 1 and not any(name.startswith(variables) for name in os.environ)
    if is_empty or {"-h", "--help"} & set(words):
        text = files(__name__).joinpath("fit_help.txt").read_text(encoding="utf-8")
        print(text, end="", file=sys.stderr if is_empty else sys.stdout)
        raise SystemExit(2 if is_empty else 0)
    with supervised(), _quick_imports():
        arguments = Arguments.from_words(words, RECIPE_COMMANDS)
        if not arguments.flags:
            arguments.check_limits()
            arguments.check_paths()
        from recipes.fit import launch
    keep_freed_memory()  # for good, so only a command may
    launch(arguments)


@options_without_section
def _check(given: dict[str, Any]) -> None:
    """Check the paths and outputs of a command that uses a model."""
    check_precision_name(given.get("precision", "fp32"))
    cluster = find_cluster()
    for key, claim in _OUTPUTS.items():
        if key in given and not (cluster and cluster.rank):  # or the ranks' claims would collide
            with claim(given[key]):
                pass
    for model in given.get("models") or [given.get("model") or given["checkpoint"]]:
        paths.check_model_file(model)
    if images := given.get("data") or given.get("images"):
        reading = {key: value for key, value in given.items() if hasattr(DataOptions, key)}
        DataOptions(**reading).checked_root(images)


@options_with_dashes
def _dispatch(arguments: Sequence[str]) -> None:
    if arguments and arguments[0].partition("=")[0] in (*RECIPE_COMMANDS, "-c", "--config"):
        return _run_recipe(arguments)
    given = vars(parser().parse_args(arguments))
    command = given.pop("command")
    if command == "configs":
        return print_configs()
    if command not in ("compare", "doctor"):
        _check(given)
    keep_freed_memory(of_all_threads=True)
    with _quick_imports():
        function = getattr(import_module(f"recipes.{command}"), command)
    if len(given.get("models", ())) == 1:
        (given["models"],) = given["models"]
    if function(**given) is False:  # the doctor has found a problem
        raise SystemExit(1)


def main(arguments: Sequence[str] | None = None) -> None:
    with errors_in_one_line():
        _dispatch(sys.argv[1:] if arguments is None else arguments)
