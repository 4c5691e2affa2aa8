"""Print the results of `evaluate`."""

from collections.abc import Mapping, Sequence
from typing import Any

from recipes.support.summary import printable

_JUDGES = {"knn": "kNN", "linear": "logistic regression", "classifier": "its own classifier"}
_WEAKEST = 3  # classes; the results hold all


def print_table(results: Sequence[Mapping[str, Any]]) -> None:
    """A row for each model and each way to classify its features."""
    rows = [["Model", "Pixels", "Classified by", "Top-1", "95% interval", "Balanced", "Weakest"]]
    for result in results:
        lead = [printable(result["model"]), str(result["image_size"])]
        for judge in (judge for judge in _JUDGES if f"{judge}_top1" in result):
            low, high = result[f"{judge}_interval"]
            by_class = result[f"{judge}_per_class"]
            weakest = sorted(by_class, key=by_class.get)[:_WEAKEST]
            rows.append(
                [
                    *lead,
                    _JUDGES[judge],
                    f"{result[f'{judge}_top1']:.1%}",
                    f"{100 * low:.1f} to {high:.1%}",
                    f"{result[f'{judge}_balanced']:.1%}",
                    ", ".join(f"{printable(name)} {by_class[name]:.0%}" for name in weakest),
                ]
            )
            lead = ["", ""]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
