"""An export's folder: weights, a config that other libraries read too, and perhaps ONNX."""

import torch

from recipes.downstream.exporting import for_timm, for_transformers
from recipes.downstream.exporting.contents import export_files
from recipes.encoder import Encoder, hugging_face
from recipes.encoder.stored import StoredEncoder
from recipes.support.outputs import NewFolder
from recipes.support.summary import printable
from toolkit.support.devices import moved_to


def write_export(
    output: NewFolder, model: Encoder | StoredEncoder, onnx: dict[str, bytes] | None = None
) -> None:
    """Publish an export once its library has opened it. A user's backbone need not be built."""
    folder, more, advice = str(output.folder), onnx or {}, None
    if isinstance(model, Encoder):
        library = (
            for_transformers if model.architecture.library == hugging_face.LIBRARY else for_timm
        )
        with (
            torch.no_grad(),
            torch.random.fork_rng(devices=[]),
            moved_to(model.model, torch.device("cpu")),
        ):
            advice = library.stage(output, model, more)
        model = model.as_stored(folder)
    if advice is None:
        output.stage(export_files(model) | more)
        advice = "timm has no stock model like it: use ONNX, or build it as the manual shows"
    names = sorted(file.name for file in output.unfinished.iterdir())
    output.publish()
    classes = len(model.classifier.classes) if model.classifier else 0
    what = f"the encoder with its classifier for {classes:,} classes" if classes else "the encoder"
    print(printable(f"Wrote {what} to {folder}: {', '.join(names)}"), printable(advice), sep="\n")
