"""A finished run's final scores, and its verdict on whether it helped."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from recipes.data.splits.groups import group_numbers
from recipes.data.splits.sides import Splits
from recipes.features.scores import describe_interval, interval, majority
from recipes.methods.base.accuracies import balanced_name
from recipes.run.callbacks.best import KNN, Score, selection_metric
from recipes.support.paths import BEST

# Among a run's baselines: the kNN before the first step, of random weights and of trained ones.
UNTRAINED, AT_THE_START = "untrained encoder", "at the start"
NAMES = {KNN: "kNN", "val/probe_top1": "linear probe", "val/top1": "classifier"}


class Figure(NamedTuple):
    title: str
    accuracy: float
    details: str = ""


def starts(method: Any, metrics: Mapping[str, Any]) -> dict[str, float]:
    """A run's baselines from its metrics before the first step: by their names, but for kNN's."""
    names = balanced_name(KNN), method.accuracy_name, balanced_name(method.accuracy_name)
    found = {name: float(metrics[name]) for name in names if name in metrics}
    if KNN in metrics:
        found[AT_THE_START if method.pretrained else UNTRAINED] = float(metrics[KNN])
    return found


def knn_baselines(baselines: Mapping[str, float]) -> dict[str, float]:
    return {name: value for name, value in baselines.items() if not name.startswith("val/")}


def figures(
    metrics: Mapping[str, float],
    baselines: Mapping[str, float],
    splits: Splits | None,
    is_whole: bool,
) -> list[Figure]:
    """The accuracies to show. `is_whole` says that validation sees every image, as kNN does."""
    found = [Figure(f"kNN top-1, {n}", value) for n, value in knn_baselines(baselines).items()]
    if scored := splits and splits.val and splits.val.labelled():
        found.insert(0, Figure("always the commonest class", majority(scored.labels)))
    for key, name in NAMES.items():
        if key in baselines:
            found.append(Figure(f"{name} top-1, {AT_THE_START}", baselines[key]))
        if key in metrics:
            details = [f"balanced {metrics[k]:.1%}" for k in [balanced_name(key)] if k in metrics]
            if scored and (is_whole or key == KNN):
                bounds = interval(metrics[key], group_numbers(scored))
                details.insert(0, f"95% interval {describe_interval(*bounds)}")
            found.append(Figure(f"{name} top-1, trained", metrics[key], ", ".join(details)))
    return found


def harm(
    method: Any,
    metrics: Mapping[str, float],
    baselines: Mapping[str, float],
    configs: Sequence[str],
) -> list[str]:
    """A sentence if a run ends below its start: by a classifier that began solved, or by kNN."""
    key, start = selection_metric(method), baselines.get(selection_metric(method))
    if start is None:
        key, start = KNN, baselines.get(AT_THE_START, baselines.get(UNTRAINED))
    if start is None or metrics.get(key, start) >= start - 1e-6:
        return []
    what = "kNN" if key.startswith("val/knn") else "classifier's"
    if key.endswith("balanced"):
        what += " balanced"
    way_out, gentle = "", "finetune" if method.supervised else "adapt"
    if AT_THE_START in baselines:
        way_out = " Try a lower lr." if gentle in configs else f" The config {gentle} is gentler."
    return [
        f"This run ends below its start: its {what} accuracy is {metrics[key]:.1%}, and was "
        f"{start:.1%} before it trained.{way_out}"
    ]


def about_the_best(
    method: Any, metrics: Mapping[str, float], best: Score | None, splits: Splits | None
) -> list[str]:
    if best and splits and splits.val_is_test:
        return [f"The test set is never used to select a model: {BEST} holds the last weights."]
    if best is None or metrics.get(selection_metric(method), 1) >= best.accuracy - 1e-6:
        return []
    return [f"{BEST} holds the weights of step {best.step:,}, which scored {best.accuracy:.1%}."]
