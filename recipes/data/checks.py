"""Refuse a data module's settings where they make no sense."""

from pathlib import Path
from typing import TYPE_CHECKING

from recipes.augment import Augment
from recipes.limits import MAX_BATCH_VALUES, MAX_PROCESSES, MAX_SIDE, MAX_VIEWS, check_settings
from toolkit.errors import BadValue

if TYPE_CHECKING:
    from recipes.data.module import ImageData

DEFAULT_BATCH_SIZE, DEFAULT_CACHE_GB = 256, 50.0
BOTH_BATCH_SIZES = (
    "give data.batch_size or data.global_batch_size, not both. To take a global batch in smaller "
    "parts, raise trainer.accumulate_grad_batches"
)
_STORAGES = ("auto", "device", "stream")


def check_data(data: "ImageData", views: list[Augment] | None) -> None:
    whole, workers = data.global_batch_size, data.num_workers or 0
    if whole is not None and data.batch_size != DEFAULT_BATCH_SIZE:
        raise BadValue(BOTH_BATCH_SIZES)
    count = 2 if views is None else sum(view.copies for view in views)
    check_settings(
        ("image_size", data.image_size, 1 <= data.image_size <= MAX_SIDE, f"1 to {MAX_SIDE:,}"),
        ("views", count, 1 <= count <= MAX_VIEWS, f"1 to {MAX_VIEWS} in all"),
        ("batch_size", data.batch_size, data.batch_size >= 1, "positive"),
        ("global_batch_size", whole, whole is None or whole >= 1, "positive"),
        ("num_workers", workers, 0 <= workers <= MAX_PROCESSES, f"0 to {MAX_PROCESSES}"),
        ("storage", data.storage, data.storage in _STORAGES, "auto, device or stream"),
        ("holdout", data.holdout, 0 < data.holdout < 1, "between 0 and 1"),
        ("eval_crop", data.eval_crop, 0 < data.eval_crop <= 1, "in (0, 1]"),
        ("bank_size", data.bank_size, data.bank_size >= 1, "positive"),
        ("max_bad_share", data.max_bad_share, 0 <= data.max_bad_share < 1, "in [0, 1)"),
        ("cache_gb", data.cache_gb, 0 < data.cache_gb < 1e9, "positive"),
        prefix="data.",
    )
    if data.cache_gb != DEFAULT_CACHE_GB and not data.cache_dir:
        raise BadValue("data.cache_gb limits a cache: give data.cache_dir too")
    has_table = data.labels or data.image_column or data.label_column
    if data.named and (
        data.val_root or has_table or data.labelled is False or data.storage == "stream"
    ):
        raise BadValue(
            f"data.val_root, labels, labelled and storage are for folders, not for {data.root}"
        )
    if data.labels and not (isinstance(data.root, Path) and data.root.is_dir()):
        raise BadValue(f"data.labels is for a folder of images, not for {data.name}")
    if data.labelled is False and (data.labels or data.label_column):
        raise BadValue("data.labelled is false, so unset data.labels and data.label_column")


def check_batch(data: "ImageData", processes: int, accumulation: int) -> None:
    setting = "batch_size" if data.global_batch_size is None else "global_batch_size"
    found, needed = len(data.splits.train), data.batch_size * processes * accumulation
    if found < needed:
        raise BadValue(
            f"{data.name} has {found} training images, fewer than one global batch of "
            f"{needed} ({data.batch_size} x {processes} processes x {accumulation} "
            f"accumulated): lower data.{setting}"
        )
    pixels = data.batch_size * sum((view.size or 0) ** 2 for view in data.views)
    if (values := pixels * data.inputs.channels) > MAX_BATCH_VALUES:
        raise BadValue(
            f"the views of one batch hold {values:,} values, past the limit of "
            f"{MAX_BATCH_VALUES:,}: lower data.{setting}, or their number or size"
        )
