"""Find runs' folders, and read what each has logged."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from recipes.config.keys import Settings
from recipes.migrate.configs import is_a_runs_config, read_migrated_config
from recipes.run import metrics, run_dir
from recipes.support.paths import CHECKPOINT, CONFIG, local_path
from recipes.support.secrets import without_secrets
from recipes.support.summary import printable
from recipes.support.yaml_text import objects_in, read_text
from toolkit.errors import BadValue, MissingFile

LOSS = "train/loss"
_SCORES = (LOSS, "val/")  # how their names start
_SECONDS, _SPEED = "perf/seconds", "perf/images_per_second"


@dataclass(frozen=True)
class LoggedRun:
    """A run's settings without their secrets, and its curves through all its resumes."""

    name: str
    settings: Settings
    objects: list[str]  # the settings that were given in Python, and that its config lacks
    curves: metrics.Metrics
    final: dict[str, float]  # the scores that it has ended with, if it says so
    is_finished: bool
    has_all_folders: bool  # of the runs that it continues

    @classmethod
    def read(cls, folder: Path) -> Self:
        earlier = run_dir.earlier_folders(folder)
        curves = metrics.read_metrics([*earlier, (str(folder), None)], (*_SCORES, "perf/"))
        final = run_dir.final_metrics(folder) or {}
        if final and not curves:
            warnings.warn(
                f"{printable(str(folder))} has no curves, as its {metrics.FILE} is missing or no "
                "longer as the run wrote it",
                stacklevel=1,
            )
        return cls(
            str(folder),
            without_secrets(read_migrated_config(folder / CONFIG)),
            objects_in(read_text(folder / CONFIG)),
            curves,
            {name: value for name, value in final.items() if name.startswith(_SCORES)},
            run_dir.has_finished(folder) or _has_finished_without_a_mark(folder),
            all(Path(one, metrics.FILE).is_file() for one, _ in earlier),
        )

    @property
    def seed(self) -> Any:
        return self.settings.get("seed_everything")

    @cached_property
    def figures(self) -> dict[str, float]:
        """The steps, the minutes if they are known, and each score's last value."""
        trained, _ = self.curves.get(_SPEED) or self.curves.get(LOSS, ([-1], []))
        figures: dict[str, float] = {"steps": trained[-1] + 1} if self.curves else {}
        if (minutes := self.minutes_at(trained[-1:])) is not None:
            figures["minutes"] = float(minutes[0])
        scores = (name for name in self.curves if name.startswith(_SCORES))
        return figures | {name: self.curves[name][1][-1] for name in scores} | self.final

    def minutes_at(self, steps: list[int]) -> NDArray[np.float64] | None:
        """The minutes of training up to each step, unless a part of the run has no record."""
        ends, seconds = self.curves.get(_SECONDS, ([], []))
        if not (ends and self.has_all_folders and ends == self.curves.get(_SPEED, [[]])[0]):
            return None
        return np.interp(steps, [-1, *ends], np.cumsum([0, *seconds]) / 60)


def _has_finished_without_a_mark(folder: Path) -> bool:
    """Whether a run of format 1, which left no mark, has finished by its report."""
    report = folder / "report.html"
    is_old = not is_a_runs_config(folder / CONFIG)
    return is_old and report.is_file() and b" steps, finished" in report.read_bytes()


def find_runs(given: Iterable[str | Path]) -> list[Path]:
    """The folders of the runs that are given, or that lie below a folder that is. Each is once."""
    found: dict[Path, Path] = {}
    others = []
    for path in (local_path(one, "a run") for one in given):
        if not path.exists():
            raise MissingFile(f"there is no run {path}")
        if not (folders := _runs_at(path)):
            others.append(printable(str(path)))
        for folder in folders:
            found.setdefault(folder.resolve(), folder)
    why = f"a run's folder holds {CONFIG} and {metrics.FILE}"
    if not found:
        raise BadValue(f"there is no run in {', '.join(others) or 'an empty list'}: {why}")
    if others:  # such as a job's log, which `runs/*` matches too
        warnings.warn(f"{', '.join(others)} left out, as {why}", stacklevel=1)
    return list(found.values())


def _runs_at(path: Path) -> list[Path]:
    own = path if path.is_dir() else path.parent
    if _is_a_run(own):
        return [own]
    below = [file.parent for file in path.rglob(CONFIG)] if path.is_dir() else []
    return sorted(filter(_is_a_run, below))


def _is_a_run(folder: Path) -> bool:
    has_trained = any((folder / name).is_file() for name in (metrics.FILE, CHECKPOINT))
    return is_a_runs_config(folder / CONFIG) or (has_trained and (folder / CONFIG).is_file())
