"""Encoders: stock torchvision or timm models without their classifier."""

import difflib
from dataclasses import dataclass, field
from typing import Any

import timm
import torch
import torchvision
from lightning.pytorch.utilities import rank_zero_warn
from timm.layers import DropPath, build_sincos2d_pos_embed
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from recipes.augment import MEAN, STD

# Stock timm models too, so that their exports need nothing of ours.
PRESETS: dict[str, tuple[str, dict[str, Any]]] = {
    # A 16-channel stem, then three stride-2 basic blocks.
    "resnet_mini": (
        "timm/resnet18",
        {
            "layers": [0, 1, 1, 1],
            "channels": [16, 32, 64, 128],
            "stem_type": "deep",
            "stem_width": 8,
        },
    ),
    "vit_mini": (
        "timm/vit_tiny_patch16_224",
        {"patch_size": 8, "embed_dim": 96, "depth": 3, "num_heads": 3, "mlp_ratio": 2},
    ),
}


@dataclass(frozen=True)
class Architecture:
    """All that it takes to build an encoder again."""

    library: str
    name: str
    args: dict[str, Any] = field(default_factory=dict)
    small_stem: bool = False

    @classmethod
    def from_settings(
        cls, name: str, image_size: int, small_stem: bool, patch_size: int | None, args: Any
    ) -> "Architecture":
        small_stem |= name == "resnet_mini"
        name, preset = PRESETS.get(name, (name, {}))
        library, name = _find(name)
        args = preset | (args or {})
        by_patches = name.startswith(("vit_", "deit"))
        if patch_size is not None:
            if library != "timm" or not by_patches:
                raise ValueError(f"patch_size needs one of timm's ViTs, not {library}/{name}")
            args["patch_size"] = patch_size
        if by_patches and library == "timm":
            # Dynamic, for the smaller views of multi-crop.
            args = {"img_size": image_size, "dynamic_img_size": True} | args
        elif by_patches:
            args = {"image_size": image_size} | args
        return cls(library, name, args, small_stem)

    def as_settings(self) -> dict[str, Any]:
        """A method's arguments that build it, with no need for the weights that it started from."""
        return {
            "pretrained": False,
            "backbone": f"{self.library}/{self.name}",
            "backbone_args": self.args,
            "small_stem": self.small_stem,
        }

    def build(self, pretrained: bool = False) -> nn.Module:
        if pretrained and self.small_stem:
            raise ValueError("small_stem would discard the pretrained stem: choose one of the two")
        try:
            model: Any = self._stock_model(pretrained)
        except (TypeError, AssertionError) as error:
            raise ValueError(f"cannot build {self.name} with {self.args}: {error}") from error
        if self.small_stem:
            if not all(hasattr(model, part) for part in ("conv1", "bn1", "maxpool")):
                raise ValueError(f"small_stem needs a ResNet, not {self.name}")
            model.conv1 = nn.Conv2d(3, model.bn1.num_features, 3, padding=1, bias=False)
            model.maxpool = nn.Identity()
        return model

    def _stock_model(self, pretrained: bool) -> nn.Module:
        if self.library == "torchvision":
            weights = "DEFAULT" if pretrained else None
            model = torchvision.models.get_model(self.name, weights=weights, **self.args)
            setattr(model, "heads" if hasattr(model, "heads") else "fc", nn.Identity())
            return model
        model = timm.create_model(self.name, pretrained=pretrained, num_classes=0, **self.args)
        trained_with: Any = model.pretrained_cfg
        if pretrained and (tuple(trained_with["mean"]), tuple(trained_with["std"])) != (MEAN, STD):
            rank_zero_warn(
                f"{self.name} was trained on inputs with mean {trained_with['mean']} and std "
                f"{trained_with['std']}; the recipes normalise with ImageNet's"
            )
        return model


def _find(name: str) -> tuple[str, str]:
    """A name without a library is torchvision's if it has such a ResNet or ViT, else timm's."""
    known = {
        "torchvision": torchvision.models.list_models(include=["resne*", "wide_resnet*", "vit_*"]),
        "timm": timm.list_models(),
    }
    wanted, _, model = name.rpartition("/")
    for library, models in known.items():
        if wanted in ("", library) and model.partition(".")[0] in models:
            return library, model
    near = difflib.get_close_matches(model, {*PRESETS, *known["torchvision"], *known["timm"]})
    raise ValueError(
        f"unknown backbone {name!r}: it must be one of torchvision's ResNets and ViTs, or a timm "
        f"model. Near names: {', '.join(near) or 'none'}"
    )


@torch.no_grad()
def feature_width(backbone: nn.Module, image_size: int) -> int:
    try:
        width = backbone.eval()(torch.zeros(1, 3, image_size, image_size)).shape[1]
    except (AssertionError, RuntimeError) as error:
        raise ValueError(f"the backbone cannot take {image_size}-pixel images: {error}") from error
    backbone.train()
    return width


def require_vit(backbone: nn.Module, user: str) -> Any:
    if type(backbone) is not VisionTransformer:
        raise ValueError(f"{user} needs one of timm's ViTs, not a {type(backbone).__name__}")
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
        raise ValueError(f"drop_path needs one of timm's ViTs, not a {type(backbone).__name__}")
    for block, share in zip(blocks, torch.linspace(0, rate, len(blocks)).tolist(), strict=True):
        block.drop_path1, block.drop_path2 = DropPath(share), DropPath(share)
