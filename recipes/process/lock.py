"""Keep other runs out of a run's folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from recipes.migrate import is_a_runs_config
from recipes.support.paths import BEST, CHECKPOINT, CONFIG
from toolkit.errors import ExistingFile, FolderInUse

_LOCK = ".lock"
_LOCK_SECONDS = 6  # a killed run's data workers may keep its lock for five


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """The system drops the lock with the process, so a kill leaves none behind."""
    ours = [(folder / name).exists() for name in (_LOCK, CHECKPOINT)]
    written = CONFIG, "metrics.csv", "report.html", BEST
    theirs = [name for name in written if (folder / name).exists()]
    if theirs and not any(ours) and not is_a_runs_config(folder / CONFIG):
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
