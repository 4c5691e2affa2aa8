"""The `layerwise` command. It checks what it can before it imports torch, which takes seconds."""

import gc
import io
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.resources import files
from typing import Any

from recipes.cli.commands import parser
from recipes.config.request import Request
from recipes.process.allocator import keep_freed_memory
from recipes.process.failures import one_line
from recipes.process.signals import supervised
from recipes.support import paths
from recipes.support.catalogue import print_configs
from recipes.support.data_options import DataOptions, options_with_dashes, options_without_section
from recipes.support.outputs import claim_export, claim_file, claim_report
from recipes.support.summary import printable

_OUTPUTS: dict[str, Any] = {"output": claim_file, "json": claim_file}
_OUTPUTS |= {"folder": claim_export, "save": claim_export, "report": claim_report}


@contextmanager
def _quick_imports() -> Iterator[None]:
    """Collecting among torch's objects takes a second as they load, and another at exit."""
    if "torch" in sys.modules:  # somebody else's process
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _fit(arguments: Sequence[str]) -> None:
    if not arguments or {"-h", "--help"} & set(arguments):
        text = files(__name__).joinpath("fit_help.txt").read_text(encoding="utf-8")
        print(text, end="", file=sys.stdout if arguments else sys.stderr)
        raise SystemExit(0 if arguments else 2)
    with supervised(), _quick_imports():
        Request.from_words(arguments).check()
        from recipes.fit import fit
    keep_freed_memory()  # for good, so only a command may
    fit(arguments)


@options_without_section
def _check(given: dict[str, Any]) -> None:
    """The arguments of any command that uses a model."""
    for key, claim in _OUTPUTS.items():
        if key in given:
            with claim(given[key]):
                pass
    for model in given.get("models") or [given.get("model") or given["checkpoint"]]:
        paths.check_model_file(model)
    if images := given.get("data") or given.get("images"):
        reading = {key: value for key, value in given.items() if hasattr(DataOptions, key)}
        DataOptions(**reading).checked_root(images)


@options_with_dashes
def _dispatch(arguments: Sequence[str]) -> None:
    if arguments and arguments[0] == "fit":
        return _fit(arguments[1:])
    given = vars(parser().parse_args(arguments))
    command = given.pop("command")
    if command == "configs":
        return print_configs()
    if command != "doctor":
        _check(given)
    with _quick_imports():
        function = getattr(import_module(f"recipes.{command}"), command)
    if len(given.get("models", ())) == 1:
        (given["models"],) = given["models"]
    if function(**given) is False:  # the doctor has found a problem
        raise SystemExit(1)


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a class's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    usual, warnings.formatwarning = warnings.formatwarning, _format_warning
    try:
        _dispatch(sys.argv[1:] if arguments is None else arguments)
    except KeyboardInterrupt:
        raise SystemExit(1) from None
    except Exception as error:
        message = one_line(error)
        if message is None or os.environ.get("LAYERWISE_TRACEBACK"):
            raise
        print(f"layerwise: error: {printable(message)}", file=sys.stderr)
        raise SystemExit(2) from None
    finally:
        warnings.formatwarning = usual


def _format_warning(message: Warning | str, *_: Any, **__: Any) -> str:
    lines = map(printable, f"layerwise: warning: {message}".split("\n"))
    return "\n".join([*lines, ""])
