"""Choose a run's folder, keep other runs out of it, and remember that it has finished."""

import json
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from recipes.run import slurm
from toolkit.errors import BadValue, ExistingFile, FolderInUse
from toolkit.support.files import write_whole

CHECKPOINT, BEST, CONFIG = "last.ckpt", "best.ckpt", "config.yaml"
_FINISHED, _LOCK = ".finished", ".lock"
_LIMITS = ("max_epochs", "max_steps", "max_time")
# Only another run would differ in these.
_IDENTITY = ("seed_everything", "model.class_path", "model.backbone", "model.pretrained")
_LOCK_SECONDS = 6  # a killed run's data workers may keep its lock for five


def new_folder(root: Path, name: str) -> Path:
    return root / f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def job_folder(root: Path, name: str, arguments: Sequence[str]) -> Path | None:
    """Under SLURM, a folder that this command finds again after a requeue, and no other does."""
    if not slurm.is_active():
        return None
    folder = root / f"{name}-{slurm.run_id(arguments)}"
    return folder if slurm.was_requeued() or not (folder / CONFIG).exists() else None


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """The system drops the lock with the process, so a kill leaves none behind."""
    ours = [(folder / name).exists() for name in (_LOCK, CHECKPOINT)]
    written = CONFIG, "metrics.csv", "report.html", BEST
    theirs = [name for name in written if (folder / name).exists()]
    if theirs and not any(ours) and not _starts_as_ours(folder / CONFIG):
        raise ExistingFile(f"{folder} holds a {theirs[0]} that a run would replace: use another")
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / _LOCK)
    try:
        lock.acquire(timeout=_LOCK_SECONDS)
    except Timeout:
        raise FolderInUse(f"another run is using {folder}: stop it, or use another") from None
    try:
        yield
    finally:
        lock.release()


def _starts_as_ours(config: Path) -> bool:
    return config.is_file() and config.read_bytes().startswith(b"# lightning.pytorch==")


def check_same_run(folder: Path, changes: dict[str, tuple[Any, Any]]) -> None:
    for key in _IDENTITY:
        if key in changes:
            raise BadValue(
                f"{folder} holds another run: its {key} is {changes[key][0]}, not "
                f"{changes[key][1]}. Give this one a run_dir of its own"
            )


def mark_finished(folder: Path, settings: dict[str, Any]) -> None:
    write_whole(folder / _FINISHED, _limits(settings))


def mark_unfinished(folder: Path) -> None:
    (folder / _FINISHED).unlink(missing_ok=True)


def has_finished(folder: Path, settings: dict[str, Any] | None = None) -> bool:
    """Whether it got as far as its report; with `settings`, under their limits."""
    mark = folder / _FINISHED
    return mark.exists() and (settings is None or mark.read_bytes() == _limits(settings))


def _limits(settings: dict[str, Any]) -> bytes:
    return json.dumps({key: settings["trainer"][key] for key in _LIMITS}).encode()
