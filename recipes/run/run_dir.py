"""Choose a run's folder, claim it, and remember that the run has finished."""

import json
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from recipes.config.keys import leaves
from recipes.migrate.configs import is_a_runs_config
from recipes.process import slurm
from recipes.support.outputs import claimed
from recipes.support.paths import CHECKPOINT, CONFIG, checkpoint_stamp, local_path
from toolkit.errors import BadValue, ExistingFile, FolderInUse
from toolkit.support.files import write_atomically

_FINISHED = ".finished"
_EARLIER = ".earlier"  # the folders that a run continues, as its checkpoint lists them too
_UNSAVED = ".unsaved"  # from a run's start until it has a checkpoint, so that it may start again
_LIMITS = ("max_epochs", "max_steps", "max_time")
# Only another run would differ in these.
_IDENTITY = ("seed_everything", "model.class_path", "model.backbone", "model.pretrained")


def new_folder(root: Path, name: str) -> Path:
    return root / f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def choose(given: Any, root: Any, name: str, command: str) -> tuple[Path, bool]:
    """A run's folder, and whether the same command would find it again."""
    if given is not None:
        return local_path(given, "run_dir"), True
    root = local_path(root or ".", "trainer.default_root_dir")
    of_the_job = job_folder(root, name, command)
    return of_the_job or new_folder(root, name), of_the_job is not None


def job_folder(root: Path, name: str, command: str) -> Path | None:
    """A folder that only this command finds again after a SLURM requeue, or None."""
    if not slurm.is_active():
        return None
    folder = root / f"{name}-{slurm.run_id(command)}"
    return folder if slurm.was_requeued() or not (folder / CONFIG).exists() else None


@contextmanager
def claim(folder: Path, expected: str | None) -> Iterator[None]:
    """Lock a folder that is empty or a run's own. `expected` is the stamp that was read."""
    _check_is_ours(folder)  # before the lock, which may be another program's file
    with claimed(folder, folder / ".lock"):
        if checkpoint_stamp(folder) != expected:
            raise FolderInUse(f"another run has just saved in {folder}: give the command again")
        if expected is None:
            write_atomically(folder / _UNSAVED, b"")
        try:
            yield
        finally:
            if _visible(folder):
                note_checkpoint(folder)
            else:
                (folder / _UNSAVED).unlink(missing_ok=True)


def note_checkpoint(folder: Path) -> None:
    """Note that the folder holds a model or a finished run, which no new run may replace."""
    if (folder / CHECKPOINT).exists() or has_finished(folder):
        (folder / _UNSAVED).unlink(missing_ok=True)


def _visible(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.glob("[!.]*"))


def _check_is_ours(folder: Path) -> None:
    others = [
        name for name in _visible(folder) if name != CONFIG or not is_a_runs_config(folder / name)
    ]
    if others and not any((folder / name).exists() for name in (CHECKPOINT, _UNSAVED)):
        raise ExistingFile(
            f"{folder} holds {others[0]}, and no {CHECKPOINT} to continue from: give a new or an "
            "empty folder as run_dir"
        )
    for path in folder.rglob("*"):
        if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(folder.resolve()):
            raise ExistingFile(
                f"{path} is a link, through which the run could write outside its folder: remove "
                "it, or continue in a new folder with ckpt_path"
            )


def check_same_run(folder: Path, changes: dict[str, tuple[Any, Any]]) -> None:
    for key in _IDENTITY:
        if key in changes:
            raise BadValue(
                f"{folder} holds another run: its {key} is {changes[key][0]}, not "
                f"{changes[key][1]}. Give this one a run_dir of its own"
            )


def mark_finished(folder: Path, settings: dict[str, Any], metrics: dict[str, float]) -> None:
    """Write a line with the limits that the run has reached, and one with its last metrics."""
    write_atomically(
        folder / _FINISHED, b"\n".join([_limits(settings), json.dumps(metrics).encode()])
    )


def final_metrics(folder: Path) -> dict[str, float] | None:
    lines = (folder / _FINISHED).read_bytes().splitlines() if has_finished(folder) else []
    return json.loads(lines[1]) if lines[1:] else None


def note_earlier_folders(folder: Path, earlier: list[tuple[str, int]]) -> None:
    """Note each folder that a run continues, and the step at which it left that one."""
    if earlier:
        relative = [(os.path.relpath(one, folder.resolve()), end) for one, end in earlier]
        write_atomically(folder / _EARLIER, json.dumps(relative).encode())
    else:  # it may be from a start that never saved
        (folder / _EARLIER).unlink(missing_ok=True)


def earlier_folders(folder: Path) -> list[tuple[str, int]]:
    file = folder / _EARLIER
    earlier = json.loads(file.read_bytes()) if file.is_file() else []
    return [(str(folder / one), end) for one, end in earlier]


def mark_unfinished(folder: Path) -> None:
    (folder / _FINISHED).unlink(missing_ok=True)


def has_finished(folder: Path, settings: dict[str, Any] | None = None) -> bool:
    """Whether it got as far as its report; with `settings`, under their limits."""
    mark = folder / _FINISHED
    return mark.exists() and (settings is None or mark.read_bytes().startswith(_limits(settings)))


def _limits(settings: dict[str, Any]) -> bytes:
    limits = {key: settings["trainer"][key] for key in _LIMITS}
    if total := dict(leaves(settings)).get("model.optimization.total_samples"):
        limits["total_samples"] = total
    return json.dumps(limits).encode()
