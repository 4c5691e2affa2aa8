"""Layer decay on other libraries' models, and on modules that hold them."""

import cProfile
import math
import pstats

import pytest
import torch
from timm.optim import param_groups_layer_decay
from torch import nn

from tests.toolkit.test_rules import build, excluded
from toolkit import Refusal, layer_decay, param_groups


def powers(model):
    groups = param_groups(model, layer_decay(model, 0.5), lr=1)
    return {
        name: round(-math.log2(group["lr"])) for group in groups for name in group["param_names"]
    }


def assert_powers(model, expected):
    """Each key is a part of some parameters' names."""
    found = powers(model)
    assert {part: {p for n, p in found.items() if part in n} for part in expected} == {
        part: {power} for part, power in expected.items()
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("regnety_002", "regnetx_002", "resnet26", "resnetv2_50", "densenet121", "convnext_atto"),
        *("efficientnet_b0", "mobilenetv3_small_050", "nfnet_l0", "rexnet_100", "mixer_s32_224"),
        *("vit_tiny_patch16_224", "deit_tiny_distilled_patch16_224", "beit_base_patch16_224"),
        *("eva02_tiny_patch14_224", "swin_tiny_patch4_window7_224", "xcit_nano_12_p16_224"),
    ],
)
def test_timms_families_get_timms_depths(name):
    model = build(f"timm/{name}")
    groups = param_groups_layer_decay(model, layer_decay=0.5)
    scales = {param: group["lr_scale"] for group in groups for param in group["params"]}
    theirs = {name: -math.log2(scales[param]) for name, param in model.named_parameters()}
    ours = powers(model)
    assert max(ours.values()) > 4
    # What follows the last block keeps the full lr here.
    after_the_blocks = ("norm", "features.norm5", "conv_head", "bn2", "final_conv")
    assert all(
        name.startswith(after_the_blocks) and (theirs[name], ours[name]) == (1, 0)
        for name in ours
        if ours[name] != theirs[name]
    )


def test_a_timm_model_without_its_head_keeps_its_depths():
    headless = powers(build("timm/regnety_002", num_classes=0))
    assert headless.items() <= powers(build("timm/regnety_002")).items()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("regnet_y_400mf", {"stem": 17, "block1-0": 16, "block4-5": 1, "fc.weight": 0}),
        ("efficientnet_b0", {"features.0.": 17, "features.1.0": 16, "features.7.": 1}),
        ("swin_t", {"features.0.": 13, "features.2.": 10, "features.3.0": 10, "head": 0}),
    ],
)
def test_torchvisions_families(name, expected):
    assert_powers(build(f"torchvision/{name}"), expected)


def hugging_face(name, **settings):
    import transformers

    kind = getattr(transformers, name)
    with torch.device("meta"):
        return kind(kind.config_class(**settings))


_SMALL = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2}
_T5 = {"d_model": 16, "num_layers": 4, "num_heads": 2}
_HUGGING_FACE = {
    "BertForMaskedLM": (_SMALL, {"embeddings.": 5, "layer.0.": 4, "layer.3.": 1, "transform": 0}),
    "DebertaV2Model": (_SMALL | {"relative_attention": True}, {"rel_emb": 5, "layer.3.": 1}),
    "GPT2LMHeadModel": (_SMALL, {"wte": 5, "wpe": 5, "h.0.": 4, "h.3.": 1, "ln_f": 0}),
    "OPTModel": (_SMALL, {"embed_": 5, "layers.3.": 1, "decoder.final_layer_norm": 0}),
    "T5EncoderModel": (_T5, {"shared": 5, "block.0.": 4, "block.3.": 1, "final_layer_norm": 0}),
    "T5Model": (_T5, {"shared": 9, "encoder.block.3.": 5, "decoder.block.0.": 4}),
    "Dinov2Model": (_SMALL, {"embeddings.": 5, "layernorm.": 0}),
    "ResNetModel": ({"depths": [1, 1, 2, 1]}, {"embedder": 6, "stages.2.layers.1": 2}),
    "CLIPModel": (
        {"text_config": _SMALL | {"num_hidden_layers": 2}, "vision_config": _SMALL},
        {"text_model.emb": 3, "vision_model.emb": 5, "_projection": 0, "logit_scale": 0},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", _HUGGING_FACE)
def test_hugging_faces_families(name):
    settings, expected = _HUGGING_FACE[name]
    assert_powers(hugging_face(name, **settings), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "table"), [("T5EncoderModel", "attention_bias"), ("DebertaV2Model", "rel_embeddings")]
)
def test_tables_of_relative_positions_are_not_decayed(name, table):
    assert any(table in found for found in excluded(hugging_face(name, **_HUGGING_FACE[name][0])))


@pytest.mark.parametrize("backbone", ["torchvision/resnet18", "timm/resnet18"])
def test_the_order_of_a_modules_attributes_is_no_evidence(backbone):
    parts = {"head": nn.Linear(2, 2), "student": build(backbone), "teacher": build(backbone)}
    expected = {"head": 0, "student.conv1": 9, "teacher.conv1": 9, "student.layer4.1": 1}
    assert_powers(nn.ModuleDict(parts), expected)


def test_an_order_that_cannot_be_known_is_an_error():
    def stack():
        return nn.ModuleList(nn.TransformerEncoderLayer(2, 1, 2) for _ in range(2))

    with pytest.raises(Refusal, match="in which order ModuleDict runs audio, video"):
        layer_decay(nn.ModuleDict({"audio": stack(), "video": stack()}), 0.5)
    with pytest.raises(Refusal, match="runs adapter before its blocks or after"):
        layer_decay(nn.ModuleDict({"adapter": nn.Linear(2, 2), "net": build("timm/resnet18")}), 0.5)
    assert_powers(nn.ModuleDict({"decoder": stack(), "encoder": stack()}), {"encoder.0": 4})


def test_the_work_grows_with_the_tensors_and_no_faster():
    def calls(experts):
        def block():
            linears = nn.ModuleList(nn.Linear(1, 1) for _ in range(experts))
            return nn.ModuleDict({"norm": nn.LayerNorm(1), "experts": linears})

        model = nn.ModuleDict({"blocks": nn.ModuleList(block() for _ in range(experts))})
        with cProfile.Profile() as profile:
            powers(model)
        return pstats.Stats(profile).total_calls

    assert calls(32) < 20 * calls(8)  # for 14 times the tensors, in 4 times the blocks


def test_names_with_wildcards_in_them_are_taken_literally():
    def block():
        return nn.ModuleDict({name: nn.Linear(1, 1) for name in ("a*", "a[0]", "a?", "ab")})

    model = nn.ModuleDict({"blocks": nn.ModuleList([block(), block()])})
    assert_powers(model, {"blocks.0": 2, "blocks.1": 1})
