"""Read a run's logged metrics back. This needs no torch."""

import csv
import io
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

FILE = "metrics.csv"
Metrics = dict[str, tuple[list[int], list[float]]]  # name: steps and values


def read_rows(
    path: Path, end: int | None = None, starts: tuple[str, ...] = ("",)
) -> Iterator[dict[str, str]]:
    """The filled cells of each row before step `end`. What a kill has cut off is left out.

    Only the step, and the columns whose names have one of these `starts`, are read.
    """
    if not path.is_file():
        return
    whole_lines = path.read_text(encoding="utf-8-sig", errors="replace").rpartition("\n")[0]
    rows = csv.reader(io.StringIO(whole_lines))
    header = next(rows, [])
    columns = [(n, name) for n, name in enumerate(header) if name.startswith((*starts, "step"))]
    for row in (row for row in rows if len(row) == len(header)):
        cells = {name: row[n] for n, name in columns if row[n]}
        try:
            step, *_ = int(cells["step"]), *map(float, cells.values())
        except (KeyError, ValueError):
            continue
        if end is None or step < end:
            yield cells


def read_metrics(
    runs: Iterable[tuple[str, int | None]], starts: tuple[str, ...] = ("",)
) -> Metrics:
    """Join the metrics of run folders, each up to the step at which the next took over."""
    metrics: Metrics = defaultdict(lambda: ([], []))
    for folder, end in runs:
        for row in read_rows(Path(folder, FILE), end, starts):
            step = int(row.pop("step"))
            for name, value in row.items():
                metrics[name][0].append(step)
                metrics[name][1].append(float(value))
    return dict(metrics)
