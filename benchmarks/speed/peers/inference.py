"""`embed`, `predict`, `evaluate` and `export` as short programs on timm or transformers.

`python -m benchmarks.speed.peers.inference COMMAND MODEL ARGUMENT...`
"""

import csv
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

_PIXELS_IN_A_BATCH = 16 * 224**2


def _opened(name: str, classifies: bool = False) -> tuple[Any, Callable[[Any], Tensor]]:
    """A model and its transform. timm's names begin with `timm/` or `local-dir:`."""
    if name.startswith(("timm/", "local-dir:")):
        import timm

        head: Any = {} if classifies else {"num_classes": 0}
        model = timm.create_model(name.removeprefix("timm/"), pretrained=True, **head)
        settings = timm.data.resolve_data_config({}, model=model)
        return model.eval(), timm.data.create_transform(**settings)
    from transformers import AutoImageProcessor, AutoModel

    processor = AutoImageProcessor.from_pretrained(name)
    model = AutoModel.from_pretrained(name)
    return model, lambda image: processor(image, return_tensors="pt")["pixel_values"][0]


def _outputs(model: Any, images: ImageFolder, precision: str = "fp32") -> Iterator[Tensor]:
    model.to(memory_format=torch.channels_last)
    batch_size = min(_PIXELS_IN_A_BATCH // images[0][0][0].numel(), 128)
    with torch.inference_mode(), torch.autocast("cpu", enabled=precision == "bf16"):
        for batch, _ in DataLoader(images, batch_size, num_workers=1):
            output = model(batch.contiguous(memory_format=torch.channels_last))
            yield getattr(output, "pooler_output", output).float().flatten(1).clone()


def embed(name: str, folder: str, output: str, precision: str = "fp32") -> None:
    model, transform = _opened(name)
    images = ImageFolder(folder, transform)
    features = torch.cat(list(_outputs(model, images, precision)))
    np.savez(output, features=features.numpy(), paths=[path for path, _ in images.samples])


def predict(name: str, folder: str, output: str) -> None:
    model, transform = _opened(name, classifies=True)
    images = ImageFolder(folder, transform)
    best = torch.cat(list(_outputs(model, images))).softmax(dim=1).max(dim=1)
    paths = [path for path, _ in images.samples]
    with Path(output).open("w", newline="") as file:
        csv.writer(file).writerows(
            zip(paths, best.indices.tolist(), best.values.tolist(), strict=True)
        )


def evaluate(name: str, folder: str) -> None:
    """kNN, and a logistic regression whose penalty is cross-validated, on train/ and val/."""
    from sklearn.linear_model import LogisticRegressionCV
    from sklearn.neighbors import KNeighborsClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from threadpoolctl import threadpool_limits

    model, transform = _opened(name)
    sets = [ImageFolder(Path(folder, split), transform) for split in ("train", "val")]
    train, val = ((torch.cat(list(_outputs(model, one))).numpy(), one.targets) for one in sets)
    knn = KNeighborsClassifier(20, metric="cosine", weights=lambda far: np.exp((1 - far) / 0.07))
    with threadpool_limits(1):  # its OpenMP's threads and its BLAS's would hinder one another
        for classifier in (knn, make_pipeline(StandardScaler(), LogisticRegressionCV())):
            print(classifier.fit(*train).score(*val))


def export(name: str, folder: str, onnx: str = "") -> None:
    from timm.models._hub import save_for_hf

    model, _ = _opened(name, classifies=True)
    save_for_hf(model, folder, safe_serialization=True)
    if onnx:
        images = torch.randn(2, *model.pretrained_cfg["input_size"])
        shapes = ({0: torch.export.Dim("batch")},)
        torch.onnx.export(model, (images,), f"{folder}/model.onnx", dynamic_shapes=shapes)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
