"""`embed`, `predict`, `evaluate` and `export`: whether they are right, and how fast."""

import csv
import time
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from benchmarks.gpu_check import Checks, require
from benchmarks.gpu_check.short_runs import pictures, train
from benchmarks.random_models import save_timms
from recipes.data.loaders.worker_count import usable_cores
from recipes.data.sources import every_image
from recipes.embed import embed
from recipes.encoder import Encoder
from recipes.evaluate import evaluate
from recipes.export import export
from recipes.features.extractor import Extractor
from recipes.features.sharing import features_in_memory
from recipes.predict import predict
from recipes.process.hardware import Rank
from recipes.support.data_options import DataOptions

# How far features may be from the CPU's in float32, as a share of the largest.
_TOLERANCES = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 2e-2, "bf16": 1e-1}
_TIMED = {"cuda": ("resnet50", "vit_small_patch16_224"), "cpu": ("test_resnet",)}


def _precisions(device: str) -> list[str]:
    if device == "cpu":
        return ["fp32"]
    return list(_TOLERANCES) if torch.cuda.get_device_capability() >= (8, 0) else ["fp32", "fp16"]


def check_inference(device: str, folder: Path) -> Checks:
    images = pictures(device, folder)

    @cache
    def checkpoint() -> Path:
        return train("cifar10/simclr_resnet18", device, folder)[1]

    @cache
    def on_the_cpu() -> NDArray[np.float32]:
        encoder = Encoder.load(checkpoint())
        options = DataOptions(num_workers=0, max_bad_share=0)
        extractor = Extractor(encoder, encoder.inputs, Rank(torch.device("cpu")), options)
        return features_in_memory(extractor, every_image(images, options), None)[0].numpy()

    def embedded(model: Path | None = None, precision: str = "fp32", **options: Any) -> str:
        (output := folder / "features.npz").unlink(missing_ok=True)
        embed(model or checkpoint(), images, output, precision=precision, **options)
        error = (
            np.abs(np.load(output)["features"] - on_the_cpu()).max() / np.abs(on_the_cpu()).max()
        )
        figures = f"the CPU's features, within {error:.0e} of the largest"
        return require(error <= _TOLERANCES[precision], figures)

    def exported() -> str:
        onnx = all(map(find_spec, ("onnx", "onnxscript", "onnxruntime")))
        export(checkpoint(), folder / "export", onnx=onnx)
        return f"{embedded(folder / 'export')}; {'with' if onnx else 'without'} ONNX"

    def evaluated() -> str:
        scores = evaluate(checkpoint(), images, save=folder / "classifier")
        figures = f"kNN {scores['knn_top1']:.0%}, linear {scores['linear_top1']:.0%}"
        return require(scores["linear_top1"] > 0.2, f"{figures}; chance is 10%")

    def predicted() -> str:
        predict(folder / "classifier", images, output := folder / "classes.csv")
        with output.open(encoding="utf-8") as file:
            rows = list(csv.DictReader(file))
        right = sum(Path(row["path"]).parent.name == row["class"] for row in rows) / len(rows)
        return require(right > 0.2, f"{right:.0%} of the images that it was fitted on")

    for precision in _precisions(device):
        yield f"embed, {precision}", partial(embedded, precision=precision)
    if device == "cpu" or torch.cuda.device_count() > 1:
        yield "embed on two devices", partial(embedded, devices=2)
    yield "export", exported
    yield "evaluate", evaluated
    yield "predict", predicted


def check_inference_times(device: str, folder: Path) -> Checks:
    for name in _TIMED[device]:
        for precision in _precisions(device):
            yield f"{name}, {precision}", partial(_time, name, precision, device, folder)


def _time(name: str, precision: str, device: str, folder: Path) -> str:
    """Time `embed` beside a loop on timm. Both open the model and start their workers."""
    images, model = pictures(device, folder), folder / name
    if not model.exists():
        save_timms(name, model)
        _loop(model, images, precision, device)  # for cuDNN to load
    start = time.perf_counter()
    embed(model, images, folder / f"{name}-{precision}.npz", precision=precision)
    ours = time.perf_counter() - start
    count = _loop(model, images, precision, device)
    theirs = time.perf_counter() - start - ours
    return f"{count / ours:,.0f} images a second, {theirs / ours:.2f} times a timm loop's"


@torch.inference_mode()
def _loop(folder: Path, images: Path, precision: str, device: str) -> int:
    """A loop with torch's defaults, which allow TF32 for convolutions."""
    model = timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=0).eval()
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    transform = timm.data.create_transform(**timm.data.resolve_data_config({}, model=model))
    workers, dtype = min(usable_cores() - 1, 16), {"bf16": torch.bfloat16, "fp16": torch.float16}
    loader = DataLoader(ImageFolder(images, transform), 64, num_workers=workers)
    with torch.autocast(device, dtype.get(precision), precision in dtype):
        return sum(len(model(batch.to(device)).cpu()) for batch, _ in loader)
