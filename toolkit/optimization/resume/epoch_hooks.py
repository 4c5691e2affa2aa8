"""Run `on_train_epoch_start` again for an epoch that is resumed in its middle."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import torch
from lightning.pytorch import Trainer
from torch.nn.parameter import is_lazy

from toolkit.optimization.helper import Helper
from toolkit.support.devices import local_shard
from toolkit.support.lightning_internals import callbacks_of
from toolkit.support.lightning_loop import run_epoch_start_hooks


def repeat_epoch_start(trainer: Trainer) -> None:
    """For what the hooks set up in this process. What the checkpoint holds must not move twice.

    So weights and the optimizers' settings are put back, and a callback with a state is left out.
    """
    callbacks = [
        c for c in callbacks_of(trainer) if not isinstance(c, Helper) and not c.state_dict()
    ]
    with _keeping_the_stored_state(trainer):
        run_epoch_start_hooks(trainer, callbacks)


@contextmanager
def _keeping_the_stored_state(trainer: Trainer) -> Iterator[None]:
    module = trainer.lightning_module
    stored = module.state_dict(keep_vars=True).keys()  # not buffers that are left unsaved
    copies = {
        name: local_shard(tensor.detach()).to("cpu", copy=True)
        for name, tensor in _tensors(module)
        if name in stored and not is_lazy(tensor)
    }
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    settings = [
        {k: v for k, v in group.items() if k not in ("params", "param_names")} for group in groups
    ]
    yield
    for name, tensor in _tensors(module):
        if name in copies:
            local_shard(tensor.detach()).copy_(copies[name])
    for group, kept in zip(groups, settings, strict=True):
        group.update(kept)


def _tensors(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    return chain(module.named_parameters(), module.named_buffers())
