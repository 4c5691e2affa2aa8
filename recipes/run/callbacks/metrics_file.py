"""`metrics.csv`, continued across restarts."""

import csv
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor

from recipes.run.metrics import FILE, read_rows
from toolkit.support.files import write_atomically

_FLUSH_STEPS = 100


class MetricsFile(CSVLogger):
    """Keeps the folder's rows from before `first_step`, which Lightning's logger would delete.

    Only as a CSVLogger does its folder become the Trainer's `log_dir`.
    """

    def __init__(self, folder: Path, first_step: int) -> None:
        super().__init__(folder.parent, name="", version=folder.name)
        self.path, self.first_step = folder / FILE, first_step
        self.latest: dict[str, Any] = {}
        self._rows: list[dict[str, Any]] = []
        self._columns: list[str] = []

    @property
    def experiment(self) -> Any:
        return self

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """Log nothing, as `config.yaml` has the settings."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        step = len(self._rows) if step is None else step
        row = {name: v.item() if isinstance(v, Tensor) else v for name, v in metrics.items()}
        self._rows.append(row | {"step": step})
        if (step + 1) % _FLUSH_STEPS == 0:
            self.save()

    def save(self) -> None:
        if not self._rows:
            return
        self.latest.update(item for row in self._rows for item in row.items())
        if self.latest.keys() <= set(self._columns):
            with self.path.open("a", newline="", encoding="utf-8") as file:
                csv.DictWriter(file, self._columns).writerows(self._rows)
        else:
            self._rewrite()
        self._rows = []

    def finalize(self, status: str) -> None:
        if status != "failed":  # the report has saved them, unless the run was refused at its start
            self.save()

    def _rewrite(self) -> None:
        rows = [*read_rows(self.path, None if self._columns else self.first_step), *self._rows]
        self._columns = sorted(set().union(*rows))
        writer = csv.DictWriter(text := io.StringIO(), self._columns)
        writer.writeheader()
        writer.writerows(rows)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self.path, text.getvalue().encode())
