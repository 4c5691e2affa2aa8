"""The results of `evaluate` as a table."""

from collections.abc import Mapping, Sequence
from typing import Any

from recipes.features.scores import describe_interval
from recipes.support.summary import printable, with_network

CLASSIFIERS = {"classifier": "its own classifier", "knn": "kNN", "linear": "logistic regression"}
_HEADINGS = ["Model", "Pixels", "Classified by", "Fitted on", "Images", "Top-1", "95% interval"]
_HEADINGS += ["Top-5", "Without look-alikes", "Balanced", "Majority", "Weakest"]
_WEAKEST = 3  # classes; the results hold all


def knn_kinds(ks: Sequence[int]) -> list[str]:
    """The starts of the results' keys for kNN at each k."""
    return ["knn"] if len(ks) == 1 else [f"knn_k{k}" for k in ks]


def classifiers_in(result: Mapping[str, Any]) -> dict[str, str]:
    """The start of the keys, and the name, of each classifier that a result scores."""
    names = {"classifier": CLASSIFIERS["classifier"]}
    ks = result.get("k", [])  # none if only its own classifier is scored
    for kind, k in zip(knn_kinds(ks), ks, strict=True):
        names[kind] = CLASSIFIERS.get(kind, f"kNN, k = {k}")
    names["linear"] = CLASSIFIERS["linear"]
    return {kind: name for kind, name in names.items() if f"{kind}_top1" in result}


def table(results: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    """The headings, and then a row for each model and each way to classify its features."""
    rows = [_HEADINGS]
    for result in results:
        unknown = "" if result["trained_on_known_images"] else " (trained on unknown images)"
        model = printable(with_network(result["model"], result["network"]))
        lead = [model + unknown, str(result["image_size"])]
        for kind, classified_by in classifiers_in(result).items():
            by_class = result[f"{kind}_per_class"]
            weakest = sorted(by_class, key=by_class.get)[:_WEAKEST]
            rows.append(
                [
                    *lead,
                    classified_by,
                    result[f"{kind}_fitted_on"],
                    f"{result[f'{kind}_images']:,}",
                    f"{result[f'{kind}_top1']:.1%}",
                    describe_interval(*result[f"{kind}_interval"]),
                    f"{result[f'{kind}_top5']:.1%}",
                    _distinct_cell(result, kind),
                    f"{result[f'{kind}_balanced']:.1%}",
                    f"{result[f'{kind}_majority']:.1%}",
                    ", ".join(f"{printable(name)} {by_class[name]:.0%}" for name in weakest),
                ]
            )
            lead = ["", ""]
    if len(results[0]["training_counts"]) > 5:
        return rows
    top5 = _HEADINGS.index("Top-5")  # which says nothing about so few classes
    return [row[:top5] + row[top5 + 1 :] for row in rows]


def _distinct_cell(result: Mapping[str, Any], kind: str) -> str:
    count = result.get(f"{kind}_distinct_images")
    if count is None or count == result[f"{kind}_images"]:
        return "not searched" if count is None else "the same"
    return f"{result[f'{kind}_distinct_top1']:.1%} of {count:,}" if count else "none left"
