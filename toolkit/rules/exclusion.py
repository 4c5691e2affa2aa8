"""The parameters that get neither weight decay nor layer-wise adaptation by default."""

import re

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from toolkit.rules.matching import Matcher
from toolkit.rules.names import named_modules, own_parameters, parameter_names

_NORMS = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
_LINEAR_MAPS = (nn.Linear, nn.modules.conv._ConvNd, nn.Embedding, nn.MultiheadAttention, nn.RNNBase)

_NORM_CLASS = re.compile(r"Norm(\dd)?(Act(\dd)?)?$")
_BIAS = re.compile(r"(^|_)bias(es)?(_|$)")
_TOKEN = re.compile(r"(^|_)(tokens?|registers?|cls|class_embedding)$")
_POSITIONS = re.compile(
    r"(^|_)(pos|positions?|positional)_?(emb|enc|table|bias|$)|rel_pos|^rel_emb|^wpe$"
)


def excluded_parameters(module: nn.Module) -> set[Tensor]:
    """Biases, norm parameters, tokens, position tables, scale vectors, and what modules list."""
    excluded: set[Tensor] = set()
    for path, owner in named_modules(module):
        for name, param in own_parameters(owner):
            if _is_excluded(owner, path.rpartition(".")[2], name, param):
                excluded.add(param)
        if callable(lister := getattr(owner, "no_weight_decay", None)):
            # The listed names are relative to their module, and may name a whole submodule.
            matcher = Matcher(owner, parameter_names(owner))
            for listed in lister():
                excluded.update(matcher.find(listed), matcher.find(f"{listed}.*"))
    return excluded


def marked_parameters(module: nn.Module) -> set[Tensor]:
    """Parameters with Mamba's mark, or with one of Swin's keywords in their name."""
    marked: set[Tensor] = set()
    for _, owner in named_modules(module):
        marked.update(p for _, p in own_parameters(owner) if getattr(p, "_no_weight_decay", False))
        if callable(lister := getattr(owner, "no_weight_decay_keywords", None)):
            keywords = lister()
            marked.update(
                param
                for param, names in parameter_names(owner).items()
                if any(keyword in name for name in names for keyword in keywords)
            )
    return marked


def _is_excluded(owner: nn.Module, owner_name: str, name: str, param: Tensor) -> bool:
    if isinstance(owner, _NORMS) or _BIAS.search(name):
        return True
    if isinstance(owner, _LINEAR_MAPS) and "weight" in name:
        is_table = isinstance(owner, nn.Embedding)
        return is_table and bool(_POSITIONS.search(owner_name) or _BIAS.search(owner_name))
    if is_lazy(param):  # it has no shape yet
        return "Norm" in type(owner).__name__
    # Scale vectors come as (C,), or as (C, 1, 1) to broadcast over an image.
    is_vector = param.ndim != 2 and sum(size > 1 for size in param.shape) <= 1
    is_norm = _NORM_CLASS.search(type(owner).__name__)
    return bool(is_vector or is_norm or _TOKEN.search(name) or _POSITIONS.search(name))
