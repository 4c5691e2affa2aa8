"""What is changed in a ViT: for some methods, and for another resolution."""

import math
from typing import Any

import torch
from timm.layers import DropPath, build_sincos2d_pos_embed, resample_abs_pos_embed
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from toolkit.errors import BadValue


def require_vit(backbone: nn.Module, user: str) -> Any:
    if type(backbone) is not VisionTransformer:
        raise BadValue(f"{user} needs one of timm's ViTs, not a {type(backbone).__name__}")
    return backbone


def sincos_positions(grid: tuple[int, int], width: int, prefix_tokens: int) -> Tensor:
    """1 x tokens x width, with zeros for the class and register tokens."""
    table = build_sincos2d_pos_embed(list(grid), dim=width)
    return torch.cat([table.new_zeros(prefix_tokens, width), table])[None]


def fix_positions(vit: Any, keep_values: bool) -> None:
    """Freeze a ViT's position table, at sines and cosines unless it has been trained."""
    vit.pos_embed.requires_grad_(False)
    if not keep_values:
        prefix = vit.pos_embed.shape[1] - vit.patch_embed.num_patches
        vit.pos_embed.copy_(sincos_positions(vit.patch_embed.grid_size, vit.embed_dim, prefix))


def with_positions_for(model: nn.Module, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """The weights, with a position table that was for another size resized to the model's."""
    own, resized = model.state_dict(), {}
    for key in {"pos_embed", "encoder.pos_embedding"} & own.keys() & weights.keys():
        table, tokens = weights[key], own[key].shape[1]
        if table.ndim != 3 or table.shape[1] == tokens:
            continue
        patches = getattr(getattr(model, "patch_embed", None), "num_patches", tokens - 1)
        side, old = math.isqrt(patches), table.shape[1] - (tokens - patches)
        if side**2 == patches and old > 0 and math.isqrt(old) ** 2 == old:
            resized[key] = resample_abs_pos_embed(table, [side, side], None, tokens - patches)
    return weights | resized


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
    for block, share in zip(blocks, torch.linspace(0, rate, len(blocks)).tolist(), strict=True):
        block.drop_path1, block.drop_path2 = DropPath(share), DropPath(share)
