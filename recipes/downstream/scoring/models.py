"""The models that `evaluate` is given: stored ones by their names, and those in memory."""

import copy
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from recipes.encoder import Encoder
from recipes.encoder.backbones import OWN, Architecture
from recipes.encoder.options import ModelOptions
from recipes.encoder.pretrained.transforms import usual_preprocessing
from recipes.encoder.stem import channels_of
from recipes.encoder.stored import StoredEncoder
from recipes.support.placeholders import placeholder
from toolkit.errors import BadType, BadValue
from toolkit.support.modes import evaluating

Model = str | Path | nn.Module | Encoder


class NamedModel(NamedTuple):
    name: str
    model: StoredEncoder | Encoder  # a stored one is built only when its turn comes

    def encoder(self, opening: ModelOptions, image_size: int | None) -> Encoder:
        if isinstance(self.model, StoredEncoder):
            return Encoder.from_stored(self.model, opening, image_size)
        return replace(self.model, image_size=image_size or self.model.image_size)


@contextmanager
def opened(
    models: Sequence[Any], opening: ModelOptions, image_size: int | None
) -> Iterator[list[NamedModel]]:
    """Read the stored models, and keep those in memory in eval mode for a while."""
    has_a_name = any(isinstance(model, str | os.PathLike) for model in models)
    if not has_a_name and (opening.backbone is not None or opening.backbone_args):
        raise BadValue("a model in memory is built already, so unset backbone and backbone_args")
    named, seen = [], Counter[str]()
    with ExitStack() as modes:
        for model in models:
            if isinstance(model, str | os.PathLike):
                named.append(NamedModel(str(model), opening.read(os.fspath(model))))
                continue
            encoder = _in_float32(_as_encoder(model, opening, image_size))
            modes.enter_context(evaluating(encoder.model))
            name = str(model.architecture) if isinstance(model, Encoder) else type(model).__name__
            seen[name] += 1
            named.append(NamedModel(name if seen[name] == 1 else f"{name} {seen[name]}", encoder))
        yield named


def _as_encoder(model: Any, opening: ModelOptions, image_size: int | None) -> Encoder:
    if hasattr(model, "as_encoder"):  # one of our methods, whose class would import Lightning
        return model.as_encoder(opening.network)
    if not isinstance(model, nn.Module | Encoder):
        raise BadType(f"a model must be a name, a path, a module or an Encoder, got {model!r:.80}")
    encoder = model if isinstance(model, Encoder) else _of_module(model, image_size)
    if opening.network not in (None, encoder.network):
        raise BadValue(f"this {type(model).__name__} is one network already, so unset network")
    return encoder


def _of_module(module: nn.Module, image_size: int | None) -> Encoder:
    """A module with the preprocessing that it names, as timm's do, or else with ImageNet's."""
    architecture = Architecture(OWN, placeholder(module))
    size, crop, inputs = usual_preprocessing(architecture, module)
    inputs = inputs.with_channels(channels_of(module, image_size or size))
    return Encoder(architecture, size, crop, module, inputs)


def _in_float32(encoder: Encoder) -> Encoder:
    """The encoder, or a copy if its weights have another precision than the images."""
    floats = {param.dtype for param in encoder.model.parameters() if param.is_floating_point()}
    if floats <= {torch.float32}:
        return encoder
    return replace(encoder, model=copy.deepcopy(encoder.model).float())
