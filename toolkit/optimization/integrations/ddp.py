"""Keep late gradients in step under DDP, and let the ranks share Muon's products."""

from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from toolkit.optim import Muon
from toolkit.optimization.build.inspection import is_zero, wrapper_chain
from toolkit.optimization.helper import Helper
from toolkit.support.lightning_internals import averages_weights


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


class SharedMuon(Helper):
    """Gives each Muon DDP's process group, where all ranks have the same weights and gradients."""

    def __init__(self, trainer: Trainer, parts: list[Optimizer]) -> None:
        model: Any = trainer.model
        # ZeRO has given each rank other parameters already.
        chains = [chain for chain in map(wrapper_chain, parts) if not any(map(is_zero, chain))]
        muons = [one for *_, one in chains if isinstance(one, Muon) and one.process_group is None]
        are_equal = muons and not (model.parameters_to_ignore or averages_weights(trainer))
        self.muons = muons if are_equal else []
        for muon in self.muons:
            muon.process_group = model.process_group

    def teardown(self, *_: Any, **__: Any) -> None:
        super().teardown()
        for muon in self.muons:
            muon.process_group = None
