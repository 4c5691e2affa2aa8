"""The settings that say how to read images, which every command takes."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from recipes.support import inputs
from recipes.support.limits import MAX_PROCESSES, MAX_SIDE, check_settings, check_sizes
from recipes.support.paths import as_root, describe, is_folder, is_named, local_path
from toolkit.errors import BadValue, MissingFile

NO_COLUMN = "none"
_PRECISIONS = ("fp32", "tf32", "bf16", "fp16")
_NEGATIVE = (None, "unlabelled", "classes")
_dashes, _section = ContextVar("dashes", default=""), ContextVar("section", default="data.")


def option(name: str) -> str:
    """Spell an option as the running command takes it, such as `--data.labels` or `labels`."""
    if name == "root" and not _section.get():
        return "the images"
    return f"{_dashes.get()}{_section.get()}{name}"


def check_precision_name(precision: str) -> None:
    names = "fp32, tf32, bf16 or fp16"
    check_settings((option("precision"), precision, precision in _PRECISIONS, names))


@contextmanager
def _setting(variable: ContextVar[str], value: str) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


options_with_dashes, options_without_section = _setting(_dashes, "--"), _setting(_section, "")


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """The arguments of `ImageData` that `evaluate`, `predict` and `embed` take as well."""

    val_root: Any = None
    labels: str | Path | None = None
    image_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None
    group_column: str | None = None
    labelled: bool | None = None
    negative_labels: str | None = None
    holdout: float | None = None  # without one, `evaluate` scores out of fold
    near_copies: bool = True
    download_dir: str | Path = "data"
    image_size: int | None = None
    eval_crop: float | None = None
    crop_mode: str | None = None
    channels: int | None = None
    intensity: inputs.Ranges | None = None
    mean: inputs.Numbers | None = None
    std: inputs.Numbers | None = None
    batch_size: int | None = None  # by default one that suits the device
    num_workers: int | None = None
    max_bad_share: float = 0.1

    def __post_init__(self) -> None:
        crop, workers, bad = self.eval_crop, self.num_workers or 0, self.max_bad_share
        if self.image_size is not None:
            check_sizes(MAX_SIDE, **{option("image_size"): self.image_size})
        most, negative, held = MAX_PROCESSES, self.negative_labels, self.holdout
        batch = self.batch_size
        check_settings(
            (option("eval_crop"), crop, crop is None or 0 < crop <= 1, "in (0, 1]"),
            (option("holdout"), held, held is None or 0 < held < 1, "between 0 and 1"),
            (option("batch_size"), batch, batch is None or batch >= 1, "positive"),
            (option("num_workers"), workers, 0 <= workers <= most, f"0 to {most}"),
            (option("max_bad_share"), bad, 0 <= bad <= 1, "a fraction from 0 to 1"),
            (option("negative_labels"), negative, negative in _NEGATIVE, "unlabelled or classes"),
        )
        local_path(self.download_dir or ".", option("download_dir"))
        inputs.checked_crop_mode(self.crop_mode, option(""))
        if self.channels is not None:
            inputs.checked_channels(self.channels, option(""))
        inputs.checked_intensity(self.intensity, self.channels, option(""))
        for value, check in ((self.mean, inputs.checked_mean), (self.std, inputs.checked_std)):
            if value is not None:
                check(value, self.channels, option(""))
        if self.labelled is False and (self.labels or self.label_column):
            unused = f"{option('labels')} and {option('label_column')}"
            raise BadValue(f"{option('labelled')} is false, so unset {unused}")

    @property
    def names_a_column(self) -> bool:
        return any((self.image_column, self.label_column, self.split_column, self.group_column))

    @property
    def named_split_column(self) -> str | None:
        return None if self.split_column == NO_COLUMN else self.split_column

    def eval_crop_for(self, own_crop: float, own: inputs.Inputs) -> float:
        """The crop for a model with these settings. A new mode for whole images crops nothing."""
        wants_all = self.crop_mode in ("squash", "border") and self.crop_mode != own.crop_mode
        return self.eval_crop or (1.0 if wants_all else own_crop)

    def checked_root(self, given: Any) -> Any:
        """Return `as_root(given)`, if these options suit it."""
        root = as_root(given)
        if is_named(root) and (
            self.val_root or self.labels or self.names_a_column or self.labelled is False
        ):
            names = ", ".join(map(option, ("val_root", "labels", "labelled")))
            raise BadValue(f"{names} and columns are for folders, not for {root}")
        if self.labels and not is_folder(root):
            raise BadValue(
                f"{option('labels')} is for a folder of images, not for {describe(root)}"
            )
        if self.labels and not Path(self.labels).expanduser().is_file():
            raise MissingFile(f"there is no table {self.labels}")
        if self.val_root is not None and is_named(as_root(self.val_root)):
            raise BadValue(f"{option('val_root')} cannot be a named set")
        return root
