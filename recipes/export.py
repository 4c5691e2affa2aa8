"""`layerwise export`: a model in files that timm, transformers and ONNX Runtime open."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from recipes.encoder import Encoder, read_with_backbone
from recipes.encoder.stored import StoredEncoder
from recipes.exporting import write_export
from recipes.exporting.for_onnx import as_onnx, check_installed
from recipes.support.outputs import claim_export
from toolkit.errors import BadValue
from toolkit.support.devices import moved_to


def export(
    checkpoint: str | Path,
    folder: str | Path,
    *,
    onnx: bool = False,
    teacher: bool = False,
    encoder_only: bool = False,
    backbone: nn.Module | str | None = None,
) -> None:
    """Write `model.safetensors` and `config.json`. A classifier that was trained comes along.

    Args:
        checkpoint: Any model: a checkpoint, an export, a weights file or a pretrained name.
        folder: Where to write. It may not hold an export yet.
        onnx: Add `model.onnx`, which takes a batch of any size.
        teacher: Take the EMA weights that BYOL, MoCo v3 and DINO keep, and not the student.
        encoder_only: Leave the classifier out.
        backbone: For a weights file, the backbone's name. For ONNX of one of your own, a module to
            put the weights in, or its class path.
    """
    with claim_export(folder) as output:
        if onnx:
            check_installed()
        stored = _chosen_weights(read_with_backbone(checkpoint, backbone), teacher, encoder_only)
        if stored.architecture.is_own and backbone is None and not onnx:
            write_export(output, stored, None)  # its class need not be at hand
        else:
            # At the size that it was used at, for which a ViT's positions may not have been built.
            encoder = Encoder.from_stored(stored, backbone, stored.image_size)
            with moved_to(encoder.model, torch.device("cpu")):  # a user's own may be on a GPU
                graph = as_onnx(encoder) if onnx else None
                write_export(output, encoder.as_stored(stored.name), encoder.model, graph)
    if stored.teacher:
        print(
            "It is the teacher." if teacher else "It is the student; --teacher gives the teacher."
        )


def _chosen_weights(stored: StoredEncoder, teacher: bool, encoder_only: bool) -> StoredEncoder:
    if teacher and not stored.teacher:
        raise BadValue(
            f"{stored.name} holds no teacher: only checkpoints of BYOL, MoCo v3, DINO and their "
            "like do"
        )
    if teacher:
        stored = replace(stored, weights=stored.teacher)
    if teacher or encoder_only or (stored.classifier and stored.classifier.is_probe):
        stored = replace(stored, classifier=None)
    return stored
