"""Run `on_train_epoch_start` again for an epoch that is resumed in its middle."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from lightning.pytorch import Callback, Trainer
from torch import nn
from torch.optim import Optimizer

from toolkit.loop.own_weights import stored_tensors
from toolkit.optimization.helper import Helper
from toolkit.support.devices import local_shard
from toolkit.support.lightning_internals import callbacks_of, set_callbacks, wrapped_optimizers
from toolkit.support.shadowing import do_nothing, shadowed


@contextmanager
def once_more(trainer: Trainer, caller: Callback) -> Iterator[None]:
    """Let the epoch's start hooks run again, without changing what the checkpoint holds.

    So weights and optimizers stay as they were loaded, and a callback with a state is left out.
    """
    callbacks = callbacks_of(trainer)
    stateless = [c for c in callbacks if not isinstance(c, Helper) and not c.state_dict()]
    with ExitStack() as stack:
        stack.callback(set_callbacks, trainer, callbacks)
        set_callbacks(trainer, [caller, *stateless])
        stack.enter_context(_keeping_the_weights(trainer.lightning_module))
        stack.enter_context(shadowed(trainer.strategy, "setup_optimizers", do_nothing))
        for optimizer in trainer.optimizers:
            stack.enter_context(_keeping_the_settings(optimizer))
        for optimizer in (*trainer.optimizers, *wrapped_optimizers(trainer)):
            stack.enter_context(shadowed(optimizer, "add_param_group", do_nothing))
        yield


@contextmanager
def _keeping_the_weights(module: nn.Module) -> Iterator[None]:
    copies = {
        name: local_shard(tensor.detach()).to("cpu", copy=True)
        for name, tensor in stored_tensors(module)
    }
    yield
    for name, tensor in stored_tensors(module):
        if name in copies:
            local_shard(tensor.detach()).copy_(copies[name])


@contextmanager
def _keeping_the_settings(optimizer: Optimizer) -> Iterator[None]:
    settings = [(group, dict(group)) for group in optimizer.param_groups]
    yield
    for group, kept in settings:
        group.update(kept)
