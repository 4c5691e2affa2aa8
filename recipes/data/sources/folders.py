"""Find the images, classes and splits in a folder."""

import os
import unicodedata
from collections import Counter, defaultdict
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

import numpy as np
from lightning.pytorch.utilities import rank_zero_warn

from recipes.data.images import UNLABELLED, Images, prefix_of
from recipes.data.sources.part import GIVEN, TRAINING, VALIDATION, Part
from recipes.support.data_options import option
from toolkit.errors import BadValue, MissingFile

EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".heic", ".heif", ".hif"),
    *(".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"),
)
CACHE_FOLDER = "layerwise-cache"
_CLUTTER = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN")
_LOOSE = ""
_ADVICE = {
    (".csv", ".tsv"): "Give a table as {labels}, or as {root}",
    (".parquet", ".tar"): "Give shards by a pattern, such as 'DIR/*.parquet'",
    (".zip", ".gz", ".tgz", ".xz", ".7z", ".rar"): "Unpack archives first",
    (".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf"): "Convert camera raw files to TIFF",
}
_GENERAL_ADVICE = (
    "For DICOM, arrays and other formats, give a Dataset that reads them as {root} "
    "(see docs/data.md)"
)


class FolderListing:
    """The images below a folder, sorted, under the name of the top-level folder that holds them."""

    def __init__(self, root: Path) -> None:
        if not root.is_dir():
            raise MissingFile(f"there is no folder {root}")
        self.root = root
        self.by_folder: dict[str, list[str]] = defaultdict(list)
        self.ignored = 0
        self.depth = 0  # parts in the longest path below the root
        self._others: Counter[str] = Counter()  # by extension
        self._walk(str(root), _LOOSE, ())
        count = sum(map(len, self.by_folder.values()))
        found = f"found {count:,} images in {root} ({self.ignored:,} other files ignored)"
        if not count:
            raise BadValue(found + self._about_the_others())
        if self._others.total() > count:
            rank_zero_warn(found + self._about_the_others())

    def _about_the_others(self) -> str:
        if not (commonest := self._others.most_common(5)):
            return ""
        kinds = ", ".join(f"{count:,} {kind or 'without extension'}" for kind, count in commonest)
        ways = [way for ours, way in _ADVICE.items() if any(k in ours for k, _ in commonest)]
        advice = ". ".join([*ways, _GENERAL_ADVICE])
        return f": {kinds}. {advice.format(labels=option('labels'), root=option('root'))}"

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
            elif entry.name.lower().endswith(EXTENSIONS):
                self.by_folder[top].append(entry.path)
                has_images = True
            else:
                self.ignored += 1
                _, dot, extension = entry.name.lower().rpartition(".")
                self._others[dot and dot + extension] += 1
        if has_images:
            self.depth = max(self.depth, len(above) + 1)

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

    def part(self, labelled: bool) -> Part:
        classes = self.classes if labelled else []
        return Part(self.images(classes), classes)


def folder_parts(root: Path, val_root: Path | None, labelled: bool | None) -> dict[str, Part]:
    train_folder, val_folder, unused = _split_folders(root, val_root)
    train = FolderListing(train_folder)
    val = None if val_folder is None else FolderListing(val_folder)
    doubt = _why_no_classes(train, val, labelled)
    ignored = train.ignored + (val.ignored if val else 0)
    note = "" if train_folder == root else _describe_splits(train_folder, val_folder, unused)
    part = replace(train.part(not doubt), ignored=ignored, why_no_labels=doubt)
    parts = {"train": replace(part, note=note, unused_folders=unused)}
    if val:
        parts[GIVEN] = val.part(not doubt)
    test = next((entry for entry in root.iterdir() if entry.name.lower() == "test"), None)
    if test and train_folder != root and test != val_folder and has_image_files(test):
        parts["test"] = FolderListing(test).part(not doubt)
    return parts


def has_image_files(folder: Path) -> bool:
    for _, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(_CLUTTER)]
        if any(name.lower().endswith(EXTENSIONS) and name[0] != "." for name in files):
            return True
    return False


def training_folder(root: Path) -> Path:
    return _split_folders(root, None)[0]


def _split_folders(root: Path, val_root: Path | None) -> tuple[Path, Path | None, list[str]]:
    """The training folder, the validation folder, and the names of the others."""
    entries = sorted(root.iterdir()) if root.is_dir() else []
    visible = [e for e in entries if not e.name.startswith((*_CLUTTER, CACHE_FOLDER))]
    train, val = (
        next((e for name in names for e in visible if e.name.lower() == name and e.is_dir()), None)
        for names in (TRAINING, VALIDATION)
    )
    others = [entry for entry in visible if entry != train and entry.is_dir()] if train else []
    # With several siblings and no validation split, "train" is a class, like "bus" and "car".
    if train is None or (val is None and others and not any(map(Path.is_dir, train.iterdir()))):
        return root, val_root, []
    val = val_root or val
    return train, val, [entry.name for entry in others if entry != val]


def _describe_splits(train: Path, val: Path | None, unused: list[str]) -> str:
    note = f"; splits {train.name} and {val.name}" if val else f"; split {train.name}"
    return f"{note} (not used: {', '.join(unused)})" if unused else note


def _why_no_classes(
    train: FolderListing, val: FolderListing | None, labelled: bool | None
) -> str | None:
    """Why the folders are not classes, if they are not."""
    if labelled is False:
        return f"{option('labelled')} is false"
    if len(train.classes) < 2:
        return f"{train.root} has fewer than two class folders"
    if labelled or (val and val.classes):
        return None
    hint = f"(set {option('labelled')} to true if the top folders are classes)"
    if _LOOSE in train.by_folder:
        return f"some images lie outside the folders {hint}"
    return f"the folders are nested {hint}" if train.depth > 2 else None
