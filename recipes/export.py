"""`layerwise export`: a model in files that timm, transformers and ONNX Runtime open."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from recipes.downstream.exporting import write_export
from recipes.downstream.exporting.for_onnx import check_installed, onnx_files
from recipes.encoder import Encoder
from recipes.encoder.options import ModelOptions
from recipes.encoder.stored import Network
from recipes.support.data_options import DataOptions, option, options_without_section
from recipes.support.inputs import Numbers
from recipes.support.outputs import claim_export
from toolkit.support.devices import moved_to


@options_without_section
def export(
    checkpoint: str | Path,
    folder: str | Path,
    *,
    onnx: bool = False,
    encoder_only: bool = False,
    backbone: nn.Module | str | None = None,
    backbone_args: Mapping[str, Any] | None = None,
    network: Network | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    eval_crop: float | None = None,
) -> None:
    """Write `model.safetensors` and `config.json`. A classifier that was trained comes along.

    Args:
        checkpoint: Any model: a checkpoint, an export, a weights file or a pretrained name.
        folder: Where to write. It may not hold an export yet.
        onnx: Add `model.onnx`, which takes a batch of any size, and a program that runs it.
        encoder_only: Leave the classifier out.
        backbone: For a weights file, the backbone's name. For ONNX of one of your own, a module to
            put the weights in, or its class path.
        backbone_args: More arguments for that backbone's constructor.
        network: "student" or "teacher", for a checkpoint with both. By default the one that its
            method's paper scores.
        mean: The normalisation to record, in place of the model's own. A model that trained on your
            own loader needs it and `std`, unless the method was given them.
        std: The standard deviation that goes with `mean`.
        eval_crop: The central fraction of the shorter side to record, in place of the model's own.
    """
    opening = ModelOptions(backbone, backbone_args, network)
    with claim_export(folder) as output:
        if onnx:
            check_installed()
        stored = opening.read(checkpoint, "export")
        inputs = stored.inputs.with_normalisation(mean, std, option(""))
        eval_crop = DataOptions(eval_crop=eval_crop).eval_crop or stored.eval_crop
        stored = replace(stored, inputs=inputs, eval_crop=eval_crop)
        if encoder_only or (stored.classifier and stored.classifier.is_probe):
            stored = replace(stored, classifier=None)
        if stored.architecture.is_own and backbone is None and not (backbone_args or onnx):
            write_export(output, stored)  # its class need not be at hand
        else:
            # At the size that it was used at, for which a ViT's positions may not have been built.
            encoder = Encoder.from_stored(stored, opening, stored.image_size)
            encoder.check_classifier()
            with moved_to(encoder.model, torch.device("cpu")):  # a user's own may be on a GPU
                write_export(output, encoder, onnx_files(encoder) if onnx else None)
    if stored.network:
        other = "student" if stored.network == "teacher" else "teacher"
        print(f"It is the {stored.network}. For the {other}, set {option('network')} to {other}.")
