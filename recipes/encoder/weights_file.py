"""A backbone's weights, found in a file that some other program saved."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from recipes.encoder.backbones import Architecture
from recipes.encoder.pretrained import usual_preprocessing
from recipes.encoder.stem import channels_of
from recipes.encoder.stored import StoredEncoder, Weights
from recipes.encoder.vit import stored_side
from recipes.support.inputs import Inputs
from toolkit.errors import MismatchedWeights

_MAX_DEPTH = 3  # of dicts within dicts


def from_weights(
    content: Mapping[str, Any], architecture: Architecture, model: nn.Module, name: str
) -> StoredEncoder:
    """They may lie under any prefix, such as `state_dict.module.base_encoder.`."""
    weights = _backbone_weights(dict(_flat(content)), model, name)
    size, crop, inputs = usual_preprocessing(architecture, model)
    if architecture.side:
        size = stored_side(model, architecture.side, weights)
        architecture = architecture.at_size(size)
    if architecture.is_own and (channels := channels_of(model, size)) != 3:
        inputs = replace(Inputs.for_channels(channels), resizing=inputs.resizing)
    return StoredEncoder(name, architecture, size, crop, weights, inputs)


def _flat(content: Mapping[Any, Any], prefix: str = "", depth: int = 0) -> Iterator[Any]:
    for key, value in content.items():
        if isinstance(value, Tensor):
            yield f"{prefix}{key}", value
        elif isinstance(value, Mapping) and depth < _MAX_DEPTH:
            yield from _flat(value, f"{prefix}{key}.", depth + 1)


def _backbone_weights(stored: Weights, model: nn.Module, name: str) -> Weights:
    own = model.state_dict()
    needed = [key for key in own if not key.endswith("num_batches_tracked")]
    first = needed[0]
    prefixes = [key.removesuffix(first) for key in stored if f".{key}".endswith(f".{first}")]
    whole = [prefix for prefix in prefixes if all(prefix + key in stored for key in needed)]
    if not whole:
        prefix = prefixes[0] if prefixes else ""
        lacking = [key for key in needed if prefix + key not in stored]
        raise MismatchedWeights(
            f"the weights in {name} are not for this backbone: they lack {lacking[0]} and "
            f"{len(lacking) - 1} more"
        )
    prefix, *others = whole
    if others:
        warnings.warn(
            f"{name} holds this backbone {len(whole)} times: using {prefix}*, and not {others[0]}*",
            stacklevel=1,
        )
    inside = {key.removeprefix(prefix): w for key, w in stored.items() if key.startswith(prefix)}
    # Heads are left out. What lies within the backbone's own layers must stay, so that a deeper
    # model's weights do not pass for a shallower one's.
    layers = {key.partition(".")[0] for key in own} | {"reg_token", "register_tokens"}
    return own | {key: w for key, w in inside.items() if key.partition(".")[0] in layers}
