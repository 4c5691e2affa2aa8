"""Networks and checkpoints as MoCo v3, DINO, MAE and solo-learn publish them, with random weights.

The ViT is written out from its paper, so that it shares nothing with timm's but the weights' names.
"""

import argparse
from typing import NamedTuple

import torch
from torch import nn
from torchvision import transforms
from torchvision.models import resnet18

IMAGENET = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
CIFAR = transforms.Normalize((0.4914, 0.4822, 0.4465), (0.247, 0.243, 0.261))
WIDTH, GRID, DEPTH = 384, 14, 2
LIGHTNING = {"pytorch-lightning_version": "2.1.2"}


class ViT(nn.Module):
    """ViT-S/16 with two blocks. `first` is the axis that fixed positions encode first."""

    def __init__(self, heads=6, first=None, pools=False):
        super().__init__()
        self.heads, self.pools = heads, pools
        self.cls_token = nn.Parameter(torch.randn(1, 1, WIDTH))
        table = fixed_positions(first) if first else torch.randn(1, 1 + GRID**2, WIDTH)
        self.pos_embed = nn.Parameter(table)
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(3, WIDTH, 16, 16)})
        self.blocks = nn.ModuleList(block() for _ in range(DEPTH))
        self.add_module("fc_norm" if pools else "norm", nn.LayerNorm(WIDTH, eps=1e-6))

    def forward(self, images):
        patches = self.patch_embed.proj(images).flatten(2).mT
        tokens = torch.cat([self.cls_token.expand(len(images), 1, -1), patches], 1) + self.pos_embed
        for one in self.blocks:
            qkv = one.attn.qkv(one.norm1(tokens)).unflatten(2, (3, self.heads, -1))
            queries, keys, values = qkv.permute(2, 0, 3, 1, 4)
            weights = (queries @ keys.mT / keys.shape[-1] ** 0.5).softmax(-1)
            tokens = tokens + one.attn.proj((weights @ values).transpose(1, 2).flatten(2))
            tokens = tokens + one.mlp.fc2(nn.functional.gelu(one.mlp.fc1(one.norm2(tokens))))
        return self.fc_norm(tokens[:, 1:].mean(1)) if self.pools else self.norm(tokens[:, 0])


def block():
    attention = {"qkv": nn.Linear(WIDTH, 3 * WIDTH), "proj": nn.Linear(WIDTH, WIDTH)}
    attention["qkv"].weight.data *= 4  # far from uniform, as after training
    mlp = {"fc1": nn.Linear(WIDTH, 4 * WIDTH), "fc2": nn.Linear(4 * WIDTH, WIDTH)}
    norms = {name: nn.LayerNorm(WIDTH, eps=1e-6) for name in ("norm1", "norm2")}
    return nn.ModuleDict(norms | {"attn": nn.ModuleDict(attention), "mlp": nn.ModuleDict(mlp)})


