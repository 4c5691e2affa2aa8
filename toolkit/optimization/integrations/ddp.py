"""Keep weights that are unfrozen in mid-run in step across DDP ranks."""

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from torch.nn.parallel import DistributedDataParallel

from toolkit.optimization.helper import Helper


class LateGradientSync(Helper):
    """DDP averages only what was trainable when it wrapped the model; this averages the rest."""

    def __init__(self, model: DistributedDataParallel) -> None:
        self.model = model
        self.frozen_at_first = [param for param in model.parameters() if not param.requires_grad]

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.model.require_backward_grad_sync:  # still accumulating
            return
        pending, group = [], self.model.process_group
        for param in self.frozen_at_first:
            if param.requires_grad:
                if param.grad is None:
                    param.grad = torch.zeros_like(param)
                param.grad /= dist.get_world_size(group)
                pending.append(dist.all_reduce(param.grad, group=group, async_op=True))
        for work in pending:
            work.wait()
