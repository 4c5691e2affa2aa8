"""A backbone's weights, found in a file that some other program saved."""

import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from recipes.encoder.backbones import Architecture
from recipes.encoder.copies import choose_copy
from recipes.encoder.origins import Origin
from recipes.encoder.pretrained.transforms import usual_preprocessing
from recipes.encoder.stem import channels_of, stored_channels
from recipes.encoder.stored import Network, StoredEncoder, Weights, reading, weights_below
from recipes.encoder.vit import stored_side
from recipes.support.inputs import checked_channels
from toolkit.checkpoint.load import UnsafeCheckpoint, load_checkpoint
from toolkit.errors import MismatchedWeights

_MAX_DEPTH = 3  # of dicts within dicts
_CHUNK = re.compile(r"^blocks\.\d+\.(?=\d+\.)")  # DINOv2's training code groups its blocks
# Research code saves its options and its scores beside its weights.
_BESIDE_WEIGHTS = ["argparse.Namespace", "numpy.dtype", "numpy.ndarray"] + [
    f"numpy.{core}.multiarray.{name}"
    for core in ("core", "_core")
    for name in ("scalar", "_reconstruct")
]


class _Skipped:
    """Takes the place of an object that we have no use for, so none of its code runs."""

    def __init__(self, *args: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...


def load_weights(path: Path) -> dict[str, Any]:
    if path.suffix == ".safetensors":
        with reading(str(path)):
            return safetensors.torch.load_file(path)
    try:
        with torch.serialization.safe_globals([(_Skipped, name) for name in _BESIDE_WEIGHTS]):
            return load_checkpoint(path)
    except UnsafeCheckpoint as error:
        raise UnsafeCheckpoint(
            f"{path} holds objects other than tensors and plain values, and loading them could run "
            "code. If you trust it, load it yourself and save only its state dict"
        ) from error


def from_weights(
    content: Mapping[str, Any],
    named: Architecture,
    model: nn.Module,
    name: str,
    network: Network | None,
) -> StoredEncoder:
    """Find a backbone's weights under any prefix, such as `state_dict.module.base_encoder.`."""
    origin = Origin(content, dict(_flat(content)), name)
    if (architecture := origin.architecture(named)) != named:
        model = architecture.build()
    copies = _copies(origin.tensors, architecture, model, name)
    prefix, network = choose_copy(list(copies), network, origin)
    weights = _without_heads(copies[prefix], model)

    if side := architecture.side:
        architecture = architecture.at_size(stored_side(model, side, weights))
    has_tag = not architecture.is_own and "." in architecture.name  # which is the user's choice
    known = None if has_tag else origin.preprocessing(architecture)
    usual_size, *_ = usual = usual_preprocessing(architecture, model)
    size, crop, inputs = known or usual
    takes_one_size = getattr(model, "pretrained_cfg", {}).get("fixed_input_size")
    size = architecture.side or (usual_size if takes_one_size else size)
    built = channels_of(model, size) if architecture.is_own else architecture.channels
    channels = checked_channels(stored_channels(model, built, weights), f"in {name}, the ")
    architecture, inputs = architecture.with_channels(channels), inputs.with_channels(channels)
    return StoredEncoder(
        name, architecture, size, crop, weights, inputs, network=network, is_bare=True
    )


def _flat(content: Mapping[Any, Any], prefix: str = "", depth: int = 0) -> Iterator[Any]:
    for key, value in content.items():
        if isinstance(value, Tensor):
            yield f"{prefix}{key}", value
        elif isinstance(value, Mapping) and depth < _MAX_DEPTH:
            yield from _flat(value, f"{prefix}{key}.", depth + 1)


def _copies(
    stored: Weights, architecture: Architecture, model: nn.Module, name: str
) -> dict[str, Weights]:
    """The weights under each prefix that holds the whole backbone."""
    needed = [key for key in model.state_dict() if not key.endswith("num_batches_tracked")]

    def lacking(weights: Weights) -> list[str]:
        return [key for key in needed if key not in weights]

    found = _by_prefix(stored, len(needed) / 2)
    if architecture.library == "timm" and all(map(lacking, found.values())):
        found = {key: _in_timms_layout(one, architecture, model) for key, one in found.items()}
    whole = {prefix: weights for prefix, weights in found.items() if not lacking(weights)}
    if not whole:
        first, *more = min(map(lacking, found.values()), key=len, default=needed)
        raise MismatchedWeights(
            f"the weights in {name} are not for this backbone: they lack {first} and "
            f"{len(more)} more"
        )
    return whole


def _without_heads(weights: Weights, model: nn.Module) -> Weights:
    """Keep all that lies in the backbone's layers, so that a deeper model cannot pass for it."""
    own = model.state_dict()
    layers = {key.partition(".")[0] for key in own} | {"reg_token", "register_tokens"}
    return own | {key: w for key, w in weights.items() if key.partition(".")[0] in layers}


def _by_prefix(stored: Weights, fewest: float) -> dict[str, Weights]:
    """The weights under each prefix that has enough of them."""
    counts = Counter(key[: at.end()] for key in stored for at in re.finditer(r"^|\.", key))
    return {prefix: weights_below(prefix, stored) for prefix, n in counts.items() if n >= fewest}


def _in_timms_layout(weights: Weights, architecture: Architecture, model: nn.Module) -> Weights:
    """Convert the authors' weights by the filter that timm applies to their published files."""
    convert = getattr(sys.modules[type(model).__module__], "checkpoint_filter_fn", None)
    if architecture.side:
        weights = {_CHUNK.sub("blocks.", key): weight for key, weight in weights.items()}
        with torch.device("meta"):  # at the stored size, or the filter would resize the positions
            model = architecture.at_size(stored_side(model, architecture.side, weights)).build()
    with suppress(Exception):  # it may fail in any way on what lies under another prefix
        return convert(dict(weights), model) if convert else weights
    return weights
