"""Tiny random models of many families, saved as their libraries publish them."""

import timm
import torch
import transformers as hf
from timm.models._hub import save_for_hf

from tests.pretrained import as_if_trained

_VIT = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 48,
}
_AT_32 = _VIT | {"patch_size": 8, "image_size": 32, "initializer_range": 0.1}
_STAGES = {"hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1], "initializer_range": 0.1}
_SQUARE = {"size": {"height": 32, "width": 32}}
_CROPPED = {"size": {"shortest_edge": 37}, "crop_size": {"height": 32, "width": 32}}
_SQUASHED = _CROPPED | {"size": {"height": 37, "width": 37}, "do_center_crop": True}


def class_token(output):
    return output.last_hidden_state[:, 0]


def pooled(output):
    return output.pooler_output.flatten(1)


# By model_type: the config's settings, the processor's name and settings, and the features.
TRANSFORMERS = {
    "vit": (_AT_32, "ViT", _SQUARE, class_token),
    "vit_mae": (_AT_32, "ViT", _SQUARE, class_token),
    "deit": (_AT_32, "DeiT", _SQUASHED, class_token),
    "beit": (_AT_32 | {"use_relative_position_bias": True}, "Beit", _SQUASHED, pooled),
    "dinov2": (_AT_32 | {"image_size": 48}, "Bit", _CROPPED, pooled),
    "dinov2_with_registers": (_AT_32, "Bit", _CROPPED, pooled),
    "dinov3_vit": (_AT_32 | {"num_register_tokens": 4}, "DINOv3ViT", _SQUARE, pooled),
    "dinov3_convnext": (_STAGES, "DINOv3ViT", _SQUARE, pooled),
    "clip_vision_model": (_AT_32, "CLIP", _CROPPED, pooled),
    # As in SO400M/14 at 384, the side is no multiple of the patch's.
    "siglip_vision_model": (_VIT | {"patch_size": 7, "image_size": 32}, "Siglip", _SQUARE, pooled),
    "swin": (
        {"image_size": 32, "embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2], "window_size": 2},
        *("ViT", _SQUARE, pooled),
    ),
    "hiera": (
        {"image_size": [32, 32], "embed_dim": 8, "depths": [1] * 4, "num_heads": [1] * 4},
        *("Bit", _CROPPED, pooled),
    ),
    "convnext": (_STAGES, "ConvNext", {"size": {"shortest_edge": 32}, "crop_pct": 0.8}, pooled),
    "resnet": (
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
        *("ViT", _SQUARE | {"do_rescale": False, "do_normalize": False}, pooled),
    ),
    "levit": (  # whose processor resizes to 8/7 of its `size`
        {"image_size": 64, "hidden_sizes": [16, 32, 48], "depths": [1, 1, 1]}
        | {"num_attention_heads": [1, 1, 1], "initializer_range": 0.1},
        *("Levit", {"size": {"shortest_edge": 64}, "crop_size": 64}, pooled),
    ),
}

_SMALL = {"depth": 1, "embed_dim": 32, "num_heads": 2}
# By name: the model's arguments, and changes to its published preprocessing.
TIMM = {
    "test_resnet": ({}, {"input_size": (3, 64, 64)}),
    "test_convnext": ({}, {"input_size": (3, 64, 64), "crop_mode": "squash"}),
    "test_efficientnet": ({}, {"input_size": (3, 64, 64), "crop_mode": "border"}),
    "test_byobnet": ({}, {"input_size": (3, 64, 64)}),
    "vit_tiny_patch16_224": (_SMALL, {}),
    "deit3_small_patch16_224": (_SMALL, {}),
    "vit_relpos_small_patch16_224": (_SMALL, {}),
    "vit_so400m_patch14_siglip_384": (_SMALL, {}),
    "vit_small_patch16_dinov3": (_SMALL, {}),
    "eva02_tiny_patch14_224": (_SMALL, {}),
    "swin_tiny_patch4_window7_224": (
        {"embed_dim": 12, "depths": [1] * 4, "num_heads": [1] * 4},
        {},
    ),
}


def save_transformers(kind, folder, **changes):
    settings, processor, preprocessing, _ = TRANSFORMERS[kind]
    torch.manual_seed(0)
    model = hf.AutoModel.from_config(hf.AutoConfig.for_model(kind, **settings))
    as_if_trained(model).save_pretrained(folder)
    getattr(hf, f"{processor}ImageProcessor")(**preprocessing | changes).save_pretrained(folder)
    return folder


def save_timm(name, folder, **changes):
    args, preprocessing = TIMM[name]
    torch.manual_seed(0)
    model = as_if_trained(timm.create_model(name, num_classes=3, **args))
    model.pretrained_cfg.update(preprocessing | changes)
    save_for_hf(model, folder, model_args=args, safe_serialization=True)
    return folder
