"""The `layerwise` command."""

import gc
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.resources import files

from recipes.cli.commands import parser
from recipes.run.catalogue import print_configs
from recipes.run.failures import one_line
from recipes.run.supervision import supervised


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
    with supervised():  # before the imports, which take seconds
        with _quick_imports():
            from recipes.fit import fit

        fit(arguments)


def _dispatch(arguments: Sequence[str]) -> None:
    # Commands import what they need, so that help and listings do not wait for torch.
    if arguments and arguments[0] == "fit":
        return _fit(arguments[1:])
    options = vars(parser().parse_args(arguments))
    command = options.pop("command")
    if command in ("embed", "evaluate", "export", "predict"):
        with _quick_imports():
            function = getattr(import_module(f"recipes.{command}"), command)
        if len(options.get("models", ())) == 1:
            (options["models"],) = options["models"]
        function(**options)
    elif command == "doctor":
        from recipes.doctor import doctor

        if not doctor(**options):
            raise SystemExit(1)
    else:
        print_configs()


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        _dispatch(sys.argv[1:] if arguments is None else arguments)
    except KeyboardInterrupt:
        raise SystemExit(1) from None
    except Exception as error:
        message = one_line(error)
        if message is None or os.environ.get("LAYERWISE_TRACEBACK"):
            raise
        print(f"layerwise: error: {message}", file=sys.stderr)
        raise SystemExit(2) from None
