"""An export's folder: weights, a config that other libraries read too, and perhaps ONNX."""

import hashlib
import json
from dataclasses import asdict
from typing import Any

import safetensors.torch
import torch
from torch import nn

from recipes.encoder import hugging_face
from recipes.encoder.stored import StoredEncoder
from recipes.exporting.for_timm import timms_config
from recipes.support.outputs import NewFolder
from recipes.support.paths import EXPORT_CONFIG, EXPORT_ONNX, EXPORT_TRAINED_ON, EXPORT_WEIGHTS
from recipes.support.summary import printable
from recipes.support.trained_on import NOTHING
from toolkit.migrate import FORMAT

_HEAD = "linear_classifier"  # among the weights, unless timm has a place for it


def write_export(
    output: NewFolder, stored: StoredEncoder, model: nn.Module | None, onnx: bytes | None = None
) -> None:
    """`model` holds the stored weights; one's own backbone may have none."""
    architecture = stored.architecture
    others = timms_config(stored, model) if model else {}
    library = "timm" if others else None
    if architecture.library == hugging_face.LIBRARY:
        others, library = {"model_type": architecture.name, **architecture.args}, "transformers"
    files = _files(stored, others) | ({EXPORT_ONNX: onnx} if onnx else {})
    output.write(files)
    folder = printable(str(output.folder))
    classes = len(stored.classifier.classes) if stored.classifier else 0
    what = f"the encoder with its classifier for {classes:,} classes" if classes else "the encoder"
    print(f"Wrote {what} to {folder}: {', '.join(files)}")
    print(
        {
            "timm": f'timm opens it as create_model("local-dir:{folder}", pretrained=True)',
            "transformers": f'transformers opens it as AutoModel.from_pretrained("{folder}")',
            None: "timm has no stock model like it: use ONNX, or build it as the manual shows",
        }[library]
    )


def _files(stored: StoredEncoder, others: dict[str, Any]) -> dict[str, bytes]:
    weights = dict(stored.weights)
    about: dict[str, Any] = {}
    if classifier := stored.classifier:
        head = others.get("pretrained_cfg", {}).get("classifier", _HEAD)
        weights |= {f"{head}.weight": classifier.weight, f"{head}.bias": classifier.bias}
        about = {"classifier": head, "classes": classifier.classes}
    # Copies, as safetensors rejects tied weights.
    dense = torch.contiguous_format
    content = safetensors.torch.save(
        {key: weight.clone(memory_format=dense) for key, weight in weights.items()}
    )
    about["trained_on"], sketches = _trained_on(stored)
    config = asdict(stored.architecture) | {
        "input_size": stored.image_size,
        "eval_crop": stored.eval_crop,
        **stored.inputs.as_stored(),
        "format": FORMAT,
        "sha256": hashlib.sha256(content).hexdigest(),
        **about,
    }
    config |= {key: value for key, value in others.items() if key not in config}
    text = f"{json.dumps(config, indent=2)}\n"
    return {EXPORT_WEIGHTS: content, EXPORT_CONFIG: text.encode()} | sketches


def _trained_on(stored: StoredEncoder) -> tuple[dict[str, Any], dict[str, bytes]]:
    """What the config says, and the file of sketches if there are any."""
    head = stored.classifier.trained_on if stored.classifier else NOTHING
    about: dict[str, Any] = {"sha256": None}
    sketches = {}
    for part, own in (("backbone", stored.trained_on), ("classifier", head)):
        classes = sorted({name for one in own.unlisted for name in one.classes})
        about[part] = {"images": len(own.sketches), "unlisted_classes": classes}
        if len(own.sketches):
            sketches[part] = own.stored["sketches"].clone()
    if not sketches:
        return about, {}
    content = safetensors.torch.save(sketches)
    return about | {"sha256": hashlib.sha256(content).hexdigest()}, {EXPORT_TRAINED_ON: content}
