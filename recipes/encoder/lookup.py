"""The one way to name a model: a checkpoint, a folder, a weights file, or a pretrained name."""

import json
import re
from collections.abc import Callable
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import GatedRepoError
from torch import nn

from recipes.encoder.backbones import Architecture
from recipes.encoder.budget import check_numbers
from recipes.encoder.pretrained.of_timm import from_timm
from recipes.encoder.pretrained.of_torchvision import from_torchvision
from recipes.encoder.pretrained.of_transformers import from_timm_in_transformers, from_transformers
from recipes.encoder.stock import PRESETS, find_stock
from recipes.encoder.stored import KEY, Network, StoredEncoder, Use, is_an_export, reading
from recipes.encoder.weights_file import from_weights, load_weights
from recipes.support.paths import (
    EXPORT_CONFIG,
    EXPORT_TRAINED_ON,
    EXPORT_WEIGHTS,
    check_model_file,
)
from toolkit.errors import BadValue, FileProblem, MissingFile

_ON_THE_HUB = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# The libraries make lists of these lengths as soon as they read a config.
_COUNTS = ("num_hidden_layers", "num_labels", "num_classes", "vision_config", "model_args")

Named = Callable[[], tuple[Architecture, nn.Module]]


def read_model(
    model: str | Path,
    named: Named | None = None,
    network: Network | None = None,
    use: Use = "features",
) -> StoredEncoder:
    """Read any model, preferring one on the disk. `named` builds a weights file's backbone."""
    path, name = Path(model).expanduser(), str(model)
    is_in_a_folder = path.name in (EXPORT_WEIGHTS, EXPORT_CONFIG) and named is None
    if path.is_file() and not is_in_a_folder:
        return _from_file(path, named, network, use)
    stored = _from_folder(path.parent) if path.is_file() else _from_folder_or_name(path, name)
    if network:
        raise BadValue(
            f"{name} holds no {network}: only a checkpoint keeps a student and a teacher apart, so "
            "unset network"
        )
    return stored


def _from_folder_or_name(path: Path, name: str) -> StoredEncoder:
    if name and path.is_dir():
        return _from_folder(path)
    check_model_file(path)
    library, stock = (name not in PRESETS and find_stock(name)) or (None, name)
    if library == "timm":
        return from_timm(stock, stock, {}, name)
    if library == "torchvision" and "." not in stock:
        return from_torchvision(stock, name)
    if find_stock(f"timm/{name}") and "." in name:  # a tag, which only timm has
        return from_timm(name, name, {}, name)
    if _ON_THE_HUB.fullmatch(name):
        return _from_the_hub(name)
    raise MissingFile(
        f"there is no checkpoint {name}, nor a folder or a pretrained model of that name, such as "
        "timm/resnet18.a1_in1k or facebook/dinov2-small"
    )


def _from_file(path: Path, named: Named | None, network: Network | None, use: Use) -> StoredEncoder:
    content = load_weights(path)
    record = content.get(KEY)  # under which other programs keep an encoder's weights
    if isinstance(record, dict) and not any(map(torch.is_tensor, record.values())):
        return StoredEncoder.from_checkpoint(content, str(path), network, use)
    if named is None:
        raise BadValue(
            f"{path} is not a checkpoint of a recipe. If it holds a backbone's weights, name the "
            "backbone too, as with --backbone resnet50 or --model.backbone resnet50"
        )
    with torch.random.fork_rng(devices=[]):
        return from_weights(content, *named(), str(path), network)


def _from_folder(folder: Path) -> StoredEncoder:
    config = folder / EXPORT_CONFIG
    others = config.is_file() and _of_another_library(config, str(folder), "local-dir")
    return others or StoredEncoder.from_export(folder)


def _from_the_hub(name: str) -> StoredEncoder:
    try:
        config = Path(hf_hub_download(name, EXPORT_CONFIG))
    except GatedRepoError as error:
        raise FileProblem(
            f"{name} is gated: ask for access at https://huggingface.co/{name}, and log in with "
            "`hf auth login`"
        ) from error
    except Exception as error:  # the client has many kinds, and long texts
        raise MissingFile(
            f"there is no checkpoint or folder {name}, and the Hugging Face Hub gives no model of "
            f"that name ({str(error).strip().splitlines()[0][:160]})"
        ) from error
    files = [EXPORT_CONFIG, EXPORT_WEIGHTS, EXPORT_TRAINED_ON]
    return _of_another_library(config, name, "hf-hub") or StoredEncoder.from_export(
        Path(snapshot_download(name, allow_patterns=files))
    )


def _of_another_library(file: Path, name: str, timms_scheme: str) -> StoredEncoder | None:
    """Read timm's or transformers' folder. None for our export, which has their keys too."""
    with reading(name):
        config = json.loads(file.read_bytes())
        if is_an_export(config):
            return None
        check_numbers({key: config.get(key) for key in _COUNTS}, f"the settings of {name}")
        kind, args = config.get("model_type"), config.get("model_args") or {}
        if kind == "timm_wrapper":
            return from_timm_in_transformers(config["architecture"], args, name)
        if "architecture" in config:
            source = f"{timms_scheme}:{name}"
            return from_timm(source, config["architecture"], args, name)
        return from_transformers(name) if kind else None
