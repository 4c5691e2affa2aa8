"""The precision of a run that has not set one."""

from typing import Final

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins import MixedPrecision, Precision


class MixedPrecisionOnGPUs(Callback):
    """Chooses bf16-mixed if every rank's GPU has bfloat16 natively, and else 16-mixed.

    It asks once the ranks have started, since CUDA does not survive the fork that starts them in
    a notebook.
    """

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        strategy = trainer.strategy
        # FSDP and DeepSpeed bring precision plugins of their own.
        if strategy.root_device.type == "cuda" and type(strategy.precision_plugin) is Precision:
            native = torch.cuda.is_bf16_supported(including_emulation=False)
            on_all_ranks = strategy.reduce_boolean_decision(native, all=True)
            precision: Final = "bf16-mixed" if on_all_ranks else "16-mixed"
            strategy.precision_plugin = MixedPrecision(precision, "cuda")
