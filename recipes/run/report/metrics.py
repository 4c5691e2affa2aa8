"""Read the logged metrics back."""

import csv
import io
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

Metrics = dict[str, tuple[list[int], list[float]]]  # name: steps and values


def read_rows(path: Path, end: int | None = None) -> Iterator[dict[str, str]]:
    """The filled cells of each row before step `end`. What a kill has cut off is left out."""
    if not path.is_file():
        return
    whole_lines = path.read_text(encoding="utf-8", errors="replace").rpartition("\n")[0]
    for row in csv.DictReader(io.StringIO(whole_lines)):
        cells = {name: value for name, value in row.items() if value != ""}
        try:
            step, *_ = int(cells["step"]), *map(float, cells.values())
        except (KeyError, TypeError, ValueError):
            continue
        if end is None or step < end:
            yield cells


def read_metrics(runs: Iterable[tuple[str, int | None]]) -> Metrics:
    """Join the metrics of run folders, each up to the step at which the next took over."""
    metrics: Metrics = defaultdict(lambda: ([], []))
    for folder, end in runs:
        for row in read_rows(Path(folder, "metrics.csv"), end):
            step = int(row.pop("step"))
            for name, value in row.items():
                metrics[name][0].append(step)
                metrics[name][1].append(float(value))
    return dict(metrics)