def fixed_positions(first):
    rows, columns = torch.cartesian_prod(*[torch.arange(GRID)] * 2).T
    rates = 1e-4 ** (torch.arange(WIDTH // 4) / (WIDTH // 4))
    axes = (rows, columns) if first == "rows" else (columns, rows)
    waves = [wave(axis[:, None] * rates) for axis in axes for wave in (torch.sin, torch.cos)]
    return torch.cat([torch.zeros(1, WIDTH), torch.cat(waves, 1)])[None]


def resnet(padding=None):
    model = resnet18()
    model.fc = nn.Identity()
    if padding:
        model.conv1, model.maxpool = nn.Conv2d(3, 64, 3, padding=padding, bias=False), nn.Identity()
    return model.eval()


def under(prefix, module):
    return {prefix + key: value for key, value in module.state_dict().items()}


def head(prefix):
    return under(prefix, nn.Linear(4, 4))


def imagenet_transform(interpolation):
    resize = transforms.Resize(256, transforms.InterpolationMode(interpolation))
    return transforms.Compose([resize, transforms.CenterCrop(224), transforms.ToTensor(), IMAGENET])


class Published(NamedTuple):
    content: dict
    networks: dict  # by the value of `network` that chooses each; None for the paper's
    transform: object


def moco_v3(make, arch):
    student, teacher = make(), make()
    weights = under("module.base_encoder.", student) | head("module.base_encoder.head.0.")
    weights |= under("module.momentum_encoder.", teacher) | head("module.predictor.0.")
    networks = {None: student, "student": student, "teacher": teacher}
    content = {"epoch": 300, "arch": arch, "state_dict": weights}
    return Published(content, networks, imagenet_transform("bilinear"))


def dino(make, teachers_prefix="backbone."):
    student, teacher = make(), make()
    content = {
        "student": under("module.backbone.", student) | head("module.head.last_layer."),
        "teacher": under(teachers_prefix, teacher) | head("head.last_layer."),
        "args": argparse.Namespace(arch="vit_small"),
        "dino_loss": {"center": torch.zeros(1, 4)},
    }
    networks = {None: teacher, "student": student, "teacher": teacher}
    return Published(content, networks, imagenet_transform("bicubic"))


def alone(model, wrap, interpolation):
    return Published(wrap(model), {None: model}, imagenet_transform(interpolation))


def solo_learn(make, transform, has_teacher=True, name="backbone"):
    networks = dict.fromkeys([None, "student"], make())
    weights = under(f"{name}.", networks[None]) | head("classifier.") | head("projector.0.")
    if has_teacher:
        networks["teacher"] = make()
        weights |= under(f"momentum_{name}.", networks["teacher"])
    return Published(LIGHTNING | {"state_dict": weights}, networks, transform)


def mocos_vit():
    return ViT(12, "rows")


def solo_learns_cifar(**layout):
    return solo_learn(
        lambda: resnet(2), transforms.Compose([transforms.ToTensor(), CIFAR]), **layout
    )


def maes_training(vit):
    decoder = {"mask_token": torch.zeros(1, 1, 4), "decoder_pos_embed": torch.zeros(1, 197, 4)}
    return {
        "model": under("", vit) | decoder | head("decoder_embed."),
        "args": argparse.Namespace(),
    }


# Those whose layout says all.
PLAIN = {
    "MoCo v3, ViT": lambda: moco_v3(mocos_vit, "vit_small"),
    "MoCo v3, ResNet": lambda: moco_v3(resnet, "resnet50"),
    "MoCo v3, linear, ViT": lambda: alone(
        mocos_vit(),
        lambda vit: {
            "arch": "vit_small",
            "state_dict": under("module.", vit) | head("module.head."),
        },
        "bilinear",
    ),
    "DINO, ViT": lambda: dino(ViT),
    "DINO, ResNet": lambda: dino(resnet, "module.backbone."),
    "MAE, released, ViT": lambda: alone(
        ViT(first="columns"), lambda vit: {"model": under("", vit)}, "bicubic"
    ),
    "MAE, in training, ViT": lambda: alone(ViT(first="columns"), maes_training, "bicubic"),
    "MAE, fine-tuned, ViT": lambda: alone(
        ViT(pools=True), lambda vit: {"model": under("", vit) | head("head.")}, "bicubic"
    ),
    "solo-learn, CIFAR": solo_learns_cifar,
    "solo-learn, CIFAR, of 2021": lambda: solo_learns_cifar(name="encoder"),
    "solo-learn, ResNet": lambda: solo_learn(resnet, imagenet_transform("bilinear")),
    "solo-learn, SimCLR, ViT": lambda: solo_learn(ViT, imagenet_transform("bilinear"), False),
}
# Those that another program could have written too, and what the user must say.
DOUBTFUL = {
    "MoCo v3, for DeiT, ViT": (
        lambda: alone(mocos_vit(), lambda vit: {"model": under("", vit)}, "bilinear"),
        {"num_heads": 12},
    ),
    "MoCo v3, without arch, ViT": (lambda: moco_v3(mocos_vit, None), {"num_heads": 12}),
    "solo-learn, MoCo v3, ViT": (
        lambda: solo_learn(mocos_vit, imagenet_transform("bilinear")),
        {"num_heads": 12},
    ),
    "solo-learn, CIFAR, SimCLR": (
        lambda: solo_learns_cifar(has_teacher=False),
        {"stem_padding": 2},
    ),
}
