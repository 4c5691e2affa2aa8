"""Which parameters get neither weight decay nor layer-wise adaptation by default."""

import re
from fnmatch import fnmatchcase

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from toolkit.rules.names import named_modules, parameter_names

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
        excluded.update(
            param
            for name, param in owner.named_parameters(recurse=False)
            if _is_excluded(owner, path.rpartition(".")[2], name, param)
        )
        if callable(lister := getattr(owner, "no_weight_decay", None)):
            # The listed names are relative to their module, and may name a whole submodule.
            patterns = [form for listed in lister() for form in (listed, f"{listed}.*")]
            excluded.update(
                param
                for param, names in parameter_names(owner).items()
                if any(fnmatchcase(name, pattern) for name in names for pattern in patterns)
            )
    return excluded


def marked_parameters(module: nn.Module) -> set[Tensor]:
    """Parameters with Mamba's mark, or with one of Swin's keywords in their name."""
    marked: set[Tensor] = {p for p in module.parameters() if getattr(p, "_no_weight_decay", False)}
    for _, owner in named_modules(module):
        if callable(lister := getattr(owner, "no_weight_decay_keywords", None)):
            keywords = lister()
            marked.update(
                param
                for param, names in parameter_names(owner).items()
                if any(keyword in name for name in names for keyword in keywords)
            )
    return marked


def _is_excluded(owner: nn.Module, owner_name: str, name: str, param: Tensor) -> bool:
    if _BIAS.search(name) or isinstance(owner, _NORMS):
        return True
    if isinstance(owner, _LINEAR_MAPS) and "weight" in name:
        is_table = _POSITIONS.search(owner_name) or _BIAS.search(owner_name)
        return isinstance(owner, nn.Embedding) and bool(is_table)
    if is_lazy(param):  # it has no shape yet
        return "Norm" in type(owner).__name__
    # Scale vectors come as (C,), or as (C, 1, 1) to broadcast over an image.
    is_vector = param.ndim != 2 and sum(size > 1 for size in param.shape) <= 1
    is_norm = _NORM_CLASS.search(type(owner).__name__)
    return bool(is_vector or is_norm or _TOKEN.search(name) or _POSITIONS.search(name))
