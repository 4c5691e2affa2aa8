"""Choose a run's folder, and remember that it has finished."""

import json
import secrets
import time
from pathlib import Path
from typing import Any

from recipes.process import slurm
from recipes.support.paths import CONFIG
from toolkit.errors import BadValue
from toolkit.support.files import write_atomically

_FINISHED = ".finished"
_LIMITS = ("max_epochs", "max_steps", "max_time")
# Only another run would differ in these.
_IDENTITY = ("seed_everything", "model.class_path", "model.backbone", "model.pretrained")


def new_folder(root: Path, name: str) -> Path:
    return root / f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def job_folder(root: Path, name: str, command: str) -> Path | None:
    """Under SLURM, a folder that this command finds again after a requeue, and no other does."""
    if not slurm.is_active():
        return None
    folder = root / f"{name}-{slurm.run_id(command)}"
    return folder if slurm.was_requeued() or not (folder / CONFIG).exists() else None


def check_same_run(folder: Path, changes: dict[str, tuple[Any, Any]]) -> None:
    for key in _IDENTITY:
        if key in changes:
            raise BadValue(
                f"{folder} holds another run: its {key} is {changes[key][0]}, not "
                f"{changes[key][1]}. Give this one a run_dir of its own"
            )


def mark_finished(folder: Path, settings: dict[str, Any]) -> None:
    write_atomically(folder / _FINISHED, _limits(settings))


def mark_unfinished(folder: Path) -> None:
    (folder / _FINISHED).unlink(missing_ok=True)


def has_finished(folder: Path, settings: dict[str, Any] | None = None) -> bool:
    """Whether it got as far as its report; with `settings`, under their limits."""
    mark = folder / _FINISHED
    return mark.exists() and (settings is None or mark.read_bytes() == _limits(settings))


def _limits(settings: dict[str, Any]) -> bytes:
    return json.dumps({key: settings["trainer"][key] for key in _LIMITS}).encode()
