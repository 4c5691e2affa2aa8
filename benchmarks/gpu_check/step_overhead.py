"""Python's time in an optimizer's step, which bounds it on a GPU: tensors too small to matter."""

from collections.abc import Callable
from functools import partial
from typing import Any

import timm
import torch
from torch import nn

from benchmarks.common import median_seconds
from toolkit import layer_decay, param_groups
from toolkit.optim import LAMB, LARS, Adamax, LaProp

OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "LARS": partial(LARS, backend="fused"),
    "LAMB": partial(LAMB, backend="fused"),
    "LaProp": partial(LaProp, backend="fused"),
    "Adamax": partial(Adamax, backend="fused"),
    "AdamW": partial(torch.optim.AdamW, fused=True),
}
# A model, and its layer decay.
LAYOUTS = {
    "ResNet-50's 161, in 2 groups": ("resnet50", None),
    "ViT-B's 152, in 28 groups": ("vit_base_patch16_224", 0.75),
}


def python_seconds(layout: tuple[str, float | None], device: str, rounds: int) -> dict[str, float]:
    """As in training, each step has new gradients at other addresses, and a new lr."""
    name, decay = layout
    with torch.device("meta"):
        model = timm.create_model(name)
    groups = param_groups(model, layer_decay(model, decay) if decay else [], lr=1e-3)
    steps = {name: _stepper(build, groups, device) for name, build in OPTIMIZERS.items()}
    return median_seconds(steps, rounds)


def _stepper(build: Callable[..., Any], like: list[dict[str, Any]], device: str) -> Any:
    def tiny(param: torch.Tensor) -> nn.Parameter:
        return nn.Parameter(torch.rand([2] * param.ndim, device=device))

    groups = [{"params": list(map(tiny, g["params"])), "adapt": g["adapt"]} for g in like]
    optimizer = build(groups, lr=1e-3, weight_decay=1e-4)

    def prepare() -> None:
        for group in optimizer.param_groups:
            group["lr"] *= 0.999
            for param in group["params"]:
                param.grad = torch.rand_like(param)
        torch.get_device_module(device).synchronize()

    step: Any = partial(optimizer.step)
    step.prepare = prepare
    return step
