"""Read the logged metrics back."""

import csv
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

Metrics = dict[str, tuple[list[int], list[float]]]  # name: steps and values


def read_metrics(runs: Iterable[tuple[str, int | None]]) -> Metrics:
    """Join the metrics of run folders, each up to the step at which the next took over."""
    metrics: Metrics = defaultdict(lambda: ([], []))
    for folder, end in runs:
        path = Path(folder, "metrics.csv")
        if not path.is_file():
            continue
        with path.open(newline="") as file:
            for row in csv.DictReader(file):
                step = int(row.pop("step"))
                for name, value in row.items():
                    if value and (end is None or step < end):
                        metrics[name][0].append(step)
                        metrics[name][1].append(float(value))
    return dict(metrics)
