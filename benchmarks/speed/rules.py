"""`param_groups` and layer decay, on a ViT of any depth."""

from functools import partial
from typing import Any

import timm
import torch
from timm.optim import param_groups_layer_decay, param_groups_weight_decay

from benchmarks.speed import OURS, Contest, Contests, Costs, Material
from benchmarks.speed.timing import race
from toolkit import layer_decay, param_groups


def rule_contests(material: Material) -> Contests:
    name = material.optimized[-1]
    for feature, decay in (("param_groups", None), ("layer_decay", 0.75)):
        yield Contest(feature, "Python", name, 24, "blocks", partial(_groups, name, decay))


def _groups(name: str, decay: float | None, depth: int) -> Costs:
    with torch.device("meta"):
        model: Any = timm.create_model(name, depth=depth)
    listed = model.no_weight_decay()
    if decay is None:
        theirs = partial(param_groups_weight_decay, model, 0.05, listed)
        return race({OURS: partial(param_groups, model), "timm": theirs})
    theirs = partial(param_groups_layer_decay, model, 0.05, listed, layer_decay=decay)
    return race(
        {OURS: lambda: param_groups(model, layer_decay(model, decay), lr=1), "timm": theirs}
    )
