"""Find the images, classes and splits in a folder."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from recipes.data.images import UNLABELLED, Images, Splits
from toolkit.errors import BadValue, MissingFile

EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif"),
    *(".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"),
)
TRAINING = ("train", "training")
VALIDATION = ("val", "valid", "validation", "test")  # in order of preference
_CLUTTER = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN")
_LOOSE = ""


class FolderListing:
    """The images below a folder, sorted, under the name of the top-level folder that holds them."""

    def __init__(self, root: Path) -> None:
        if not root.is_dir():
            raise MissingFile(f"there is no folder {root}")
        self.root = root
        self.by_folder: dict[str, list[str]] = defaultdict(list)
        self.ignored = 0
        self.nested = False
        self._walk(str(root), _LOOSE, ())
        if not self.by_folder:
            raise BadValue(f"found 0 images in {root} ({self.ignored:,} other files ignored)")

    def _walk(self, folder: str, top: str, above: tuple[str, ...]) -> None:
        real = os.path.realpath(folder)
        if real in above:  # a link to one of its own parents
            return
        with os.scandir(folder) as scan:
            entries = sorted(scan, key=lambda entry: entry.name)
        for entry in entries:
            if entry.name.startswith(_CLUTTER):
                inside = os.walk(entry.path) if entry.is_dir() else [(None, None, [entry])]
                self.ignored += sum(len(files) for *_, files in inside)
            elif entry.is_dir():
                # macOS spells accents as two characters, other systems as one.
                name = top or unicodedata.normalize("NFC", entry.name)
                self._walk(entry.path, name, (*above, real))
            elif entry.name.lower().endswith(EXTENSIONS):
                self.by_folder[top].append(entry.path)
                self.nested |= len(above) > 1
            else:
                self.ignored += 1

    @property
    def classes(self) -> list[str]:
        return sorted(self.by_folder.keys() - {_LOOSE})

    def images(self, classes: list[str]) -> Images:
        index = {name: label for label, name in enumerate(classes)}
        labels = np.repeat(
            [index.get(name, UNLABELLED) for name in self.by_folder],
            [len(paths) for paths in self.by_folder.values()],
        )
        return Images.from_files([p for paths in self.by_folder.values() for p in paths], labels)


def open_folder(root: Path, val_root: Path | None, labelled: bool | None, holdout: float) -> Splits:
    train_folder, val_folder, note = _split_folders(root, val_root)
    train = FolderListing(train_folder)
    val = None if val_folder is None else FolderListing(val_folder)
    ignored = train.ignored + (val.ignored if val else 0)

    doubt = "data.labelled is false" if labelled is False else _doubt(train, val, bool(labelled))
    if doubt and labelled:
        raise BadValue(f"data.labelled is true, but {doubt}")
    if doubt:
        note += f"; kNN and the probe are off, as {doubt}"
        return Splits(train.images([]), val.images([]) if val else None, (), ignored, note)

    classes = train.classes
    if loose := sum(len(side.by_folder.get(_LOOSE, ())) for side in (train, val) if side):
        note += f"; {loose:,} images outside the class folders have no label"
    if val is None:
        kept, held = _hold_out(train.images(classes), holdout)
        note += "; validation is a seeded hold-out" if held else "; too few to hold any out"
        return Splits(kept, held, classes, ignored, note)
    if not val.classes:
        note += f"; kNN and the probe are off, as {val.root} has no class folders"
    _check_classes_are_known(val, classes, train.root)
    return Splits(train.images(classes), val.images(classes), classes, ignored, note)


def open_test_folder(root: Path, val_root: Path | None, classes: Sequence[str]) -> Images | None:
    """The split named test, unless there is none or it serves for validation."""
    train, val, _ = _split_folders(root, val_root)
    folder = next((e for e in root.iterdir() if e.name.lower() == "test" and e.is_dir()), None)
    if folder is None or train == root or folder == val:
        return None
    test = FolderListing(folder)
    if classes:
        _check_classes_are_known(test, classes, train)
    return test.images(list(classes))


def _check_classes_are_known(split: FolderListing, classes: Sequence[str], train: Path) -> None:
    if unknown := sorted(set(split.classes) - set(classes)):
        raise BadValue(f"{split.root} has classes that {train} lacks: {', '.join(unknown)}")


def _split_folders(root: Path, val_root: Path | None) -> tuple[Path, Path | None, str]:
    """The training folder, the validation folder, and a note on what was chosen."""
    entries = sorted(root.iterdir()) if root.is_dir() else []
    visible = [entry for entry in entries if not entry.name.startswith(_CLUTTER)]
    train, val = (
        next((e for name in names for e in visible if e.name.lower() == name and e.is_dir()), None)
        for names in (TRAINING, VALIDATION)
    )
    others = [entry for entry in visible if entry != train and entry.is_dir()] if train else []
    # With several siblings and no validation split, "train" is a class, like "bus" and "car".
    if train is None or (val is None and others and not any(map(Path.is_dir, train.iterdir()))):
        return root, val_root, ""
    val = val_root or val
    note = f"; splits {train.name} and {val.name}" if val else f"; split {train.name}"
    if unused := [entry.name for entry in others if entry != val]:
        note += f" (not used: {', '.join(unused)})"
    return train, val, note


def _doubt(train: FolderListing, val: FolderListing | None, insisted: bool) -> str | None:
    """Why the folders are not classes, if they are not."""
    if len(train.classes) < 2:
        return f"{train.root} has fewer than two class folders"
    if insisted or (val and val.classes):
        return None
    hint = "(set data.labelled to true if the top folders are classes)"
    if _LOOSE in train.by_folder:
        return f"some images lie outside the folders {hint}"
    return f"the folders are nested {hint}" if train.nested else None


def _hold_out(images: Images, share: float) -> tuple[Images, Images | None]:
    """The same images in every run, whatever its seed: a share of each class, but never all."""
    labels = images.labels.numpy()
    shuffled = np.random.default_rng(0).permutation(len(labels))
    order = shuffled[labels[shuffled].argsort(kind="stable")]
    held = np.zeros(len(labels), bool)
    for members in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        if labels[members[0]] != UNLABELLED:
            held[members[: min(max(round(share * len(members)), 1), len(members) - 1)]] = True
    val = images.take(np.flatnonzero(held)) if held.any() else None
    return images.take(np.flatnonzero(~held)), val
