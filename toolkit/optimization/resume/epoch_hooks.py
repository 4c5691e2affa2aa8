"""Run `on_train_epoch_start` again for an epoch that is resumed in its middle."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from toolkit.optimization.helper import Helper
from toolkit.support.devices import local_shard
from toolkit.support.lightning_internals import callbacks_of, wrapped_optimizers
from toolkit.support.lightning_loop import run_epoch_start_hooks


def repeat_epoch_start(trainer: Trainer) -> None:
    """Run the epoch's start hooks again, without changing what the checkpoint holds.

    So weights and optimizers stay as they were loaded, and a callback with a state is left out.
    """
    callbacks = [
        c for c in callbacks_of(trainer) if not isinstance(c, Helper) and not c.state_dict()
    ]
    with ExitStack() as stack:
        stack.enter_context(_keeping_the_weights(trainer.lightning_module))
        stack.enter_context(patch.object(trainer.strategy, "setup_optimizers", _do_nothing))
        for optimizer in trainer.optimizers:
            stack.enter_context(_keeping_the_settings(optimizer))
        for optimizer in (*trainer.optimizers, *wrapped_optimizers(trainer)):
            stack.enter_context(patch.object(optimizer, "add_param_group", _do_nothing))
        run_epoch_start_hooks(trainer, callbacks)


@contextmanager
def _keeping_the_weights(module: nn.Module) -> Iterator[None]:
    copies = {name: tensor.to("cpu", copy=True) for name, tensor in _stored_tensors(module)}
    yield
    for name, tensor in _stored_tensors(module):
        if name in copies:
            tensor.copy_(copies[name])


def _stored_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the module's local weights and buffers. `state_dict` would gather a sharded model."""
    for prefix, layer in module.named_modules():
        own = (*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False))
        for name, tensor in own:
            if name not in layer._non_persistent_buffers_set and not is_lazy(tensor):
                yield f"{prefix}.{name}", local_shard(tensor.detach())


@contextmanager
def _keeping_the_settings(optimizer: Optimizer) -> Iterator[None]:
    settings = [(group, dict(group)) for group in optimizer.param_groups]
    yield
    for group, kept in settings:
        group.update(kept)


def _do_nothing(*_: object, **__: object) -> None:
    pass
