"""Stand-ins for published models, in a Hugging Face cache that needs no network."""

from pathlib import Path

import timm
import torch
import transformers as hf
from safetensors.torch import save_file

RESNET, DINOV2 = "timm/resnet18.a1_in1k", "facebook/dinov2-small"
VIT, CONVNET, CLIP = "tiny/vit", "tiny/resnet", "tiny/clip"
_COMMIT = "0" * 40
_SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_PETS = {"id2label": {0: "cat", 1: "dog", 2: "eel"}}


def snapshot(cache, name):
    repository = Path(cache, "models--" + name.replace("/", "--"))
    (repository / "refs").mkdir(parents=True, exist_ok=True)
    (repository / "refs/main").write_text(_COMMIT)
    (folder := repository / "snapshots" / _COMMIT).mkdir(parents=True, exist_ok=True)
    return folder


def as_if_trained(model):
    """So that no branch is zero, and no BatchNorm is the identity."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            torch.nn.init.uniform_(layer.weight, 0.5, 1)
            layer.running_mean.normal_(std=0.1)
    return model.eval()


def fill(cache):
    torch.manual_seed(0)
    resnet = as_if_trained(timm.create_model("resnet18"))
    save_file(resnet.state_dict(), snapshot(cache, RESNET) / "model.safetensors")
    small_vit = _SMALL | {"intermediate_size": 48, "patch_size": 8, "image_size": 32}
    crop = {"size": {"shortest_edge": 32}, "crop_size": {"height": 28, "width": 28}}
    resnet_sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
    text = _SMALL | {"intermediate_size": 8, "vocab_size": 50_000}
    for name, model, processor in (
        (
            DINOV2,
            hf.Dinov2Model(hf.Dinov2Config(**_SMALL, patch_size=14, image_size=56)),
            hf.BitImageProcessor(**crop, image_mean=[0.3, 0.4, 0.5], image_std=[0.2, 0.3, 0.4]),
        ),
        (
            VIT,
            hf.ViTForImageClassification(hf.ViTConfig(**small_vit, **_PETS)),
            hf.ViTImageProcessor(size={"height": 32, "width": 32}),
        ),
        (
            CONVNET,
            hf.ResNetForImageClassification(hf.ResNetConfig(**resnet_sizes, **_PETS)),
            hf.ConvNextImageProcessor(size={"shortest_edge": 28}, crop_pct=0.875),
        ),
        (
            CLIP,
            hf.CLIPModel(hf.CLIPConfig(vision_config=small_vit, text_config=text)),
            hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32),
        ),
    ):
        as_if_trained(model).save_pretrained(snapshot(cache, name))
        processor.save_pretrained(snapshot(cache, name))
    return cache
