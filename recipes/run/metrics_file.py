"""`metrics.csv`, continued across restarts."""

import csv
import io
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.loggers.csv_logs import ExperimentWriter
from lightning.pytorch.loggers.logger import rank_zero_experiment

from recipes.run.report.metrics import read_rows
from toolkit.support.files import write_whole


class MetricsFile(CSVLogger):
    """Keeps the folder's rows from before `first_step`, which Lightning's logger would delete."""

    def __init__(self, folder: Path, first_step: int) -> None:
        super().__init__(folder.parent, name="", version=folder.name)
        self.writer = _Writer(folder, first_step)

    @property
    @rank_zero_experiment
    def experiment(self) -> ExperimentWriter:
        self._experiment = self.writer
        return self.writer


class _Writer(ExperimentWriter):
    def __init__(self, folder: Path, first_step: int) -> None:
        # The parent's constructor would make the folder and delete the file.
        self.log_dir, self.metrics, self.hparams = str(folder), [], {}
        self.path, self.first_step = folder / self.NAME_METRICS_FILE, first_step
        self.latest: dict[str, Any] = {}
        self._columns: list[str] = []

    def log_hparams(self, params: dict[str, Any]) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        super().log_hparams(params)

    def save(self) -> None:
        rows: list[dict[str, Any]] = self.metrics
        if not rows:
            return
        self.latest.update(item for row in rows for item in row.items())
        if self.latest.keys() <= set(self._columns):
            with self.path.open("a", newline="", encoding="utf-8") as file:
                csv.DictWriter(file, self._columns).writerows(rows)
        else:
            self._rewrite(rows)
        self.metrics = []

    def _rewrite(self, new: list[dict[str, Any]]) -> None:
        rows = [*read_rows(self.path, None if self._columns else self.first_step), *new]
        self._columns = sorted(set().union(*rows))
        writer = csv.DictWriter(text := io.StringIO(), self._columns)
        writer.writeheader()
        writer.writerows(rows)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(self.path, text.getvalue().encode())
