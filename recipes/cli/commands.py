"""The commands and their options. An option that is not given takes its function's default."""

import argparse
import json
from functools import partial

_MODEL = "a checkpoint, an export, a weights file, a timm name or a Hugging Face model"
_IMAGES = "a folder, a CSV, parquet files or tar shards"
_BACKBONE = "for a weights file, its backbone's name; or the class path of your own"


def parser() -> argparse.ArgumentParser:
    whole = argparse.ArgumentParser(
        "layerwise", description="Train image encoders, with few labels or none, and use them."
    )
    commands = whole.add_subparsers(dest="command", required=True)
    command = partial(commands.add_parser, argument_default=argparse.SUPPRESS)
    command("fit", help="train; see `layerwise fit --help`", add_help=False)
    command("configs", help="list the packaged configs")

    evaluate = command("evaluate", help="score models on labelled images, and fit a classifier")
    add = evaluate.add_argument
    add("models", metavar="MODEL", nargs="+", help=_MODEL)
    add("data", metavar="DATA", help=f"labelled images: {_IMAGES}, or a named set")
    add("--save", metavar="DIR", help="export the best model, with its fitted classifier")
    add("--json", metavar="FILE", help="write all the figures, those of each class too")
    add("--labels", metavar="CSV", help="labels for the images in DATA")
    add("--label_column", metavar="NAME", help="the table's column with the labels")
    add("--val_root", metavar="DATA", help="separate images to score on")
    add("--holdout", metavar="SHARE", type=float, help="the share to score on, without those (0.1)")
    add("--k", metavar="N", type=int, help="the number of neighbours (20)")
    add("--temperature", metavar="T", type=float, help="that of their votes (0.07)")
    add("--eval_crop", metavar="SHARE", type=float, help="the central share, if not the model's")
    _add_reading(evaluate)

    for name, model, summary, output in (
        ("predict", "model", "classify images", "a CSV, with `path`, `class` and `probability`"),
        ("embed", "checkpoint", "write images' features", "an .npz, with `features` and `paths`"),
    ):
        one = command(name, help=summary)
        one.add_argument(model, metavar="MODEL", help=_MODEL)
        one.add_argument("images", metavar="IMAGES", help=_IMAGES)
        one.add_argument("output", metavar="OUTPUT", help=output)
        _add_reading(one)

    add = command("export", help="write a model for timm, transformers or ONNX").add_argument
    add("checkpoint", metavar="MODEL", help=_MODEL)
    add("folder", metavar="FOLDER", help="where to write model.safetensors and config.json")
    add("--onnx", action="store_true", help="add model.onnx, for batches of any size")
    add("--teacher", action="store_true", help="take a method's moving average, not its student")
    add("--encoder_only", action="store_true", help="leave a trained classifier out")
    add("--backbone", metavar="NAME", help=_BACKBONE)

    doctor = command("doctor", help="check the install, the devices and the kernels")
    doctor.add_argument("--require", choices=["cuda"], help="fail unless this device can be used")
    return whole


def _add_reading(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--image_size", metavar="N", type=int, help="the input's side, if not the model's own")
    add("--batch_size", metavar="N", type=int, help="images in the model at a time (128)")
    add("--num_workers", metavar="N", type=int, help="processes that decode files (by the cores)")
    add("--max_bad_share", metavar="SHARE", type=float, help="of unreadable files to skip (0.1)")
    add("--backbone", metavar="NAME", help=_BACKBONE)
    add("--intensity", metavar="[LOW,HIGH]", type=json.loads, help="in place of the model's range")
    add("--image_column", metavar="NAME", help="the table's column with the images or their paths")
