"""`layerwise predict`: a class for each image, in a CSV."""

from collections.abc import Mapping
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from recipes.downstream.devices import Devices
from recipes.downstream.inference import (
    Inference,
    Results,
    cache_beside,
    options_for_every_image,
    write_rows,
)
from recipes.encoder import Classifier
from recipes.encoder.options import ModelOptions
from recipes.encoder.stored import Network
from recipes.features.cached import CachedFeatures
from recipes.process.hardware import Rank
from recipes.support.csv_text import write_csv
from recipes.support.data_options import option, options_without_section
from recipes.support.limits import check_settings
from toolkit.errors import BadValue


@options_without_section
def predict(
    model: str | Path,
    images: str | Path | Dataset,
    output: str | Path,
    *,
    top_k: int = 1,
    backbone: nn.Module | str | None = None,
    backbone_args: Mapping[str, Any] | None = None,
    network: Network | None = None,
    precision: str = "fp32",
    devices: Devices = None,
    **options: Any,
) -> None:
    """Write a CSV with the columns `path`, `class` and `probability`, for each readable image.

    If it is stopped, the same call goes on where it was. The other arguments are those of `embed`.

    Args:
        model: Any model with a classifier: what `evaluate` saved, a run that had labels, or a
            pretrained classifier.
        images: A folder, a CSV, shards or a Dataset.
        output: The file to write, which may not exist yet.
        top_k: Give this many classes for each image, the likeliest first. The further columns are
            `class_2`, `probability_2` and so on.
        network: As for `embed`, but by default the student, to which a run's probe belongs.
    """
    opening = ModelOptions(backbone, backbone_args, network)
    job = Inference(model, images, output, opening, precision, options_for_every_image(options))
    job.run(partial(_predict, top_k), devices)


def _predict(top_k: int, job: Inference, rank: Rank) -> None:
    with job.claim(rank) as output:
        extractor, found = job.open(rank, "classifier")
        if (classifier := extractor.encoder.classifier) is None:
            raise BadValue(
                f"{job.model} has no linear classifier. Fit one to some labelled images with "
                f"`layerwise evaluate {job.model} DATA --save DIR`, and predict with DIR"
            )
        most = len(classifier.classes)
        check_settings((option("top_k"), top_k, 1 <= top_k <= most, f"1 to its {most:,} classes"))
        if classifier.is_probe:
            print("Using the run's online probe. `layerwise evaluate --save` fits a better one.")
        best = partial(_likeliest, classifier, top_k)
        settings = classifier.weight, classifier.bias, torch.tensor([top_k])
        rows = CachedFeatures(extractor, found, cache_beside(output), best, settings)
        write = partial(_write_table, classes=classifier.classes, count=top_k)
        write_rows(output, rows, "Predicting", write, "predictions")


def _likeliest(classifier: Classifier, count: int, features: Tensor) -> Tensor:
    """A row for each image: a class's number, its probability, the next class's, and so on."""
    probabilities, numbers = classifier.probabilities(features).topk(count)
    return torch.stack([numbers.float(), probabilities], dim=2).flatten(1)


def _write_table(file: BinaryIO, results: Results, classes: list[str], count: int) -> None:
    header = ["path", "class", "probability"]
    for rank in range(2, count + 1):
        header += [f"class_{rank}", f"probability_{rank}"]

    def cells(name: str, row: list[Any]) -> list[Any]:
        row[::2] = [classes[int(number)] for number in row[::2]]
        return [name, *row]

    rows = chain.from_iterable(chunk.tolist() for chunk in results.chunks())
    write_csv(file, header, map(cells, results.names(), rows))
