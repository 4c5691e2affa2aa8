"""The `layerwise` command."""

import argparse
import gc
import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.resources import files

from recipes.run.catalogue import print_configs
from recipes.run.failures import one_line
from recipes.run.supervision import supervised


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "layerwise", description="Self-supervised training with layer-wise optimizers."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("fit", help="train; see `layerwise fit --help`", add_help=False)
    commands.add_parser("configs", help="list the packaged configs")
    export = commands.add_parser("export", help="write an encoder for stock timm or torchvision")
    export.add_argument("checkpoint")
    export.add_argument("folder")
    embed = commands.add_parser("embed", help="write the features of images")
    embed.add_argument("checkpoint", help="a checkpoint, or an export's folder")
    embed.add_argument("images", help="a folder, a CSV, parquet files or tar shards")
    embed.add_argument("output", help="an .npz file, with the arrays `features` and `paths`")
    embed.add_argument("--batch_size", type=int, default=128)
    embed.add_argument("--num_workers", type=int, default=0)
    embed.add_argument("--max_bad_share", type=float, default=0.1)
    embed.add_argument("--backbone", help="the class path of a backbone of your own")
    embed.add_argument("--intensity", type=json.loads, help="[LOW,HIGH], in place of the encoder's")
    embed.add_argument("--image_column", help="the table's column with the images or their paths")
    doctor = commands.add_parser("doctor", help="check the install, the devices and the kernels")
    doctor.add_argument("--require", choices=["cuda"], help="fail unless this device can be used")
    return parser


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
    options = vars(_parser().parse_args(arguments))
    command = options.pop("command")
    if command == "export":
        with _quick_imports():
            from recipes.export import export

        export(**options)
    elif command == "embed":
        with _quick_imports():
            from recipes.embed import embed

        embed(**options)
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
