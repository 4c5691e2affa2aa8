"""The settings that say how to open a model, which every command and `Encoder.load` share."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from recipes.encoder.backbones import Architecture
from recipes.encoder.lookup import read_model
from recipes.encoder.stored import (
    Network,
    StoredEncoder,
    Use,
    allowed_arguments,
    check_may_build,
    check_network,
)
from recipes.support.inputs import USUAL_SIDE
from toolkit.errors import BadType, BadValue


@dataclass(frozen=True)
class ModelOptions:
    """The backbone that a file's weights go into, and which of its networks they come from."""

    backbone: nn.Module | str | None = None
    backbone_args: Mapping[str, Any] | None = None
    network: Network | None = None

    def __post_init__(self) -> None:
        check_network(self.network)
        if not isinstance(self.backbone_args, Mapping | None):
            raise BadType(
                "backbone_args must map names to values, as in {num_heads: 12}; "
                f"got {self.backbone_args!r}"
            )

    def read(self, model: str | Path, use: Use = "features") -> StoredEncoder:
        named = None if self.backbone is None else self._built
        return read_model(model, named, self.network, use)

    def _named(self, side: int) -> Architecture:
        assert self.backbone is not None
        args = dict(self.backbone_args or {})
        return Architecture.from_settings(self.backbone, side, False, None, args)

    def _built(self) -> tuple[Architecture, nn.Module]:
        architecture, backbone = self._named(USUAL_SIDE), self.backbone
        return architecture, backbone if isinstance(backbone, nn.Module) else architecture.build()

    def architecture_of(self, stored: StoredEncoder) -> Architecture:
        """The architecture to build. Only a backbone of the user's own can replace a stored one."""
        was, args = stored.architecture, dict(self.backbone_args or {})
        if self.backbone is not None and self.backbone != was.as_settings()["backbone"]:
            given = self._named(stored.image_size)
            if given.is_own:
                return given
            if (given.library, given.name) != (was.library, was.name):
                raise BadValue(
                    f"backbone is for a weights file or one of your own; {stored.name} knows its "
                    "stock model"
                )
        if not was.is_own:
            _check_agrees(args, was, stored.name)
            return was
        if self.backbone is None:
            check_may_build(was.name, stored.name)
        others = {key: value for key, value in was.args.items() if key not in args}
        return replace(was, args=allowed_arguments(was.name, others, stored.name) | args)


def _check_agrees(args: dict[str, Any], architecture: Architecture, name: str) -> None:
    for key, value in args.items():
        if key not in architecture.args or architecture.args[key] != value:
            raise BadValue(
                f"{name} says how its backbone is built, so backbone_args cannot set {key} to "
                f"{value!r}. For another input size, give image_size"
            )
