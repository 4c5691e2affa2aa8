"""`layerwise export`: a model in files that timm, transformers and ONNX Runtime open."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from recipes.downstream.exporting import write_export
from recipes.downstream.exporting.for_onnx import check_installed, onnx_files
from recipes.encoder import Encoder, read_with_backbone
from recipes.encoder.stored import StoredEncoder
from recipes.support.data_options import DataOptions, option, options_without_section
from recipes.support.inputs import Numbers
from recipes.support.outputs import claim_export
from toolkit.errors import BadValue
from toolkit.support.devices import moved_to


@options_without_section
def export(
    checkpoint: str | Path,
    folder: str | Path,
    *,
    onnx: bool = False,
    teacher: bool | None = None,
    encoder_only: bool = False,
    backbone: nn.Module | str | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    eval_crop: float | None = None,
) -> None:
    """Write `model.safetensors` and `config.json`. A classifier that was trained comes along.

    Args:
        checkpoint: Any model: a checkpoint, an export, a weights file or a pretrained name.
        folder: Where to write. It may not hold an export yet.
        onnx: Add `model.onnx`, which takes a batch of any size, and a program that runs it.
        teacher: Take the EMA teacher of BYOL, MoCo v3 or DINO, or with False its student. By
            default the one that the method's paper evaluates: the teacher for DINO alone.
        encoder_only: Leave the classifier out.
        backbone: For a weights file, the backbone's name. For ONNX of one of your own, a module to
            put the weights in, or its class path.
        mean: The normalisation to record, in place of the model's own. A model that trained on your
            own loader needs it and `std`, unless the method was given them.
        std: The standard deviation that goes with `mean`.
        eval_crop: The central fraction of the shorter side to record, in place of the model's own.
    """
    with claim_export(folder) as output:
        if onnx:
            check_installed()
        stored = read_with_backbone(checkpoint, backbone)
        inputs = stored.inputs.with_normalisation(mean, std, option(""))
        eval_crop = DataOptions(eval_crop=eval_crop).eval_crop or stored.eval_crop
        stored = replace(stored, inputs=inputs, eval_crop=eval_crop)
        teacher = stored.prefers_teacher if teacher is None else teacher
        stored = _chosen_weights(stored, teacher, encoder_only)
        if stored.architecture.is_own and backbone is None and not onnx:
            write_export(output, stored)  # its class need not be at hand
        else:
            # At the size that it was used at, for which a ViT's positions may not have been built.
            encoder = Encoder.from_stored(stored, backbone, stored.image_size)
            with moved_to(encoder.model, torch.device("cpu")):  # a user's own may be on a GPU
                write_export(output, encoder, onnx_files(encoder) if onnx else None)
    if teacher:
        print("It is the teacher; --student gives the student, which the run itself scored.")
    elif stored.teacher:
        print("It is the student; --teacher gives the teacher.")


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
