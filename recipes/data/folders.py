"""Find the images, classes and splits in a folder."""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path

import numpy as np
from lightning.pytorch.utilities import rank_zero_warn

from recipes.data.holdout import hold_out
from recipes.data.images import UNLABELLED, Images, Splits, prefix_of
from toolkit.errors import BadValue, MissingFile

_LEGACY_EXTENSIONS = (  # those that release 0.1.0 found
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif"),
    *(".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"),
)
EXTENSIONS = (*_LEGACY_EXTENSIONS, ".heic", ".heif", ".hif")
CACHE_FOLDER = "layerwise-cache"
TRAINING = ("train", "training")
VALIDATION = ("val", "valid", "validation", "test")  # in order of preference
_CLUTTER = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN")
_LOOSE = ""
_WAYS_IN = {
    (".csv", ".tsv"): "Give a table as data.labels, or as data.root",
    (".parquet", ".tar"): "Give shards by a pattern, such as data.root 'DIR/*.parquet'",
    (".zip", ".gz", ".tgz", ".xz", ".7z", ".rar"): "Unpack archives first",
    (".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf"): "Convert camera raw files to TIFF",
}
_ANY_WAY_IN = (
    "For DICOM, arrays and other formats, give a Dataset that reads them as data.root "
    "(see docs/data.md)"
)


class NoImages(BadValue):
    pass


class FolderListing:
    """The images below a folder, sorted, under the name of the top-level folder that holds them."""

    def __init__(self, root: Path, legacy: bool = False) -> None:
        if not root.is_dir():
            raise MissingFile(f"there is no folder {root}")
        self.root = root
        self.by_folder: dict[str, list[str]] = defaultdict(list)
        self.ignored = 0
        self.depth = 0  # parts in the longest path below the root
        self._extensions = _LEGACY_EXTENSIONS if legacy else EXTENSIONS
        self._others: Counter[str] = Counter()  # by extension
        self._walk(str(root), _LOOSE, ())
        count = sum(map(len, self.by_folder.values()))
        found = f"found {count:,} images in {root} ({self.ignored:,} other files ignored)"
        if not count:
            raise NoImages(found + self._about_the_others())
        if self._others.total() > count:
            rank_zero_warn(found + self._about_the_others())

    def _about_the_others(self) -> str:
        if not (commonest := self._others.most_common(5)):
            return ""
        kinds = ", ".join(f"{count:,} {kind or 'without extension'}" for kind, count in commonest)
        ways = [way for ours, way in _WAYS_IN.items() if any(k in ours for k, _ in commonest)]
        return f": {kinds}. {'. '.join([*ways, _ANY_WAY_IN])}"

    def _walk(self, folder: str, top: str, above: tuple[str, ...]) -> None:
        real = os.path.realpath(folder)
        if real in above:  # a link to one of its own parents
            return
        with os.scandir(folder) as scan:
            entries = sorted(scan, key=attrgetter("name"))
        has_images = False
        for entry in entries:
            if entry.name == CACHE_FOLDER:
                continue
            if entry.name.startswith(_CLUTTER):
                inside = os.walk(entry.path) if entry.is_dir() else [(None, None, [entry])]
                self.ignored += sum(len(files) for *_, files in inside)
            elif entry.is_dir():
                # macOS spells accents as two characters, other systems as one.
                name = top or unicodedata.normalize("NFC", entry.name)
                self._walk(entry.path, name, (*above, real))
            elif entry.name.lower().endswith(self._extensions):
                self.by_folder[top].append(entry.path)
                has_images = True
            else:
                self.ignored += 1
                _, dot, extension = entry.name.lower().rpartition(".")
                self._others[dot and dot + extension] += 1
        self.depth = max(self.depth, has_images * (len(above) + 1))

    @property
    def paths(self) -> list[str]:
        return [path for paths in self.by_folder.values() for path in paths]

    @property
    def classes(self) -> list[str]:
        return sorted(self.by_folder.keys() - {_LOOSE})

    def images(self, classes: list[str]) -> Images:
        index = {name: label for label, name in enumerate(classes)}
        labels = np.repeat(
            [index.get(name, UNLABELLED) for name in self.by_folder],
            [len(paths) for paths in self.by_folder.values()],
        )
        return Images.from_files(self.paths, labels, prefix_of(self.root))


def open_folder(
    root: Path, val_root: Path | None, labelled: bool | None, holdout: float, legacy: bool = False
) -> Splits:
    """With `legacy`, the files and the hold-out are those of release 0.1.0."""
    train_folder, val_folder, note = _split_folders(root, val_root)
    train = FolderListing(train_folder, legacy)
    val = None if val_folder is None else FolderListing(val_folder, legacy)
    ignored = train.ignored + (val.ignored if val else 0)

    doubt = doubt_of_classes(train, val, labelled)
    if doubt and labelled:
        raise BadValue(f"data.labelled is true, but {doubt}")
    if doubt:
        note += f"; kNN and the probe are off, as {doubt}"
        return Splits(train.images([]), val.images([]) if val else None, (), ignored, note)

    classes = train.classes
    if loose := sum(len(side.by_folder.get(_LOOSE, ())) for side in (train, val) if side):
        note += f"; {loose:,} images outside the class folders have no label"
    if val is None:
        kept, held, how = hold_out(train.images(classes), classes, holdout, legacy)
        return Splits(kept, held, classes, ignored, note + how)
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


def training_folder(root: Path) -> Path:
    return _split_folders(root, None)[0]


def _split_folders(root: Path, val_root: Path | None) -> tuple[Path, Path | None, str]:
    """The training folder, the validation folder, and a note on what was chosen."""
    entries = sorted(root.iterdir()) if root.is_dir() else []
    visible = [e for e in entries if not e.name.startswith((*_CLUTTER, CACHE_FOLDER))]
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


def doubt_of_classes(
    train: FolderListing, val: FolderListing | None, labelled: bool | None
) -> str | None:
    """Why the folders are not classes, if they are not."""
    if labelled is False:
        return "data.labelled is false"
    if len(train.classes) < 2:
        return f"{train.root} has fewer than two class folders"
    if labelled or (val and val.classes):
        return None
    hint = "(set data.labelled to true if the top folders are classes)"
    if _LOOSE in train.by_folder:
        return f"some images lie outside the folders {hint}"
    return f"the folders are nested {hint}" if train.depth > 2 else None
