"""The precision of a run that has not set one."""

from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins import MixedPrecision, Precision

from recipes.encoder.backbones import Architecture
from toolkit.support.devices import cpu_multiplies

_MOSTLY_PRODUCTS = ("resnet", "vit", "deit", "dinov2")  # how such stock models' names begin


class DefaultPrecision(Callback):
    """Chooses bf16-mixed if every rank's device gains by it, and else 16-mixed on a GPU.

    It asks once the ranks have started, since CUDA does not survive the fork that starts them in
    a notebook.
    """

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        strategy, device = trainer.strategy, trainer.strategy.root_device.type
        # FSDP and DeepSpeed bring precision plugins of their own.
        if device not in ("cuda", "cpu") or type(strategy.precision_plugin) is not Precision:
            return
        if device == "cuda":
            gains = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            gains = cpu_multiplies(torch.bfloat16) and _gains_on_a_cpu(pl_module.architecture)
        if strategy.reduce_boolean_decision(gains, all=True):
            strategy.precision_plugin = MixedPrecision("bf16-mixed", device)
        elif device == "cuda":
            strategy.precision_plugin = MixedPrecision("16-mixed", device)


def _gains_on_a_cpu(backbone: Architecture) -> bool:
    """Whether the backbone is a stock ResNet or ViT. A CPU's bfloat16 speeds up only products.

    The shallow ResNet of `cifar10/fast`, with GELU in place of ReLU, is slower in it.
    """
    is_stock = not backbone.is_own and "act_layer" not in backbone.args
    return is_stock and backbone.name.startswith(_MOSTLY_PRODUCTS)
