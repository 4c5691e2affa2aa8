"""Check where a command reads. This needs no torch, so it comes before the imports."""

import glob
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from recipes.support.placeholders import is_placeholder
from toolkit.errors import BadType, BadValue, MissingFile

NAMED_SETS = ("fashion-mnist-10k", "cifar10", "cifar100", "stl10", "imagenette")
JSON_TABLES = (".json", ".jsonl")
TABLES = (".csv", ".tsv", ".txt", *JSON_TABLES)
SHARDS = (".parquet", ".tar")
MODEL_FILES = (".ckpt", ".pt", ".pth", ".bin", ".tar", ".safetensors")
EXPORT_WEIGHTS, EXPORT_CONFIG, EXPORT_ONNX = "model.safetensors", "config.json", "model.onnx"
EXPORT_PROCESSOR, EXPORT_PROGRAM = "preprocessor_config.json", "run_onnx.py"
EXPORT_TRAINED_ON = "trained_on.safetensors"
REPORT_PAGE = "index.html"
REPORT_TABLES = ("scores", "classes", "confusion", "mistakes", "doubted", "coverage", "near_copies")
CHECKPOINT, BEST, CONFIG = "last.ckpt", "best.ckpt", "config.yaml"  # in a run's folder


def local_path(given: Any, setting: str) -> Path:
    """A path on a disk. An address such as s3://bucket would silently become a local folder."""
    if given == "":
        raise BadValue(f"{setting} is empty: give a path")
    if "://" in str(given):
        raise BadValue(
            f"{setting} must be a path on a local or mounted disk, not the address {given}"
        )
    return Path(str(given)).expanduser()


def is_named(root: object) -> bool:
    return isinstance(root, str) and root in NAMED_SETS and not Path(root).is_dir()


def is_folder(root: object) -> bool:
    return isinstance(root, Path) and root.is_dir()


def as_root(given: Any) -> Any:
    """A path that leads to images, a set's name, or a Dataset."""
    if not isinstance(given, str | os.PathLike):
        if not hasattr(given, "__getitem__") and not hasattr(given, "__iter__"):
            raise BadType(f"images must be a folder, a file or a Dataset, got {given!r:.80}")
        return given
    if is_named(given):
        return given
    path = Path(given).expanduser()
    if path.is_dir() or (path.is_file() and path.suffix.lower() in TABLES) or shard_files(path):
        return path
    if is_placeholder(str(given)):
        raise BadValue(f"the images were a {given} in Python: give it to `fit` again")
    if path.is_file():
        raise BadValue(
            f"{path} is not a folder, a CSV or JSON table, a parquet file or a tar shard"
        )
    if path.suffix.lower() in (*TABLES, *SHARDS):
        raise MissingFile(f"there is no file {path}")
    names = ", ".join(NAMED_SETS)
    raise MissingFile(f"there is no folder {path}, and the named data sets are {names}")


def describe(root: Any) -> str:
    return str(root) if isinstance(root, str | Path) else f"the {type(root).__name__}"


def shard_files(root: Path) -> list[Path]:
    """The shards in a folder, those that match a pattern, or one file."""
    found: Iterable[Path] = root.rglob("*") if root.is_dir() else [root]
    if not root.exists():
        found = map(Path, glob.glob(str(root), recursive=True))  # noqa: PTH207
    return sorted(f for f in found if f.suffix.lower() in SHARDS and not f.name.startswith("."))


def check_model_file(model: str | Path) -> None:
    """Refuse a model's file that is missing. Any other name may be a pretrained model's."""
    path = Path(model).expanduser()
    if path.suffix.lower() in MODEL_FILES and not path.exists():
        raise MissingFile(f"there is no checkpoint {path}")


def file_stamp(path: str | Path) -> str:
    """A text that changes whenever the file does, even for a copy that keeps size and mtime."""
    status = os.stat(path)  # noqa: PTH116  (a Path takes several times as long)
    absolute = os.path.abspath(path)  # noqa: PTH100
    return f"{absolute} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def checkpoint_stamp(folder: Path) -> str | None:
    return file_stamp(folder / CHECKPOINT) if (folder / CHECKPOINT).exists() else None
