"""An encoder as an ONNX model that takes a batch of any size, and the program that runs it."""

import json
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from recipes.downstream.exporting.comparing import are_alike, noise_for
from recipes.encoder import Encoder
from recipes.support.extras import optional
from recipes.support.paths import EXPORT_ONNX, EXPORT_PROGRAM
from toolkit.errors import BadValue

_MAX_BYTES = 2**31 - 2**24  # of weights in one file


def check_installed() -> Any:
    *_, runtime = (
        optional(name, "onnx", "--onnx") for name in ("onnx", "onnxscript", "onnxruntime")
    )
    return runtime


class _Outputs(nn.Module):
    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.backbone = encoder.model
        self.classifier = encoder.classifier.as_layer() if encoder.classifier else None

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        features = self.backbone(images)
        return (features, self.classifier(features)) if self.classifier else (features,)


def onnx_files(encoder: Encoder) -> dict[str, bytes]:
    program = Path(__file__).with_name(EXPORT_PROGRAM)
    return {EXPORT_ONNX: _as_onnx(encoder), EXPORT_PROGRAM: program.read_bytes()}


def program_settings(encoder: Encoder) -> dict[str, Any]:
    """The settings that `run_onnx.py` needs besides the graph."""
    classifier = encoder.classifier
    return {
        "input_size": encoder.image_size,
        "eval_crop": encoder.eval_crop,
        "resizing": None,
        **encoder.inputs.as_stored(),
        "crop_mode": encoder.inputs.eval_crop_mode,
        "classes": classifier.classes if classifier else [],
        "multi_label": bool(classifier and classifier.multi_label),
    }


def _as_onnx(encoder: Encoder) -> bytes:
    """Export a graph from `images` to `features`, and to `logits` if there is a classifier."""
    runtime, model = check_installed(), _Outputs(encoder).eval()
    if sum(weight.nbytes for weight in model.state_dict().values()) > _MAX_BYTES:
        raise BadValue("the model is past the 2 GB that one ONNX file can hold")
    images = noise_for(encoder, 3)
    proto = _exported(model, images[:2], ["features", "logits"][: 1 + bool(encoder.classifier)])
    proto.metadata_props.add(key="settings", value=json.dumps(program_settings(encoder)))
    content = proto.SerializeToString()
    session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
    for batch in (images, images[:1]):
        with torch.no_grad():
            expected = model(batch)
        for ours, theirs in zip(
            expected, session.run(None, {"images": batch.numpy()}), strict=True
        ):
            if not are_alike(ours, torch.from_numpy(theirs), tolerance=1e-3):
                raise BadValue("this backbone gives other results in ONNX, so nothing is written")
    return content


def _exported(model: nn.Module, images: Tensor, outputs: list[str]) -> Any:
    log = logging.getLogger("torch.onnx")
    level = log.level
    log.setLevel(logging.ERROR)  # it lists the packages that it could support
    try:
        with warnings.catch_warnings(action="ignore"):
            program: Any = torch.onnx.export(
                model,
                (images,),
                input_names=["images"],
                output_names=outputs,
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise BadValue(f"torch cannot turn this backbone into ONNX: {cause}") from error
    finally:
        log.setLevel(level)
    proto = program.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # tracebacks, with the paths of this machine
    return proto
