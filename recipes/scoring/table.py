"""Print the results of `evaluate`."""

from collections.abc import Mapping, Sequence
from typing import Any

from recipes.inference.scores import describe_interval
from recipes.support.summary import printable

JUDGES = {"knn": "kNN", "linear": "logistic regression", "classifier": "its own classifier"}
HEADINGS = ["Model", "Pixels", "Classified by", "Images", "Top-1", "95% interval", "Balanced"]
HEADINGS += ["Majority", "Weakest"]
_WEAKEST = 3  # classes; the results hold all


def table_rows(results: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    """One for each model and each way to classify its features."""
    rows = []
    for result in results:
        lead = [printable(result["model"]), str(result["image_size"])]
        for judge in (judge for judge in JUDGES if f"{judge}_top1" in result):
            by_class = result[f"{judge}_per_class"]
            weakest = sorted(by_class, key=by_class.get)[:_WEAKEST]
            rows.append(
                [
                    *lead,
                    JUDGES[judge],
                    f"{result[f'{judge}_images']:,}",
                    f"{result[f'{judge}_top1']:.1%}",
                    describe_interval(*result[f"{judge}_interval"]),
                    f"{result[f'{judge}_balanced']:.1%}",
                    f"{result[f'{judge}_majority']:.1%}",
                    ", ".join(f"{printable(name)} {by_class[name]:.0%}" for name in weakest),
                ]
            )
            lead = ["", ""]
    return rows


def print_table(results: Sequence[Mapping[str, Any]]) -> None:
    rows = [HEADINGS, *table_rows(results)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
