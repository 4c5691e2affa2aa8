"""BatchNorm over the batches of all GPUs."""

from typing import cast

from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import TorchSyncBatchNorm
from timm.layers import convert_sync_batchnorm
from torch import nn


class SyncNorms(TorchSyncBatchNorm):
    """Trainer plugin for BatchNorm over all GPUs. On CPUs, where DDP rejects it, it does nothing.

    torch's own conversion, and its reversal, drop the activation in timm's combined layers.
    """

    def apply(self, model: nn.Module) -> nn.Module:
        # The weights are still on the CPU here, but the module already names their next device.
        if cast(LightningModule, model).device.type == "cpu":
            return model
        kinds = {name: type(layer) for name, layer in model.named_modules(remove_duplicate=False)}
        model = convert_sync_batchnorm(model)
        for name, layer in model.named_modules():
            if isinstance(layer, nn.SyncBatchNorm):
                vars(layer).setdefault("replaced", kinds[name])  # for rules that name a type
        return model

    def revert(self, model: nn.Module) -> nn.Module:
        return model
