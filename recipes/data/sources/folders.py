"""Find the images, classes and splits in a folder."""

import os
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import replace
from operator import attrgetter, methodcaller
from pathlib import Path
from typing import Any

import numpy as np

from recipes.data.cache import CACHE_FOLDER
from recipes.data.images import UNLABELLED, Images, prefix_of
from recipes.data.sources.labels import class_name, in_order
from recipes.data.sources.part import Part
from recipes.data.sources.split_names import GIVEN, TRAIN, VALIDATION, split_named, splits_in
from recipes.support.data_options import option
from recipes.support.rank_zero import rank_zero_warn
from toolkit.errors import BadValue, MissingFile

EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".heic", ".heif", ".hif"),
    *(".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"),
)
_CLUTTER = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN")
_LOOSE = ""
_ADVICE = {
    (".csv", ".tsv", ".jsonl"): "Give a table as {labels}, or as {root}",
    (".parquet", ".tar"): "Give shards by a pattern, such as 'DIR/*.parquet'",
    (".zip", ".gz", ".tgz", ".xz", ".7z", ".rar"): "Unpack archives first",
    (".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf"): "Convert camera raw files to TIFF",
}
_GENERAL_ADVICE = (
    "For DICOM, arrays and other formats, give a Dataset that reads them as {root} "
    "(see docs/data.md)"
)


in_folder_order = methodcaller("replace", os.sep, "\0")  # a key for sorting paths


def _walk(root: Path) -> Iterator[tuple[tuple[str, ...], list[os.DirEntry[str]]]]:
    """Yield each folder once, as the names that lead to it, with its files and its clutter.

    Links come last, so a folder that is also there itself goes by its own path.
    """
    seen = set(map(str, root.resolve().parents))
    waiting: deque[tuple[str, tuple[str, ...]]] = deque([(str(root), ())])
    while waiting:
        folder, names = waiting.popleft()
        if (real := os.path.realpath(folder)) in seen:
            continue
        seen.add(real)
        with os.scandir(folder) as scan:
            entries = sorted(scan, key=attrgetter("name"))
        files = []
        for entry in entries:
            if not entry.is_dir() or entry.name.startswith(_CLUTTER):
                files.append(entry)
            elif entry.name != CACHE_FOLDER:
                add = waiting.append if entry.is_symlink() else waiting.appendleft
                add((entry.path, (*names, entry.name)))
        yield names, files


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
        self._in_top_folders = 0  # images that are neither loose nor nested
        for folders, files in _walk(root):
            self._add(folders, files)
        self._put_in_order()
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

    def _add(self, folders: tuple[str, ...], files: list[os.DirEntry[str]]) -> None:
        images = []
        for entry in files:
            if entry.name.startswith(_CLUTTER):
                inside = os.walk(entry.path) if entry.is_dir() else [(None, None, [entry])]
                self.ignored += sum(len(files) for *_, files in inside)
            elif entry.name.lower().endswith(EXTENSIONS):
                images.append(entry.path)
            else:
                self.ignored += 1
                _, dot, extension = entry.name.lower().rpartition(".")
                self._others[dot and dot + extension] += 1
        if images:
            self.by_folder[class_name(folders[0]) if folders else _LOOSE] += images
            self.depth = max(self.depth, len(folders) + 1)
            self._in_top_folders += len(images) if len(folders) == 1 else 0

    def _put_in_order(self) -> None:
        if self._in_top_folders < sum(map(len, self.by_folder.values())):
            for paths in self.by_folder.values():
                paths.sort(key=in_folder_order)
        groups = sorted(self.by_folder.items(), key=lambda group: in_folder_order(group[1][0]))
        self.by_folder = dict(groups)

    @property
    def looks_labelled(self) -> bool:
        return self._in_top_folders > sum(map(len, self.by_folder.values())) / 2

    @property
    def paths(self) -> list[str]:
        return [path for paths in self.by_folder.values() for path in paths]

    @property
    def classes(self) -> list[str]:
        return in_order(self.by_folder.keys() - {_LOOSE})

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
    folders = chosen_folders(root, val_root)
    listings = {split: FolderListing(folder) for split, folder in folders.items()}
    doubt = _why_no_classes(listings[TRAIN], listings.get(GIVEN), labelled)
    parts = {split: listing.part(not doubt) for split, listing in listings.items()}
    ignored = sum(listings[split].ignored for split in (TRAIN, GIVEN) if split in listings)
    parts[TRAIN] = replace(parts[TRAIN], ignored=ignored, why_no_labels=doubt)
    if folders[TRAIN] != root:
        used = [folders[split] for split in (TRAIN, GIVEN) if split in folders]
        unused = [folder.name for folder in _subfolders(root) if folder not in used]
        note = f"; split{'s' * (len(used) - 1)} {' and '.join(folder.name for folder in used)}"
        note += f" (not used: {', '.join(unused)})" if unused else ""
        parts[TRAIN] = replace(parts[TRAIN], note=note, unused_folders=unused)
    return parts


def chosen_folders(root: Path, val_root: Path | None) -> dict[str, Path]:
    """The folders for training, validation and testing."""
    folders = split_folders(root)
    chosen = {TRAIN: folders.get(TRAIN, root)}
    if val := val_root or next((folders[name] for name in VALIDATION if name in folders), None):
        chosen[GIVEN] = val
    if folders.get("test", val) != val and has_image_files(folders["test"]):
        chosen["test"] = folders["test"]
    return chosen


def has_image_files(folder: Path) -> bool:
    names = (entry.name for _, files in _walk(folder) for entry in files)
    return any(name.lower().endswith(EXTENSIONS) and name[0] != "." for name in names)


def split_folders(root: Path) -> dict[str, Path]:
    """The subfolder of each split, if one of them is for training."""
    folders = _subfolders(root)
    named: dict[Any, Path] = {split_named(folder.name): folder for folder in reversed(folders)}
    words = [splits_in(folder.name) for folder in folders]
    if len(folders) > 1 and all(len(some) == 1 for some in words):  # as in train_images
        by_word = {min(some): folder for some, folder in zip(words, folders, strict=True)}
        named = by_word if len(by_word) == len(folders) else named
    splits = {split: folder for split, folder in named.items() if split}
    if TRAIN not in splits:
        return {}
    # With siblings and no other split, a flat "train" is a class, like "bus" and "car".
    is_class = len(splits) == 1 < len(folders) and not _subfolders(splits[TRAIN])
    return {} if is_class else splits


def _subfolders(root: Path) -> list[Path]:
    with os.scandir(root) as entries:
        names = sorted(entry.name for entry in entries if entry.is_dir())
    return [root / name for name in names if not name.startswith((*_CLUTTER, CACHE_FOLDER))]


def _why_no_classes(
    train: FolderListing, val: FolderListing | None, labelled: bool | None
) -> str | None:
    """Why the folders are not classes, if they are not."""
    if labelled is False:
        return f"{option('labelled')} is false"
    if len(train.classes) < 2:
        return f"{train.root} has fewer than two class folders"
    if labelled or (val and val.classes) or train.looks_labelled:
        return None
    return (
        f"most images are loose or in nested folders (set {option('labelled')} to true if the top "
        "folders are classes)"
    )
