"""Look through optimizers that wrap another: LARSWrapper and ZeroRedundancyOptimizer."""

from torch.optim import Optimizer

from toolkit.optim import LAMB, LARS, LARSWrapper

LayerwiseOptimizer = LARS | LAMB | LARSWrapper


def layers(optimizer: Optimizer) -> list[Optimizer]:
    """An optimizer and those inside it, outermost first."""
    inner = getattr(optimizer, "optim", None)
    return [optimizer, *layers(inner)] if isinstance(inner, Optimizer) else [optimizer]


def algorithm(optimizer: Optimizer) -> str:
    """The classes that decide the update, such as 'toolkit.LARSWrapper around torch.SGD'."""
    kinds = [type(layer) for layer in layers(optimizer) if not is_zero(layer)]
    return " around ".join(f"{kind.__module__.split('.')[0]}.{kind.__name__}" for kind in kinds)


def layerwise_part(optimizer: Optimizer) -> LayerwiseOptimizer | None:
    return next((part for part in layers(optimizer) if isinstance(part, LayerwiseOptimizer)), None)


def is_zero(optimizer: Optimizer) -> bool:
    return hasattr(optimizer, "consolidate_state_dict")
