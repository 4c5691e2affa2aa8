"""Layer-wise lr decay, for fine-tuning."""

import glob
from collections.abc import Iterator

from torch import nn

from toolkit.errors import BadValue
from toolkit.rules import Rule
from toolkit.rules.naming import children, join, parameter_names, unwrap


def layer_decay(module: nn.Module, decay: float, *, prefix: str = "") -> list[Rule]:
    """Rules that multiply the lr by `decay` once for every block between a layer and the head.

    As in BEiT (Bao et al. 2021): with N blocks, block i (from 1) gets decay^(N + 1 − i), what comes
    before them gets decay^(N + 1), and what follows keeps the full lr.

    Args:
        module: A ResNet, a ViT or another stack of blocks, or a module that holds one.
        decay: In (0, 1].
        prefix: The name of `module` within the model that the rules are for, if it is only a part.
    """
    if not 0 < decay <= 1:
        raise BadValue(f"layer decay must be in (0, 1], got {decay}")
    blocks = list(_blocks(unwrap(module), ""))
    if not blocks:
        raise BadValue(
            f"found no stack of blocks in {type(module).__name__}: "
            "write Rule(..., lr_scale=...) for each of its layers instead"
        )
    depths = {block: depth for depth, block in enumerate(blocks, start=1)}
    rules, passed = [], 0
    for name, *_ in parameter_names(module).values():
        block = next((block for block in blocks if name.startswith(f"{block}.")), None)
        if block:
            passed = depths[block]
        # A layer between two blocks, such as a downsampling, goes with the later one.
        depth = passed if block or not passed else passed + 1
        if depth <= len(blocks):
            pattern = glob.escape(join(prefix.rstrip("."), name))
            rules.append(Rule(pattern, lr_scale=decay ** (len(blocks) + 1 - depth)))
    return rules


def _blocks(module: nn.Module, path: str) -> Iterator[str]:
    """The innermost members of sequences that are themselves made of several layers."""
    for name, child in children(module, path):
        if inner := list(_blocks(child, name)):
            yield from inner
        elif isinstance(module, nn.Sequential | nn.ModuleList) and _is_block(child):
            yield name


def _is_block(module: nn.Module) -> bool:
    layers = sum(next(child.parameters(), None) is not None for child in module.children())
    return layers > 1 and not isinstance(module, nn.Sequential)
