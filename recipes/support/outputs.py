"""The one way to write an output: claim it, work beside it, and publish it without overwriting.

What belongs to an unfinished output NAME is hidden beside it, as `.NAME.*`. This needs no torch.
"""

import glob
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from recipes.support.paths import (
    EXPORT_CONFIG,
    EXPORT_ONNX,
    EXPORT_PROCESSOR,
    EXPORT_PROGRAM,
    EXPORT_TRAINED_ON,
    EXPORT_WEIGHTS,
    REPORT_PAGE,
    REPORT_TABLES,
    local_path,
)
from toolkit.errors import ExistingFile, FolderInUse
from toolkit.support.files import errors_naming, fresh_file, partial_path

_LOCK_SECONDS = 6  # a killed command's data workers may keep its lock for five
_EXPORT = (
    EXPORT_WEIGHTS,
    EXPORT_ONNX,
    EXPORT_PROGRAM,
    EXPORT_PROCESSOR,
    EXPORT_TRAINED_ON,
    EXPORT_CONFIG,
)
_REPORT = (*(f"{name}.csv" for name in REPORT_TABLES), REPORT_PAGE)


@contextmanager
def claimed(output: Path, lock: Path) -> Iterator[None]:
    """Keep other commands off `output`. The system drops the lock with a killed process."""
    new_folders = [folder for folder in lock.parents if not folder.exists()]
    held = FileLock(lock)
    with errors_naming(output):
        lock.parent.mkdir(parents=True, exist_ok=True)
        if lock.is_symlink():
            lock.unlink()
        try:
            held.acquire(timeout=_LOCK_SECONDS)
        except Timeout:
            raise FolderInUse(
                f"another command is writing {output}: stop it, or choose another name. If it has "
                f"ended, remove {lock}"
            ) from None
    try:
        yield
    finally:
        with suppress(OSError):
            lock.unlink()
        held.release()
        with suppress(OSError):
            for folder in new_folders:
                folder.rmdir()  # which fails if it holds anything


@dataclass(frozen=True)
class NewFile:
    path: Path

    @property
    def progress_prefix(self) -> str:
        """The prefix of the files that are kept beside the output until it is whole."""
        return f".{self.path.name}.progress-"

    @contextmanager
    def writing(self) -> Iterator[BinaryIO]:
        """Open the file for writing. It appears, whole, if the block ends well."""
        with errors_naming(self.path):
            with fresh_file(partial_path(self.path)) as file:
                yield file
            _publish(partial_path(self.path), self.path)
        self.forget_progress()

    def forget_progress(self) -> None:
        for file in self.path.parent.glob(f"{glob.escape(self.progress_prefix)}*"):
            file.unlink(missing_ok=True)  # another rank may be removing it too


@contextmanager
def claim_file(output: str | Path) -> Iterator[NewFile]:
    path = local_path(output, "the output")
    if path.is_dir():
        raise _exists(path)
    with claimed(path, path.with_name(f".{path.name}.lock")):
        file, unfinished = NewFile(path), partial_path(path)
        if _are_one_file(unfinished, path):  # a kill came just after it was published
            file.forget_progress()
        _remove(unfinished)
        _check_absent(path)
        try:
            yield file
        finally:
            _remove(unfinished)


@dataclass(frozen=True)
class NewFolder:
    folder: Path
    unfinished: Path
    names: Sequence[str]  # of the files that it may have; it is whole once the last is there

    def write(self, files: Mapping[str, bytes]) -> None:
        self.stage(files)
        self.publish()

    def stage(self, files: Mapping[str, bytes]) -> None:
        """Write them into `unfinished`, in place of what was there."""
        with errors_naming(self.folder):
            _remove(self.unfinished)
            self.unfinished.mkdir()
            for name, content in files.items():
                with fresh_file(self.unfinished / name) as file:
                    file.write(content)

    def publish(self) -> None:
        """Publish a new folder in one step, or the files in order into one that exists."""
        with errors_naming(self.folder):
            if not self.folder.is_dir():
                _check_absent(self.folder)
                self.unfinished.rename(self.folder)  # which fails if that holds anything by now
                return
            _check_absent(*(self.folder / name for name in self.names))
            for name in self.names:
                if (self.unfinished / name).exists():
                    _publish(self.unfinished / name, self.folder / name)

    def discard(self) -> None:
        """Remove the unfinished files, and any that a kill left published without the last."""
        if not (self.unfinished.is_symlink() or (self.folder / self.names[-1]).exists()):
            for name in self.names:
                if _are_one_file(self.unfinished / name, self.folder / name):
                    (self.folder / name).unlink()
        _remove(self.unfinished)


def claim_export(output: str | Path) -> AbstractContextManager[NewFolder]:
    """Claim a folder. It may hold no file of an export: an old ONNX file would pass as new."""
    return _claim_folder(output, _EXPORT, "export", "")


def claim_report(output: str | Path) -> AbstractContextManager[NewFolder]:
    """Claim a report's folder, which may hold an export too."""
    return _claim_folder(output, _REPORT, "report", ".report")


@contextmanager
def _claim_folder(
    output: str | Path, names: Sequence[str], kind: str, suffix: str
) -> Iterator[NewFolder]:
    folder = local_path(output, "the output")
    # An existing folder may be a disk of its own, or the only place where one may write.
    place = folder / kind if folder.is_dir() else folder.with_name(folder.name + suffix)
    with claimed(folder, place.with_name(f".{place.name}.lock")):
        new = NewFolder(folder, partial_path(place), names)
        new.discard()
        _check_absent(*([folder / name for name in names] if folder.is_dir() else [folder]))
        try:
            yield new
        finally:
            new.discard()


def _publish(unfinished: Path, path: Path) -> None:
    """Publish a file by a hard link, which unlike a rename never replaces another."""
    try:
        os.link(unfinished, path)
    except OSError:  # it exists, or the disk has no hard links
        _check_absent(path)
        unfinished.rename(path)


def _check_absent(*paths: Path) -> None:
    for path in paths:
        if os.path.lexists(path):
            raise _exists(path)


def _exists(path: Path) -> ExistingFile:
    return ExistingFile(f"{path} exists already: remove it or choose another name")


def _are_one_file(first: Path, second: Path) -> bool:
    with suppress(OSError):
        return os.path.samestat(first.lstat(), second.lstat())
    return False


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
