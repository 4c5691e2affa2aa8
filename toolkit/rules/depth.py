"""Layer-wise lr decay, for fine-tuning."""

import glob

from torch import nn

from toolkit.errors import BadValue
from toolkit.rules import Rule
from toolkit.rules.names import join, parameter_names, unwrap
from toolkit.rules.stacks import OWN_RULES, measure


def layer_decay(module: nn.Module, decay: float, *, prefix: str = "") -> list[Rule]:
    """Rules that multiply the lr by `decay` once for every block between a layer and the head.

    As in BEiT (Bao et al. 2021): with N blocks, block i (from 1) gets decay^(N + 1 − i), what comes
    before them gets decay^(N + 1), and what follows keeps the full lr.

    Args:
        module: A model of timm, torchvision or Hugging Face, another stack of blocks, or a module
            that holds some.
        decay: The factor for each block, in (0, 1].
        prefix: The name of `module` within the model that the rules are for, if it is only a part.
    """
    if not 0 < decay <= 1:
        raise BadValue(f"layer decay must be in (0, 1], got {decay}")
    if (stack := measure(unwrap(module))) is None:
        raise BadValue(f"found no stack of blocks in {type(module).__name__}: {OWN_RULES}")
    return [
        Rule(glob.escape(join(prefix.rstrip("."), names[0])), lr_scale=decay**power)
        for param, names in parameter_names(module).items()
        if (power := stack.powers.get(param))
    ]
