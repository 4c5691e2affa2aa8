"""The stock models of torchvision and timm: their names, and what they take."""

from functools import cache
from typing import Any

import timm
import torch
import torchvision
from torch import nn

from recipes.encoder import hugging_face
from recipes.encoder.budget import ModelBudget, limit_model_size

# A 16-channel stem, then three stride-2 basic blocks.
_MINI: dict[str, Any] = {
    "layers": [0, 1, 1, 1],
    "channels": [16, 32, 64, 128],
    "stem_type": "deep",
    "stem_width": 8,
}
# The same depth for half the work, and made to learn in a few hundred steps.
_MICRO = _MINI | {
    "channels": [16, 24, 48, 192],
    "block_reduce_first": 2,
    "avg_down": True,
    "global_pool": "fastcatavgmax",  # unlike "catavgmax", deterministic on a GPU
    "zero_init_last": False,
}
# Stock timm models too, so that their exports need nothing of ours.
PRESETS: dict[str, tuple[str, dict[str, Any]]] = {
    "resnet_mini": ("timm/resnet18", _MINI),
    "resnet_micro": ("timm/resnet18", _MICRO),
    "vit_mini": (
        "timm/vit_tiny_patch16_224",
        {"patch_size": 8, "embed_dim": 96, "depth": 3, "num_heads": 3, "mlp_ratio": 2},
    ),
}


def remove_classifier(model: Any) -> Any:
    """Remove the head of a torchvision ResNet or ViT, and return its last layer."""
    name = "heads" if hasattr(model, "heads") else "fc"
    *_, last = getattr(model, name).modules()
    setattr(model, name, nn.Identity())
    return last


def without_sources(args: dict[str, Any]) -> dict[str, Any]:
    """A stock model's arguments, less those that say where its first weights come from."""
    dropped = ("pretrained", "weights", "checkpoint_path", "cache_dir", "device")
    kept = {key: value for key, value in args.items() if key not in dropped}
    for key in ("pretrained_cfg", "pretrained_cfg_overlay"):
        if isinstance(kept.get(key), dict):
            kept[key] = {k: v for k, v in kept[key].items() if not isinstance(v, str)}
    return kept


@cache
def takes_any_size(name: str) -> bool:
    """Whether one of timm's ViTs runs with `dynamic_img_size`, which needs whole patches.

    SigLIP's 384 pixels are no multiple of its 14, and ViTs with relative positions lack the option.
    """
    try:
        with (
            torch.random.fork_rng(devices=[]),
            torch.device("meta"),
            limit_model_size(ModelBudget()),
        ):
            model: Any = timm.create_model(name, dynamic_img_size=True)
    except TypeError:
        return False
    return model.pretrained_cfg["input_size"][-1] % model.patch_embed.patch_size[-1] == 0


def stock_names() -> dict[str, list[str]]:
    return {
        "torchvision": torchvision.models.list_models(include=["resne*", "wide_resnet*", "vit_*"]),
        "timm": timm.list_models(),
    }


def find_stock(name: str) -> tuple[str, str] | None:
    """Find a stock model. A plain name is torchvision's if it has that ResNet or ViT, or timm's."""
    wanted, _, model = PRESETS.get(name, (name,))[0].rpartition("/")
    if wanted == hugging_face.LIBRARY:  # which is slow to import, and is asked when it builds
        return wanted, model
    for library, models in stock_names().items():
        if wanted in ("", library) and model.partition(".")[0] in models:
            return library, model
    return None
