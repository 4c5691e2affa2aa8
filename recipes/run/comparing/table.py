"""The table of a comparison, with one row for the seeds of each setting."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import yaml

from recipes.run.comparing.runs import LOSS, LoggedRun
from recipes.run.comparing.settings import differing
from recipes.support.summary import printable

# The figures that are printed: a heading, and a factor and a format for the values.
SHOWN = {
    "val/top1": ("Top-1, %", 100, ".2f"),
    "val/knn_top1": ("kNN, %", 100, ".2f"),
    "val/probe_top1": ("Probe, %", 100, ".2f"),
    LOSS: ("Loss", 1, ".3f"),
    "steps": ("Steps", 1, ",.0f"),
    "minutes": ("Minutes", 1, ".1f"),
}
_STOCK_PACKAGE = re.compile(r"^(toolkit|recipes|torch|lightning)(\.[a-z_]+)*\.(?=[A-Z]\w*$)")


@dataclass(frozen=True)
class Row:
    """Finished runs that differ in their seed alone, or one unfinished run."""

    settings: dict[str, Any]  # those of the table's that it has
    runs: list[LoggedRun]

    @property
    def is_finished(self) -> bool:
        return self.runs[0].is_finished

    def mean_and_std(self, figure: str) -> tuple[float | None, float | None]:
        """The mean and the sample standard deviation over the seeds, where those are known."""
        values = [run.figures[figure] for run in self.runs if figure in run.figures]
        if len(values) < len(self.runs):
            return None, None
        with np.errstate(invalid="ignore", over="ignore"):  # a run may have diverged
            return float(np.mean(values)), float(np.std(values, ddof=1)) if values[1:] else None


class Table:
    """The rows of some runs, with the `keys` of the settings that differ and the `figures`."""

    def __init__(self, runs: Sequence[LoggedRun]) -> None:
        by_key = differing([run.settings for run in runs])
        self.keys = list(by_key)
        self.figures = list(dict.fromkeys(name for run in runs for name in run.figures))
        rows: dict[tuple[Any, ...], Row] = {}
        repeats = Counter[tuple[str, str]]()
        for place, run in enumerate(runs):
            settings = {key: values[place] for key, values in by_key.items() if place in values}
            text = yaml.safe_dump(settings)
            # A seed that comes twice is no second sample, so it starts another row.
            repeats[text, str(run.seed)] += run.is_finished
            identity = (text, repeats[text, str(run.seed)]) if run.is_finished else (place,)
            rows.setdefault(identity, Row(settings, [])).runs.append(run)
        self.rows = list(rows.values())

    def records(self) -> list[dict[str, Any]]:
        """Each row with its settings' whole keys, and every figure with its `_std`."""
        records = []
        for row in self.rows:
            record: dict[str, Any] = {
                "runs": [run.name for run in row.runs],
                "finished": row.is_finished,
            }
            record["seeds"] = [run.seed for run in row.runs]
            record |= {key: row.settings.get(key) for key in self.keys}
            for figure in self.figures:
                record[figure], record[f"{figure}_std"] = row.mean_and_std(figure)
            records.append(record)
        return records

    def csv_rows(self) -> Iterator[list[Any]]:
        """The records' values. Settings are spelt out, as the CSV would round a small lr to 0."""
        for row, record in zip(self.rows, self.records(), strict=True):
            record |= dict(zip(self.keys, self._settings_of(row), strict=True))
            record |= {key: as_text(record[key]) for key in ("runs", "finished", "seeds")}
            yield list(record.values())

    def _settings_of(self, row: Row) -> list[str]:
        return [as_text(row.settings[key]) if key in row.settings else "" for key in self.keys]

    def notes(self) -> list[str]:
        """Sentences that say how to read the table."""
        notes = []
        if any(row.runs[1:] for row in self.rows):
            notes.append("Several seeds give their mean ± their standard deviation.")
        if not all(row.is_finished for row in self.rows):
            notes.append("An unfinished run gives its latest values, and is in no mean.")
        if objects := {key for row in self.rows for run in row.runs for key in run.objects}:
            names = printable(", ".join(sorted(objects)))
            notes.append(f"Given as objects in Python, so they may differ unseen: {names}.")
        return notes

    def cells(self) -> list[list[str]]:
        """The headings and the rows, to be read by people."""
        shown = [figure for figure in SHOWN if figure in self.figures]
        settings = [printable(_shortest(key, self.keys)) for key in self.keys]
        cells = [["Run", *settings, "Seeds", *(SHOWN[figure][0] for figure in shown)]]
        for row in self.rows:
            name = printable(row.runs[0].name) + (", ..." if row.runs[1:] else "")
            name += "" if row.is_finished else " (unfinished)"
            values = self._settings_of(row)
            figures = [_figure(row, figure) for figure in shown]
            cells.append([name, *map(printable, values), str(len(row.runs)), *figures])
        return cells


def as_text(value: Any) -> str:
    """A setting as it would be typed in an option."""
    if isinstance(value, str):
        return _STOCK_PACKAGE.sub("", value)
    text = yaml.safe_dump([value], default_flow_style=True, width=np.inf, allow_unicode=True)
    return text.strip()[1:-1]


def _shortest(key: str, keys: Sequence[str]) -> str:
    """The shortest end of a dotted key that no other key has."""
    parts = key.split(".")
    ends = (".".join(parts[start:]) for start in reversed(range(len(parts))))
    return next((end for end in ends if sum(f".{k}".endswith(f".{end}") for k in keys) == 1), key)


def _figure(row: Row, figure: str) -> str:
    (_, factor, form), (mean, std) = SHOWN[figure], row.mean_and_std(figure)
    if mean is None:
        return ""
    if std is None or (figure == "steps" and std == 0):
        return f"{factor * mean:{form}}"
    return f"{factor * mean:{form}} ± {factor * std:{form}}"
