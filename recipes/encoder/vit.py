"""Changes to a ViT, for some methods and for another resolution."""

import math
from typing import Any, NamedTuple

import torch
from timm.layers import DropPath, build_sincos2d_pos_embed, resample_abs_pos_embed
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from toolkit.errors import BadValue

_TABLES = {"pos_embed", "encoder.pos_embedding"}  # of positions, in timm and in torchvision


def require_vit(backbone: nn.Module, user: str) -> Any:
    if type(backbone) is not VisionTransformer:
        raise BadValue(f"{user} needs one of timm's ViTs, not a {type(backbone).__name__}")
    return backbone


def sincos_positions(grid: tuple[int, int], width: int, prefix_tokens: int) -> Tensor:
    """A position table of 1 x tokens x width, with zeros for the class and register tokens."""
    table = build_sincos2d_pos_embed(list(grid), dim=width)
    return torch.cat([table.new_zeros(prefix_tokens, width), table])[None]


def fix_positions(vit: Any, keep_values: bool) -> None:
    """Freeze a ViT's position table, at sines and cosines unless it has been trained."""
    vit.pos_embed.requires_grad_(False)
    if not keep_values:
        prefix = vit.pos_embed.shape[1] - vit.patch_embed.num_patches
        vit.pos_embed.copy_(sincos_positions(vit.patch_embed.grid_size, vit.embed_dim, prefix))


class _Grids(NamedTuple):
    """A stored position table beside a model's: the patches along each side, and other tokens."""

    key: str
    stored: int
    own: int
    prefix_tokens: int


def _grids(model: nn.Module, weights: dict[str, Tensor]) -> _Grids | None:
    own = model.state_dict()
    for key in _TABLES & own.keys() & weights.keys():
        tokens = own[key].shape[1]
        patches = getattr(getattr(model, "patch_embed", None), "num_patches", tokens - 1)
        stored = weights[key].shape[1] - (tokens - patches) if weights[key].ndim == 3 else 0
        if all(count > 0 and math.isqrt(count) ** 2 == count for count in (stored, patches)):
            return _Grids(key, math.isqrt(stored), math.isqrt(patches), tokens - patches)
    return None


def stored_side(model: nn.Module, side: int, weights: dict[str, Tensor]) -> int:
    """The image size that the weights are for, given a model that was built for `side`."""
    own = model.state_dict()
    for key in _TABLES & own.keys() & weights.keys():
        if weights[key].ndim == 3:
            # The root drops the few tokens that are no patches.
            stored, built = (math.isqrt(one[key].shape[1]) for one in (weights, own))
            return side if stored == built else side // built * stored
    return side


def with_positions_for(model: nn.Module, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """The weights, with their position table resized to the model's."""
    if (grids := _grids(model, weights)) is None:
        return weights
    table = resample_abs_pos_embed(weights[grids.key], [grids.own] * 2, None, grids.prefix_tokens)
    return weights | {grids.key: table}


@torch.no_grad()
def xavier_(model: nn.Module, *, split_qkv: bool = False) -> None:
    """Start linear layers and patch embeddings from uniform Xavier weights.

    With `split_qkv`, a fused query, key and value layer counts as three.
    """
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear) or name.endswith("patch_embed.proj"):
            weight = layer.get_parameter("weight")
            outputs = len(weight) // 3 if split_qkv and name.endswith("qkv") else len(weight)
            bound = (6 / (weight[0].numel() + outputs)) ** 0.5
            weight.uniform_(-bound, bound)
            if isinstance(layer.bias, Tensor):
                layer.bias.zero_()


def set_drop_path(backbone: nn.Module, rate: float) -> None:
    """Stochastic depth that rises from 0 in the first block to `rate` in the last."""
    blocks = [block for block in backbone.modules() if hasattr(block, "drop_path2")]
    if not blocks:
        raise BadValue(f"drop_path needs one of timm's ViTs, not a {type(backbone).__name__}")
    for block, own_rate in zip(blocks, torch.linspace(0, rate, len(blocks)).tolist(), strict=True):
        block.drop_path1, block.drop_path2 = DropPath(own_rate), DropPath(own_rate)
