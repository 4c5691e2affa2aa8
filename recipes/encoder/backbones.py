"""Backbones: stock torchvision, timm or Hugging Face models without a classifier, or one's own."""

import difflib
import inspect
import re
import sys
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import timm
import torch
import torchvision
from torch import nn

from recipes.encoder import hugging_face
from recipes.encoder.budget import check_numbers, limit_model_size
from recipes.encoder.stock import (
    PRESETS,
    find_stock,
    remove_classifier,
    stock_names,
    takes_any_size,
    without_sources,
)
from recipes.support.limits import MAX_SIDE, check_sizes
from recipes.support.placeholders import is_placeholder, placeholder
from toolkit.errors import BadType, BadValue, FileProblem, Refusal

DEFAULT_BACKBONE = "resnet18"
OWN = "own"  # in place of a library
STEM_PADDING = "stem_padding"  # our own key in `backbone_args`, which also asks for a small stem
_MAX_PADDING = 3
# A method's settings beside a backbone that came ready built, which they could not change.
READY_BUILT: dict[str, Any] = {"small_stem": False, "patch_size": None, "backbone_args": None}
# What each library calls the number of channels, and the side that a ViT is built for.
_CHANNELS = {"timm": "in_chans", hugging_face.LIBRARY: "num_channels"}
_SIDE = {"timm": "img_size", "torchvision": "image_size"}
_VITS = ("vit_", "deit")
_DOTTED = re.compile(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)+")


