"""Print the results of `evaluate`."""

from collections.abc import Mapping, Sequence
from typing import Any

from recipes.features.scores import describe_interval
from recipes.support.summary import printable

CLASSIFIERS = {"classifier": "its own classifier", "knn": "kNN", "linear": "logistic regression"}
HEADINGS = ["Model", "Pixels", "Classified by", "Fitted on", "Images", "Top-1", "95% interval"]
HEADINGS += ["Without look-alikes", "Balanced", "Majority", "Weakest"]
_WEAKEST = 3  # classes; the results hold all


def table_rows(results: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    """The table's rows, one for each model and each way to classify its features."""
    rows = []
    for result in results:
        unknown = "" if result["trained_on_known_images"] else " (trained on unknown images)"
        lead = [printable(result["model"]) + unknown, str(result["image_size"])]
        for kind in (kind for kind in CLASSIFIERS if f"{kind}_top1" in result):
            by_class = result[f"{kind}_per_class"]
            weakest = sorted(by_class, key=by_class.get)[:_WEAKEST]
            rows.append(
                [
                    *lead,
                    CLASSIFIERS[kind],
                    result[f"{kind}_fitted_on"],
                    f"{result[f'{kind}_images']:,}",
                    f"{result[f'{kind}_top1']:.1%}",
                    describe_interval(*result[f"{kind}_interval"]),
                    _distinct_cell(result, kind),
                    f"{result[f'{kind}_balanced']:.1%}",
                    f"{result[f'{kind}_majority']:.1%}",
                    ", ".join(f"{printable(name)} {by_class[name]:.0%}" for name in weakest),
                ]
            )
            lead = ["", ""]
    return rows


def _distinct_cell(result: Mapping[str, Any], kind: str) -> str:
    count = result.get(f"{kind}_distinct_images")
    if count is None or count == result[f"{kind}_images"]:
        return "not searched" if count is None else "the same"
    return f"{result[f'{kind}_distinct_top1']:.1%} of {count:,}" if count else "none left"


def print_table(results: Sequence[Mapping[str, Any]]) -> None:
    rows = [HEADINGS, *table_rows(results)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
