"""The files that every export has, and that we open again."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import safetensors.torch
import torch

from recipes.encoder.stored import StoredEncoder
from recipes.support.paths import EXPORT_CONFIG, EXPORT_TRAINED_ON, EXPORT_WEIGHTS
from recipes.support.secrets import without_secrets
from recipes.support.trained_on import NOTHING
from toolkit.migrate import FORMAT

HEAD = "linear_classifier"  # among the weights, unless timm has a place for it


def export_files(
    stored: StoredEncoder, others: Mapping[str, Any] | None = None, head: str = HEAD
) -> dict[str, bytes]:
    """An export's files. `others` are a library's keys, and the classifier goes under `head`."""
    weights = dict(stored.weights)
    about: dict[str, Any] = {}
    if classifier := stored.classifier:
        weights |= {f"{head}.weight": classifier.weight, f"{head}.bias": classifier.bias}
        about = {"classifier": head, "classes": classifier.classes}
        about["multi_label"] = classifier.multi_label
    # Copies, as safetensors rejects tied weights.
    dense = torch.contiguous_format
    content = safetensors.torch.save(
        {key: weight.clone(memory_format=dense) for key, weight in weights.items()},
        metadata={"format": "pt"},
    )
    about["trained_on"], digests = _trained_on(stored)
    config = without_secrets(asdict(stored.architecture), marks=False) | {
        "input_size": stored.image_size,
        "eval_crop": stored.eval_crop,
        **stored.inputs.as_stored(),
        "format": FORMAT,
        "sha256": hashlib.sha256(content).hexdigest(),
        **about,
    }
    config |= {key: value for key, value in (others or {}).items() if key not in config}
    text = f"{json.dumps(config, indent=2)}\n"
    return {EXPORT_WEIGHTS: content, EXPORT_CONFIG: text.encode()} | digests


def _trained_on(stored: StoredEncoder) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The config's entry on trained images, and the file of their digests if there are any."""
    head = stored.classifier.trained_on if stored.classifier else NOTHING
    about: dict[str, Any] = {"sha256": None}
    digests = {}
    for part, own in (("backbone", stored.trained_on), ("classifier", head)):
        about[part] = {"images": len(own.digests), "is_complete": own.is_complete}
        if len(own.digests):
            digests[part] = torch.tensor(own.digests)
    if not digests:
        return about, {}
    content = safetensors.torch.save(digests)
    return about | {"sha256": hashlib.sha256(content).hexdigest()}, {EXPORT_TRAINED_ON: content}
