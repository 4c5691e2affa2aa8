"""Count the blocks between each parameter and the head.

A timm model says so itself. For others it is read from the structure, and from the names where
the order of attributes is no evidence.
"""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, nn

from toolkit.errors import BadValue
from toolkit.rules.blocks import blocks_of, is_sequence
from toolkit.rules.names import children, parameter_names

OWN_RULES = (
    "give layer_decay each part that has an order, with its prefix, or write "
    "Rule(..., lr_scale=...) for each layer"
)
_HEAD = re.compile(
    r"(head|classifier|pooler|predictor|projector|_out|fc_norm)s?$|^(out|logit|final)"
)
_STEM = re.compile(r"embed|stem|patch|input|_in$|token|shared|^w[tp]e$|pos|feature|conv|bn|norm")
_LIKELY_HEAD = re.compile(r"^(fc|cls|score)$|projection|temperature|scale")
_LATE_INPUT = re.compile(r"stem|patch|input|norm_embed")
_STAGES = {r"feature_extractor|stem": -1, r"mid|neck": 1, r"decoder|^dec|^up": 2}


class Stack(NamedTuple):
    powers: dict[Tensor, int]  # from 0 for what follows the blocks to `blocks` + 1 for a stem
    blocks: int

    @property
    def is_whole(self) -> bool:
        """Whether the stack has a stem, and so can be a model by itself."""
        return self.blocks > 0 and self.blocks + 1 in self.powers.values()


def measure(module: nn.Module) -> Stack | None:
    """Measure a module's stack of blocks, or return None if it has no blocks."""
    if hasattr(module, "group_matcher") and (said := _as_it_says(module)):
        return said
    own = {name: _layer([param]) for name, param in module.named_parameters(recurse=False)}
    blocks = blocks_of(module)
    for name, child in children(module, ""):
        if child in blocks and not _is_a_model(child):
            own[name] = Stack(dict.fromkeys(child.parameters(), 1), 1)
        elif next(child.parameters(), None) is not None:
            own[name] = measure(child) or _layer(child.parameters())
    if not any(part.blocks for part in own.values()):
        return None
    return _chain(list(own.values()) if is_sequence(module) else _in_order(module, own))


def _layer(params: Iterable[Tensor]) -> Stack:
    return Stack(dict.fromkeys(params, 0), 0)


def _is_a_model(module: nn.Module) -> bool:
    return hasattr(module, "group_matcher") or hasattr(module, "base_model_prefix")


def _chain(parts: Sequence[Stack]) -> Stack:
    """Chain stacks in order. A layer between two blocks goes with the later one."""
    total = above = sum(part.blocks for part in parts)
    powers: dict[Tensor, int] = {}
    for part in parts:
        deepest = above + (above == total)
        above -= part.blocks
        for param, power in part.powers.items():
            power = min(power + above, deepest) if part.blocks else deepest
            powers[param] = max(power, powers.get(param, 0))  # a tied weight is where it begins
    return Stack(powers, total)


def _in_order(module: nn.Module, parts: dict[str, Stack]) -> list[Stack]:
    """The attributes of a module, from its input to its output."""
    stacks = {name: part for name, part in parts.items() if part.blocks}
    if heads := [name for name in stacks if _HEAD.search(name)][: len(stacks) - 1]:
        return _in_order(module, parts | {name: _layer(parts[name].powers) for name in heads})
    stages = sorted(stacks, key=_stage)
    joined = [_join(module, {n: stacks[n] for n in names}) for _, names in groupby(stages, _stage)]
    names, first, last = list(parts), min(stacks, key=_stage), list(stacks)[-1]
    if len(stacks) > 1 and stages == list(stacks) and sum(map(len, joined)) == len(stacks):
        inside = names[names.index(first) : names.index(last) + 1]  # with the layers between them
        middle = [parts[name] for name in inside]
    else:
        inside, middle = stages, [stack for some in joined for stack in some]
    outer = {
        name: _is_stem(module, name, names.index(name) < names.index(first), stacks[first].is_whole)
        for name in names
        if name not in inside
    }
    stem, head = ([parts[name] for name in outer if outer[name] is side] for side in (True, False))
    return stem + middle + head


def _stage(name: str) -> int:
    return next((stage for pattern, stage in _STAGES.items() if re.search(pattern, name)), 0)


def _join(module: nn.Module, stacks: dict[str, Stack]) -> list[Stack]:
    """Join stacks: numbered stages in sequence, and whole models such as CLIP's side by side."""
    each = list(stacks.values())
    shapes = {tuple(param.shape for param in stack.powers) for stack in each}
    models = len(shapes) == 1 or all(_is_a_model(getattr(module, name)) for name in stacks)
    numbered = len({re.sub(r"\d+", "", name) for name in stacks}) == 1
    whole = all(stack.is_whole for stack in each)
    if len(each) == 1 or (numbered and not (whole and models)):
        return each
    if not whole:
        raise BadValue(
            f"cannot tell in which order {type(module).__name__} runs {', '.join(stacks)}: "
            f"{OWN_RULES}"
        )
    powers = {param: power for stack in each for param, power in stack.powers.items()}
    return [Stack(powers, max(stack.blocks for stack in each))]


def _is_stem(module: nn.Module, name: str, comes_first: bool, beside_a_model: bool) -> bool:
    part = getattr(module, name)
    if _HEAD.search(name):
        return False
    if not comes_first:
        is_input = isinstance(part, nn.Embedding) or _LATE_INPUT.search(name)
        return bool(is_input) and not beside_a_model
    if _STEM.search(name):
        return True
    if isinstance(part, Tensor) or beside_a_model:
        if _LIKELY_HEAD.search(name):
            return False
        if isinstance(part, nn.Module):
            raise BadValue(
                f"cannot tell whether {type(module).__name__} runs {name} before its blocks or "
                f"after them: {OWN_RULES}"
            )
    return not beside_a_model


def _as_it_says(model: Any) -> Stack | None:
    from timm.models import group_parameters

    named = {names[0]: param for param, names in parameter_names(model).items()}
    # A name that matches nothing shows where the head is, even if the model has none.
    listing: Any = SimpleNamespace(named_parameters=lambda: [*named.items(), ("~", None)])
    layer_of = group_parameters(listing, model.group_matcher(coarse=False), reverse=True)
    head = layer_of.pop("~")
    if head < 2:
        return None
    # timm counts a final norm with the last block. In BEiT it follows the blocks.
    last = next(name for name in named if layer_of[name] == head - 1)
    stage = re.sub(r"(\d\.).*", r"\1", last) if re.search(r"\d\.", last) else ""
    powers: dict[Tensor, int] = {}
    above = 0
    for name in reversed(named):
        power = head - layer_of[name]
        if power == 1 and not above and not name.startswith(stage):
            power = 0
        elif power == 0 and above and not _HEAD.search(name.partition(".")[0]):
            power = above if "." in name else head  # one that its matcher has missed
        powers[named[name]], above = power, power or above
    return Stack(powers, head - 1)
