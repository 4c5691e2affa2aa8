"""The commands and their options. An option that is not given takes its function's default."""

import argparse
import json
from functools import partial
from typing import Any

RECIPE_COMMANDS = ("fit", "validate", "test")  # which RecipeCLI parses
_MODEL = "a checkpoint, an export, a weights file, a timm name or a Hugging Face model"
_IMAGES = "a folder, a table, parquet files or tar shards"
_BACKBONE = "for a weights file, its backbone's name; or the class path of your own"
_NETWORK = "for a checkpoint with both (the one that its method's paper scores)"
_DEVICES = "how many GPUs, or which; without one, how many processes (all GPUs)"
_BALANCED = "weigh rare classes up, so that each class counts the same (false)"


def boolean(text: str) -> bool:
    return bool(["false", "true"].index(text.lower()))


def devices(text: str) -> Any:
    """A number, `auto`, or GPUs as Lightning spells them: `[0,2]` or `0,2`."""
    return text if text == "auto" else numbers(text)


def numbers(text: str) -> int | list[int]:
    """One number, or several as `10,20` or `[10,20]`."""
    if "," in text or "[" in text:
        return [int(part) for part in text.strip("[], ").split(",")]
    return int(text)


def mapping(text: str) -> dict[str, Any]:
    """A dict in YAML or JSON, as `fit` reads one."""
    from recipes.support.yaml_text import parse_config  # whose parser is slow to import

    return parse_config(text, "it")


# The fields of `DataOptions`.
DATA_OPTIONS: dict[str, tuple[str, Any, str]] = {
    "labels": ("TABLE", str, "a CSV or JSON file with labels for the images in a folder"),
    "image_column": ("NAME", str, "the table's column with the images or their paths"),
    "label_column": ("NAME", str, "the column with the labels"),
    "split_column": ("NAME", str, "the column with train, val and test; or none"),
    "group_column": ("NAME", str, "the column with each image's patient or part"),
    "labelled": ("true|false", boolean, "whether the subfolders, or the labels, are classes"),
    "negative_labels": ("unlabelled|classes", str, "what a label such as -1 means"),
    "val_root": ("DATA", str, "separate validation images"),
    "holdout": ("FRACTION", float, "score this part of each class, in place of folds"),
    "near_copies": ("true|false", boolean, "look for near-copies as well as equal images (true)"),
    "download_dir": ("DIR", str, "where the named data sets are kept (data)"),
    "image_size": ("N", int, "the input's side; this and the next six default to the model's"),
    "eval_crop": ("FRACTION", float, "the central part of the shorter side to look at"),
    "crop_mode": ("center|squash|border", str, "how an image becomes square"),
    "channels": ("N", int, "the number of input channels"),
    "intensity": ("[LOW,HIGH]", json.loads, "the values that become 0 and 1"),
    "mean": ("X", json.loads, "the mean to subtract: one number, or a list"),
    "std": ("X", json.loads, "the standard deviation to divide by"),
    "batch_size": ("N", int, "images in the model at a time (by the device)"),
    "num_workers": ("N", int, "processes that decode files (by the cores)"),
    "max_bad_share": ("FRACTION", float, "the share of unreadable files to skip (0.1)"),
}


def parser() -> argparse.ArgumentParser:
    whole = argparse.ArgumentParser(
        "layerwise", description="Train image encoders, with few labels or none, and use them."
    )
    commands = whole.add_subparsers(dest="command", required=True)
    command = partial(commands.add_parser, argument_default=argparse.SUPPRESS)
    command("fit", help="train; see `layerwise fit --help`", add_help=False)
    command("validate", help="score a run on its validation images, with the options of fit")
    command("test", help="score a run's classifier on its test images, with the options of fit")
    command("configs", help="list the packaged configs")

    add = command("compare", help="show runs side by side: their settings and scores").add_argument
    add("runs", metavar="RUN", nargs="+", help="a run's folder, or a folder that holds some")
    add("--csv", metavar="FILE", help="write the table, with all the validation metrics")
    add("--html", metavar="FILE", help="write a page with the curves against steps and minutes")

    evaluate = command("evaluate", help="score models on labelled images, and fit a classifier")
    add = evaluate.add_argument
    add("models", metavar="MODEL", nargs="+", help=_MODEL)
    add("data", metavar="DATA", help=f"labelled images: {_IMAGES}, or a named set")
    add("--save", metavar="DIR", help="export the best model, with its fitted classifier")
    add("--json", metavar="FILE", help="write all the figures, those of each class too")
    add("--report", metavar="DIR", help="write a page that shows the mistakes, and its tables")
    add("--balanced", nargs="?", const=True, type=boolean, metavar="true|false", help=_BALANCED)
    add("--k", metavar="N[,N...]", type=numbers, help="the number of neighbours, or several (20)")
    add("--temperature", metavar="T", type=float, help="the temperature of their votes (0.07)")
    _add_reading(evaluate)

    for name, model, summary, output in (
        ("predict", "model", "classify images", "a CSV, with `path`, `class` and `probability`"),
        ("embed", "checkpoint", "write images' features", "an .npz, with `features` and `paths`"),
    ):
        one = command(name, help=summary)
        one.add_argument(model, metavar="MODEL", help=_MODEL)
        one.add_argument("images", metavar="IMAGES", help=_IMAGES)
        one.add_argument("output", metavar="OUTPUT", help=output)
        if name == "predict":
            one.add_argument("--top_k", metavar="N", type=int, help="classes for each image (1)")
        _add_reading(one)

    export = command("export", help="write a model for timm, transformers or ONNX")
    add = export.add_argument
    add("checkpoint", metavar="MODEL", help=_MODEL)
    add("folder", metavar="FOLDER", help="where to write model.safetensors and config.json")
    add("--onnx", action="store_true", help="add model.onnx, and a program that runs it")
    add("--encoder_only", action="store_true", help="leave a trained classifier out")
    _add_opening(export)
    for name in ("mean", "std", "eval_crop"):
        metavar, kind, _ = DATA_OPTIONS[name]
        add(f"--{name}", metavar=metavar, type=kind, help="record this in place of the model's own")

    doctor = command("doctor", help="check the install, the devices and the kernels")
    doctor.add_argument("--require", choices=["cuda"], help="fail unless this device can be used")
    return whole


def _add_opening(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--backbone", metavar="NAME", help=_BACKBONE)
    add("--backbone_args", metavar="'{NAME: VALUE}'", type=mapping, help="its arguments")
    add("--network", choices=["student", "teacher"], help=_NETWORK)


def _add_reading(command: argparse.ArgumentParser) -> None:
    _add_opening(command)
    add = command.add_argument
    add("--precision", metavar="fp32|tf32|bf16|fp16", help="of the model's products (fp32)")
    add("--devices", metavar="N|[I,J]", type=devices, default="auto", help=_DEVICES)
    for name, (metavar, kind, meaning) in DATA_OPTIONS.items():
        add(f"--{name}", metavar=metavar, type=kind, help=meaning)