@dataclass(frozen=True)
class Architecture:
    """A description from which a backbone can be built again.

    For a backbone of the user's own, `name` is its class path, or `<PATH object>` if it came ready
    built, with arguments that nobody knows.
    """

    library: str
    name: str
    args: dict[str, Any] = field(default_factory=dict)
    small_stem: bool = False

    @classmethod
    def from_settings(
        cls,
        name: str | nn.Module,
        image_size: int,
        small_stem: bool,
        patch_size: int | None,
        args: Any,
    ) -> "Architecture":
        if isinstance(name, nn.Module):
            if small_stem or patch_size or args:
                raise BadValue(
                    "small_stem, patch_size and backbone_args cannot change a backbone that is "
                    "built already: unset them"
                )
            return cls(OWN, placeholder(name))
        if not isinstance(name, str):
            raise BadType(f"backbone must be a name, a class path or an nn.Module, got {name!r}")
        small_stem |= name in PRESETS and name.startswith("resnet")
        name, preset = PRESETS.get(name, (name, {}))
        library, name = _find(name)
        args = preset | (args or {})
        small_stem |= library != OWN and STEM_PADDING in args
        by_patches = library in _SIDE and name.startswith(_VITS)
        if patch_size is not None:
            if library != "timm" or not by_patches:
                raise BadValue(f"patch_size needs one of timm's ViTs, not {library}/{name}")
            check_sizes(MAX_SIDE, patch_size=patch_size)
            args["patch_size"] = patch_size
        if by_patches and library == "timm":
            # Dynamic, for the smaller views of multi-crop.
            dynamic = {"dynamic_img_size": True} if takes_any_size(name.partition(".")[0]) else {}
            args = {"img_size": image_size} | dynamic | args
        elif by_patches:
            args = {"image_size": image_size} | args
        return cls(library, name, args, small_stem)

    def __str__(self) -> str:
        name = self.name if self.is_own else f"{self.library}/{self.name}"
        for preset, (stock, args) in PRESETS.items():
            if name == stock and args.items() <= self.args.items():
                return preset
        return name

    @property
    def is_own(self) -> bool:
        return self.library == OWN

    @property
    def channels(self) -> int:
        """The number of input channels. torchvision's models are adapted after they are built."""
        return self.args.get(_CHANNELS.get(self.library, ""), 3)

    def with_channels(self, channels: int) -> "Architecture":
        if self.library not in _CHANNELS or channels == self.channels:
            return self
        name = _CHANNELS[self.library]
        others = {key: value for key, value in self.args.items() if key != name}
        return replace(self, args=others | ({} if channels == 3 else {name: channels}))

    @property
    def side(self) -> int | None:
        """The image size that a ViT's position table is built for."""
        side = self.args.get(_SIDE.get(self.library, ""))
        return side if isinstance(side, int) and self.name.startswith(_VITS) else None

    def at_size(self, side: int) -> "Architecture":
        return replace(self, args=self.args | {_SIDE[self.library]: side}) if self.side else self

    def as_settings(self) -> dict[str, Any]:
        """A method's arguments that build it, with no need for the weights that it started from."""
        return {
            "pretrained": False,
            "backbone": self.name if self.is_own else f"{self.library}/{self.name}",
            "backbone_args": self.args,
            "small_stem": self.small_stem,
        }

    def build(self, pretrained: bool = False) -> nn.Module:
        if pretrained and self.small_stem:
            raise BadValue("small_stem would discard the pretrained stem: choose one of the two")
        if pretrained and self.is_own:
            raise BadValue(
                f"{self.name} is your own, so it has no pretrained weights: unset pretrained"
            )
        with limit_model_size():
            model: Any = self._own_model() if self.is_own else self._stock_model(pretrained)
        if self.small_stem:
            if not all(hasattr(model, part) for part in ("conv1", "bn1", "maxpool")):
                raise BadValue(f"small_stem needs a ResNet, not {self.name}")
            padding = self.args.get(STEM_PADDING, 1)
            if type(padding) is not int or not 0 <= padding <= _MAX_PADDING:
                raise BadValue(f"{STEM_PADDING} must be 0 to {_MAX_PADDING}, got {padding!r}")
            width = model.bn1.num_features
            model.conv1 = nn.Conv2d(self.channels, width, 3, padding=padding, bias=False)
            model.maxpool = nn.Identity()
        return model

    def check_builds(self, model: nn.Module) -> None:
        """Check that a model with a changed stem can be built again. A few of timm's cannot."""
        if self.library != "timm":
            return
        built = replace(self, args=without_sources(self.args)).build()
        ours, theirs = ({k: w.shape for k, w in m.state_dict().items()} for m in (model, built))
        if ours != theirs:
            raise BadValue(
                f"{self.name} cannot be adapted to {self.channels} channels: build it for them, "
                f"with backbone_args {{in_chans: {self.channels}}}"
            )

    def _own_model(self) -> nn.Module:
        if is_placeholder(self.name):
            raise BadValue(
                f"the backbone was a {self.name} that came ready built: give one like it as the "
                "backbone, and it gets the stored weights"
            )
        module, _, name = self.name.rpartition(".")
        maker: Any = getattr(import_module(module), name, None)
        try:
            inspect.signature(maker).bind(**self.args)
        except TypeError as error:
            cause = error if maker else f"{module} has no {name}"
            raise BadValue(f"cannot build the backbone {self.name}: {cause}") from error
        model = maker(**self.args)
        if not isinstance(model, nn.Module):
            raise BadValue(f"the backbone {self.name} gives a {type(model).__name__}, not a module")
        return model

    def _stock_model(self, pretrained: bool) -> nn.Module:
        try:
            if self.args:
                self._check_size()
            return self._from_library(pretrained)
        except Refusal:
            raise
        except OSError as error:
            raise FileProblem(f"cannot get the weights of {self.name}: {error}") from error
        except Exception as error:  # the libraries have no one kind for a bad argument
            raise BadValue(f"cannot build {self.name} with {self.args}: {error}") from error

    def _check_size(self) -> None:
        check_numbers(self.args, "backbone_args")
        with (
            suppress(NotImplementedError, RuntimeError, OSError),  # some models read their values
            torch.random.fork_rng(devices=[]),
            torch.device("meta"),
            limit_model_size(),
        ):
            replace(self, args=without_sources(self.args))._from_library(pretrained=False)

    def _from_library(self, pretrained: bool) -> nn.Module:
        if self.library == hugging_face.LIBRARY:
            if pretrained:
                raise BadValue("give a Hugging Face model's name as pretrained, in place of true")
            return hugging_face.build(self.name, self.args)
        args = {key: value for key, value in self.args.items() if key != STEM_PADDING}
        if self.library == "torchvision":
            weights = "DEFAULT" if pretrained else None
            model = torchvision.models.get_model(self.name, weights=weights, **args)
            remove_classifier(model)
            return model
        return timm.create_model(self.name, pretrained=pretrained, num_classes=0, **args)


def _find(name: str) -> tuple[str, str]:
    if stock := find_stock(name):
        return stock
    package = name.partition(".")[0]
    importable = _DOTTED.fullmatch(name) and (package in sys.modules or find_spec(package))
    if importable or is_placeholder(name):
        return OWN, name
    known = set(PRESETS).union(*stock_names().values())
    near = difflib.get_close_matches(name.rpartition("/")[2], known)
    raise BadValue(
        f"unknown backbone {name!r}: it must be one of torchvision's ResNets and ViTs, a timm "
        f"model, or a class path on PYTHONPATH. Near names: {', '.join(near) or 'none'}"
    )
