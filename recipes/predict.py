"""`layerwise predict`: a class for each image, in a CSV."""

import codecs
import csv
import re
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from recipes.encoder import Classifier
from recipes.inference.output import Results, compute_rows, open_inputs
from recipes.support.data_options import options_without_section
from recipes.support.outputs import claim_file
from toolkit.errors import BadValue

_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r\n]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


@options_without_section
def predict(
    model: str | Path,
    images: str | Path | Dataset,
    output: str | Path,
    *,
    backbone: nn.Module | str | None = None,
    **options: Any,
) -> None:
    """Write a CSV with the columns `path`, `class` and `probability`, for each readable image.

    If it is stopped, the same call goes on where it was. The other arguments are those of `embed`.

    Args:
        model: Any model with a classifier: what `evaluate` saved, a run that had labels, or a
            pretrained classifier.
        images: A folder, a CSV, shards or a Dataset.
        output: The file to write, which may not exist yet.
    """
    with claim_file(output) as target:
        extractor, found = open_inputs(model, images, backbone, options)
        if (classifier := extractor.encoder.classifier) is None:
            raise BadValue(
                f"{model} has no linear classifier. Fit one to some labelled images with "
                f"`layerwise evaluate {model} DATA --save DIR`, and predict with DIR"
            )
        if classifier.is_probe:
            print("Using the run's online probe. `layerwise evaluate --save` fits a better one.")
        best, weights = partial(_best_class, classifier), (classifier.weight, classifier.bias)
        results = compute_rows(target, extractor, found, "Predicting", best, weights)
        with target.writing() as file:
            _write_table(file, results, classifier.classes)
    print(results.summary("predictions", target))


def _best_class(classifier: Classifier, features: Tensor) -> Tensor:
    probability, number = classifier(features).softmax(dim=1).max(dim=1)
    return torch.stack([number.float(), probability], dim=1)


def _write_table(file: BinaryIO, results: Results, classes: list[str]) -> None:
    text = codecs.getwriter("utf-8")(file, "backslashreplace")
    csv.writer(text).writerow(["path", "class", "probability"])
    # Quoted, so that a spreadsheet that splits at semicolons leaves the names whole too.
    table, classes = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC), list(map(as_text, classes))
    rows = chain.from_iterable(chunk.tolist() for chunk in results.chunks())
    for name, (number, probability) in zip(results.names(), rows, strict=True):
        table.writerow([as_text(name), classes[int(number)], round(probability, 6)])


def as_text(name: str) -> str:
    """With an apostrophe in front, if a spreadsheet would run it as a formula."""
    return f"'{name}" if _FORMULA.match(name) and not _NUMBER.fullmatch(name) else name
