import copy

import pytest
import timm
import torch
import torchvision
from torch import nn

from tests.optimizer_cases import assert_same
from toolkit import Rule, layer_decay, param_groups
from toolkit.optim import LAMB, LARS, LaProp
from toolkit.support.group_roles import roles_in


def build(name, **arguments):
    with torch.device("cpu" if "regnet" in name else "meta"):  # its widths are computed by torch
        library, name = name.split("/")
        factory = timm.create_model if library == "timm" else torchvision.models.get_model
        return factory(name, **arguments)


def settings(module, rules=(), **options):
    groups = torch.optim.SGD(
        param_groups(module, rules, lr=1, **options), lr=1, weight_decay=1
    ).param_groups
    return {
        name: (group["weight_decay"], group["adapt"], group["lr"])
        for group in groups
        for name in group["param_names"]
    }


def excluded(module):
    return {name for name, setting in settings(module).items() if setting[:2] == (0, False)}


@pytest.mark.parametrize(
    "name",
    [
        "torchvision/resnet18",
        "torchvision/vit_b_32",
        "torchvision/convnext_tiny",
        "torchvision/swin_t",
        "timm/vit_small_patch14_reg4_dinov2",
        "timm/convnextv2_atto",
        "timm/convnext_atto",
        "timm/swin_tiny_patch4_window7_224",
    ],
)
def test_only_the_weights_of_linear_maps_are_decayed(name):
    model = build(name)
    maps = {
        f"{path}.in_proj_weight" if isinstance(layer, nn.MultiheadAttention) else f"{path}.weight"
        for path, layer in model.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d | nn.MultiheadAttention)
    }
    assert excluded(model) == dict(model.named_parameters()).keys() - maps
    grouped = [param for group in param_groups(model) for param in group["params"]]
    assert len(grouped) == len(set(grouped)) == len(list(model.parameters()))


class Lister(nn.Module):
    def __init__(self):
        super().__init__()
        self.special, self.ordinary = nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)

    def no_weight_decay(self):
        return {"special.weight"}


def oddities():
    return nn.ModuleDict(
        {
            "anonymous": nn.LayerNorm((4, 4), bias=False),
            "norm_in_name_only": nn.Linear(4, 1, bias=False),
            "token_embedding": nn.Embedding(4, 4),
            "position_embeddings": nn.Embedding(4, 4),
            "deep": nn.Sequential(Lister()),
        }
    )


def test_norms_by_type_and_lists_with_their_prefix():
    expected = {"anonymous.weight", "position_embeddings.weight", "deep.0.special.weight"}
    assert excluded(oddities()) == expected


def test_sees_through_compile():
    wrapped = oddities()
    wrapped["deep"] = torch.compile(wrapped["deep"])
    rules = [Rule("deep.0.ordinary.*", lr_scale=0.5)]
    assert settings(torch.compile(wrapped), rules) == settings(oddities(), rules)


def test_tied_weights_appear_once_and_match_by_either_name():
    model = nn.ModuleDict({"embed": nn.Embedding(5, 3), "head": nn.Linear(3, 5, bias=False)})
    model["head"].weight = model["embed"].weight
    assert settings(model, [Rule("head.*", lr_scale=0.5)]) == {"embed.weight": (1, True, 0.5)}


def test_rules_apply_in_order_key_by_key_on_top_of_the_default():
    model = nn.Sequential(nn.Linear(2, 2), nn.Conv1d(2, 2, 2))
    rules = [
        Rule("*", lr_scale=0.5),
        Rule(nn.Conv1d, lr_scale=0.5, weight_decay=3),
        Rule(lambda name, param: param.ndim == 3, weight_decay=4, adapt=False),
    ]
    assert settings(model, rules) == {
        "0.weight": (1, True, 0.5),
        "0.bias": (0, False, 0.5),
        "1.weight": (4, False, 0.25),
        "1.bias": (3, False, 0.25),
    }
    assert set(settings(model, exclude_bias_and_norm=False).values()) == {(1, True, 1)}


def test_groups_have_distinct_names_and_hold_frozen_parameters():
    model = build("torchvision/resnet18").requires_grad_(False)
    groups = LARS(param_groups(model, layer_decay(model, 0.9999), lr=1), lr=1).param_groups
    assert len({group["name"] for group in groups}) == len(groups) == 20
    assert sum(len(group["params"]) for group in groups) == 62


def test_a_pattern_that_matches_nothing_shows_near_names():
    with pytest.raises(ValueError, match=r"'fcc\.\*' matches no parameter.*fc\.bias"):
        param_groups(build("torchvision/resnet18"), [Rule("fcc.*", lr_scale=2)])


