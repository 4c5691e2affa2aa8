"""`embed`, `evaluate` and `export`, for a model that was trained on this device."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.gpu_check import Checks, require
from benchmarks.gpu_check.short_runs import pictures, train
from recipes.data.sources import every_image
from recipes.embed import embed
from recipes.encoder import Encoder
from recipes.evaluate import evaluate
from recipes.export import export
from recipes.features.extractor import Extractor
from recipes.support.data_options import DataOptions


def check_inference(device: str, folder: Path) -> Checks:
    images = pictures(device, folder)

    @cache
    def checkpoint() -> Path:
        return train("cifar10/simclr_resnet18", device, folder)[1]

    @cache
    def on_the_cpu() -> NDArray[np.float32]:
        encoder = Encoder.load(checkpoint())
        options = DataOptions(num_workers=0, max_bad_share=0)
        extractor = Extractor(encoder, encoder.inputs, torch.device("cpu"), options)
        return extractor.features(every_image(images, options), progress=None)[0].numpy()

    def embedded(model: Path) -> str:
        embed(model, images, output := folder / f"{model.stem}.npz")
        error = (
            np.abs(np.load(output)["features"] - on_the_cpu()).max() / np.abs(on_the_cpu()).max()
        )
        return require(error <= 1e-4, f"the CPU's features, within {error:.0e} of the largest")

    def exported() -> str:
        onnx = all(map(find_spec, ("onnx", "onnxscript", "onnxruntime")))
        export(checkpoint(), folder / "export", onnx=onnx)
        return f"{embedded(folder / 'export')}; {'with' if onnx else 'without'} ONNX"

    def evaluated() -> str:
        scores = evaluate(checkpoint(), images)
        figures = f"kNN {scores['knn_top1']:.0%}, linear {scores['linear_top1']:.0%}"
        return require(scores["linear_top1"] > 0.2, f"{figures}; chance is 10%")

    yield "embed", lambda: embedded(checkpoint())
    yield "export", exported
    yield "evaluate", evaluated
