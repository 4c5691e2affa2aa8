"""What a finished run says about whether it helped."""

from collections.abc import Mapping
from typing import Any

from recipes.run.callbacks.best import Score, judged_by
from recipes.support.paths import BEST

# The names of the kNN before the first step: of random weights, and of trained ones.
UNTRAINED, AT_THE_START = "untrained encoder", "at the start"


def harm(method: Any, metrics: Mapping[str, float], baselines: Mapping[str, float]) -> list[str]:
    """A sentence for each accuracy that ends below the kNN with which the run began."""
    start = baselines.get(AT_THE_START, baselines.get(UNTRAINED))
    if start is None:
        return []
    way_out = ""
    if AT_THE_START in baselines:
        way_out = f" The config {'finetune' if method.supervised else 'adapt'} is gentler."
    names = {"val/knn_top1": "kNN accuracy"}
    names |= {method.accuracy_name: "classifier's accuracy"} if method.supervised else {}
    return [
        f"This run ends below its start: its {name} is {metrics[key]:.1%}, and kNN gave "
        f"{start:.1%} before it trained.{way_out}"
        for key, name in names.items()
        if metrics.get(key, start) < start - 1e-6
    ]


def about_the_best(method: Any, metrics: Mapping[str, float], best: Score | None) -> list[str]:
    if best is None or metrics.get(judged_by(method), 1) >= best.accuracy - 1e-6:
        return []
    return [f"{BEST} holds the weights of step {best.step:,}, which scored {best.accuracy:.1%}."]
