"""Evaluate a model in the middle of its training."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Use eval mode for a while. Each layer then gets its mode back, so frozen ones stay so."""
    modes = {layer: layer.training for layer in module.modules()}
    try:
        module.eval()
        yield
    finally:
        for layer, mode in modes.items():
            layer.training = mode