@pytest.mark.parametrize(
    ("name", "powers"),
    [
        (
            "torchvision/resnet18",
            {"conv1.weight": 9, "layer1.0.bn1.bias": 8, "layer4.1.conv2.weight": 1},
        ),
        ("timm/resnet50", {"bn1.weight": 17, "layer2.0.downsample.0.weight": 13, "fc.weight": 0}),
        (
            "timm/vit_tiny_patch16_224",
            {"cls_token": 13, "blocks.10.mlp.fc1.bias": 2, "norm.bias": 0},
        ),
        (
            "torchvision/vit_b_32",
            {
                "encoder.pos_embedding": 13,
                "encoder.layers.encoder_layer_1.mlp.0.weight": 11,
                "heads.head.weight": 0,
            },
        ),
    ],
)
def test_layer_decay(name, powers):
    model = nn.ModuleDict({"net": build(name)})
    for rules in (layer_decay(model, 0.5), layer_decay(model["net"], 0.5, prefix="net")):
        found = settings(model, rules)
        assert {key: found[f"net.{key}"][2] for key in powers} == {
            k: 0.5**p for k, p in powers.items()
        }


@pytest.mark.parametrize("setting", ["weight_decay", "lr_scale"])
@pytest.mark.parametrize("value", [-0.1, float("inf"), float("nan")])
def test_a_rule_rejects_impossible_numbers(setting, value):
    with pytest.raises(ValueError, match=setting):
        Rule("*", **{setting: value})


@pytest.mark.parametrize("match", [nn.Linear(1, 1), 3])
def test_a_rule_rejects_what_cannot_match(match):
    with pytest.raises(TypeError, match="name pattern, module type or predicate"):
        Rule(match)


def test_scales_reach_a_plain_optimizer_and_name_their_groups():
    model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(4)))
    rules = [Rule("0.*", lr_scale=0), Rule("1.*", lr_scale=2), Rule("2.*", adapt=False)]
    groups = torch.optim.SGD(param_groups(model, rules, lr=0.1), lr=0.1).param_groups
    lrs = {"decay_lr_x0": 0, "decay_lr_x2": 0.2, "decay_no_adapt": 0.1, "decay": 0.1}
    assert {group["name"]: group["lr"] for group in groups} == lrs


def test_a_norm_of_ones_own_is_known_by_its_name_and_a_tied_weight_by_both():
    class HeadNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = self.alias = nn.Parameter(torch.ones(3, 4))

    (group,) = param_groups(HeadNorm(), [Rule("alias", lr_scale=0.5)], lr=1)
    assert (group["weight_decay"], group["adapt"], group["lr"]) == (0, False, 0.5)


def test_a_block_is_two_layers_or_more():
    def block(layers):
        return nn.ModuleDict({str(n): nn.Linear(2, 2, bias=False) for n in range(layers)})

    rules = layer_decay(nn.Sequential(block(1), block(2), block(2), block(1)), 0.5)
    assert [rule.lr_scale for rule in rules] == [0.125, 0.25, 0.25, 0.5, 0.5]
    with pytest.raises(ValueError, match="layer decay"):
        layer_decay(nn.Sequential(block(2)), 0)


def test_a_scale_is_in_the_groups_lr_and_needs_one():
    layer, rules = nn.Linear(2, 2), [Rule("weight", lr_scale=0.5)]
    groups = param_groups(layer, rules, lr=2)
    assert [group["lr"] for group in groups] == [1, 2]
    # timm's schedulers would apply it again.
    assert not any("lr_scale" in group for group in groups)
    with pytest.raises(ValueError, match=r"param_groups\(model, rules, lr=1e-3\)"):
        param_groups(layer, rules)
    assert param_groups(layer, [Rule("*", options={"lr": 4}), *rules])[0]["lr"] == 2
    assert not any("lr" in group for group in param_groups(layer))


def test_parameters_get_no_attribute():
    model = nn.Embedding(3, 2)
    assert [*roles_in(param_groups(model)[0]).values()] == ["embedding"] and vars(
        model.weight
    ) == {}


@pytest.mark.slow
@pytest.mark.parametrize("kind", [torch.optim.AdamW, LAMB, LaProp])
def test_a_compiled_step_equals_the_eager_one(kind):
    nets = [net := nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16)), copy.deepcopy(net)]
    for net, compiled in zip(nets, (False, True), strict=True):
        optimizer = kind(param_groups(net, [Rule("0.*", lr_scale=0.5)], lr=0.01), lr=0.01)
        step = torch.compile(optimizer.step, backend="aot_eager") if compiled else optimizer.step
        for seed in range(4):
            torch.manual_seed(seed)
            for param in net.parameters():
                param.grad = torch.randn_like(param)
            step()
    assert_same(nets[0].parameters(), nets[1].parameters(), 1e-6)


def test_a_rule_takes_any_of_several_matches_and_each_must_find_something():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Embedding(2, 2))
    groups = param_groups(model, [Rule(["0.weight", nn.Embedding], name="both")])
    assert (groups[0]["name"], groups[0]["param_names"]) == ("both", ["0.weight", "2.weight"])
    with pytest.raises(ValueError, match=r"'9\.\*' matches no parameter"):
        param_groups(model, [Rule(["0.*", "9.*"])])
    with pytest.raises(TypeError, match="list object"):
        Rule([])
