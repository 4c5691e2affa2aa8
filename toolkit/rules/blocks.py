"""Tell a block from a stage of blocks, and from a single layer."""

from torch import nn

from toolkit.rules.names import children

_MAPS = (nn.Linear, nn.modules.conv._ConvNd, nn.MultiheadAttention)


def is_sequence(module: nn.Module) -> bool:
    return isinstance(module, nn.Sequential | nn.ModuleList)


def blocks_of(module: nn.Module) -> list[nn.Module]:
    """The members of a sequence that are blocks. Beside larger ones, one map is a downsampling."""
    members = _members(module) if is_sequence(module) else []
    has_large = any(_maps(member) > 1 for member in members)
    return [one for one in members if _is_block(one) and (_is_large(one) or not has_large)]


def _is_block(member: nn.Module) -> bool:
    """Whether a module has several layers, but not several blocks."""
    if type(member) in (nn.Sequential, nn.ModuleList) or _layers(member) < 2:
        return False
    if is_sequence(member):  # a class of its own: a block, or a convolution with its norm
        return _maps(member) > 1 and not any(map(_is_block, _members(member)))
    return not any(_repeats_a_block(child) for child in _members(member) if is_sequence(child))


def _repeats_a_block(sequence: nn.Module) -> bool:
    """Whether a list holds like blocks, and not the unlike parts or single layers of one block."""
    members = _members(sequence)
    alike = len({type(member) for member in members}) == 1
    return alike and all(_is_block(member) and _is_large(member) for member in members)


def _is_large(member: nn.Module) -> bool:
    return _maps(member) > 1 or "Block" in type(member).__name__


def _members(module: nn.Module) -> list[nn.Module]:
    return [child for _, child in children(module, "") if _layers(child)]


def _layers(module: nn.Module) -> int:
    return sum(next(one.parameters(recurse=False), None) is not None for one in module.modules())


def _maps(module: nn.Module) -> int:
    return sum(isinstance(one, _MAPS) for one in module.modules())
