"""Other programs' checkpoints, whose networks can differ from stock ones with the same weights.

Shapes do not show a ViT's number of heads, a stem's padding or the mean of its images. A file's
layout often shows the program that wrote it, and so those too. Where it leaves a doubt, the error
names the setting.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from recipes.encoder.backbones import STEM_PADDING, Architecture
from recipes.encoder.preprocessing import Preprocessing
from recipes.encoder.stored import Weights
from recipes.support.inputs import USUAL_SIDE, Inputs, Resizing
from toolkit.errors import BadValue

_IMAGENET_CROP = 224 / 256
_SOLO_LEARNS_CIFAR = Inputs(mean=(0.4914, 0.4822, 0.4465), std=(0.247, 0.243, 0.261))
_CIFAR_SIDE, _SOLO_LEARNS_PADDING = 32, 2
_BLOCK = "layer2.0.conv1.weight"  # which shows where a ResNet lies
_MOCO_HEADS, _VIT_SMALL_WIDTH = 12, 384


@dataclass(frozen=True)
class Origin:
    """The signs that a file has of MoCo, DINO, MAE or solo-learn.

    Args:
        content: The file, as it was loaded.
        tensors: All its tensors, by their dotted names.
        name: The file's name, for messages.
    """

    content: Mapping[str, Any]
    tensors: Weights
    name: str

    def _has(self, pattern: str) -> bool:
        return any(map(re.compile(pattern).search, self.tensors))

    def _first(self, pattern: str) -> Tensor | None:
        return next(map(self.tensors.get, filter(re.compile(pattern).search, self.tensors)), None)

    @cached_property
    def is_dino(self) -> bool:
        """Whether the file has DINO's layout, which DINOv2 and iBOT share."""
        has_head = self._has(r"teacher.*\.last_layer\.") and self._has("student")
        return has_head or self._has(r"^teacher\.(module\.)?backbone\.")

    @cached_property
    def is_moco(self) -> bool:
        is_linear_evaluation = self.content.get("arch") in ("vit_small", "vit_base")
        return is_linear_evaluation or self._has(r"(^|\.)(base_encoder|encoder_q)\.")

    @cached_property
    def is_mae(self) -> bool:
        is_fine_tuned = self._has(r"^model\.fc_norm\.") and self._has(r"^model\.cls_token")
        has_decoder = self._has(r"(^|\.)decoder_pos_embed$")
        return is_fine_tuned or has_decoder or self._fixed_positions is not None

    def _has_beside_a_probe(self, parts: str) -> bool:
        """Whether the file has one of these modules, and solo-learn's online classifier."""
        start = r"^(state_dict\.)?"
        return self._has(rf"{start}classifier\.weight") and self._has(rf"{start}({parts})\.")

    @cached_property
    def is_solo_learn(self) -> bool:
        return self._has_beside_a_probe("momentum_backbone|momentum_encoder")

    @cached_property
    def may_be_solo_learn(self) -> bool:
        """Whether the file is solo-learn's, or any LightningModule's with the same names."""
        is_lightnings = "pytorch-lightning_version" in self.content
        return self.is_solo_learn or (
            is_lightnings and self._has_beside_a_probe("backbone|encoder")
        )

    @cached_property
    def _fixed_positions(self) -> Tensor | None:
        """A ViT's position table, if it holds sines and cosines as MAE's and MoCo v3's do."""
        table = self._first(r"(^|\.)pos_embed$")
        if table is None or table.ndim != 3 or table.shape[1] < 3:
            return None
        of_class_token, of_first_patch = table[0, :2]
        is_fixed = not of_class_token.any() and set(of_first_patch.tolist()) == {0, 1}
        return table[0] if is_fixed else None

    def architecture(self, named: Architecture) -> Architecture:
        """The backbone that the user has named, as this file's program builds it."""
        if named.is_own:
            return named
        if named.side and named.library == "timm":
            return replace(named, args=self._vit_arguments(named) | named.args)
        if (padding := self._stem_padding(named)) is not None:
            return replace(named, args=named.args | {STEM_PADDING: padding}, small_stem=True)
        return named

    def _vit_arguments(self, named: Architecture) -> dict[str, Any]:
        if self.is_mae and self._has(r"^model\.fc_norm\."):
            return {"global_pool": "avg"}
        token = self._first(r"(^|\.)cls_token$")
        if "num_heads" in named.args or token is None or token.numel() != _VIT_SMALL_WIDTH:
            return {}
        if self.content.get("arch") == "vit_small":
            return {"num_heads": _MOCO_HEADS}
        if self.is_moco or self._has_mocos_positions():
            raise BadValue(
                f"{self.name} looks like MoCo v3's, whose ViT-S has 12 heads where others have 6. "
                "Say which it has, as backbone_args {num_heads: 12}"
            )
        return {}

    def _has_mocos_positions(self) -> bool:
        """Whether the table's first half encodes a patch's row. MAE's encodes its column."""
        if (table := self._fixed_positions) is None:
            return False
        return torch.equal(*table[1:3, : table.shape[1] // 2])

    def _stem_padding(self, named: Architecture) -> int | None:
        """The padding of a ResNet's small stem, if the settings do not give it."""
        prefixes = (key.removesuffix(_BLOCK) for key in self.tensors if key.endswith(_BLOCK))
        stem = self.tensors.get(f"{next(prefixes, '')}conv1.weight")
        is_small = stem is not None and stem.shape[2:] == (3, 3) and "resne" in named.name
        if not is_small or STEM_PADDING in named.args:
            return None
        if self.is_solo_learn:
            return _SOLO_LEARNS_PADDING
        if named.small_stem and not self.may_be_solo_learn:
            return None
        raise BadValue(
            f"{self.name} has a 3 x 3 stem for small images, which solo-learn pads by 2 and most "
            "others by 1. Say which, as backbone_args {stem_padding: 2}"
        )

    def preprocessing(self, architecture: Architecture) -> Preprocessing | None:
        """The preprocessing with which the file's program evaluates, if that program is known."""
        has_projector = self.may_be_solo_learn and self._has_beside_a_probe("projector")
        pads_alike = architecture.args.get(STEM_PADDING) == _SOLO_LEARNS_PADDING
        is_solo_learn = self.is_solo_learn or has_projector or pads_alike
        if is_solo_learn and (architecture.small_stem or architecture.side == _CIFAR_SIDE):
            return Preprocessing(_CIFAR_SIDE, 1.0, _SOLO_LEARNS_CIFAR)
        if is_solo_learn or self.is_moco or self._has_mocos_positions():
            interpolation = "bilinear"
        elif self.is_dino or (architecture.side and self.is_mae):
            interpolation = "bicubic"
        else:
            return None
        return Preprocessing(USUAL_SIDE, _IMAGENET_CROP, Inputs(resizing=Resizing(interpolation)))
