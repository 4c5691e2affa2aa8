"""`layerwise predict`: a class for each image, in a CSV."""

import csv
import io
import re
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from recipes.inference.output import open_inputs, writing
from recipes.support.data_options import options_without_section
from recipes.support.paths import new_file
from toolkit.errors import BadValue

# What a spreadsheet would run, or show as something else: a formula, 007, 1e5, 1.10 or 3-4.
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|['\t\r\n]")
_NUMBER_OR_DATE = re.compile(r"\s*[.,]?\d[\d.,:/ -]*(e[+-]?\d+|%)?\s*", re.IGNORECASE)
_SHOWN_AS_IT_IS = re.compile(r"0|[1-9]\d{0,10}")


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
    output = new_file(output)
    extractor, found = open_inputs(model, images, backbone, options)
    if (classifier := extractor.encoder.classifier) is None:
        raise BadValue(
            f"{model} has no linear classifier. Fit one to some labelled images with "
            f"`layerwise evaluate {model} DATA --save DIR`, and predict with DIR"
        )
    if classifier.is_probe:
        print("Using the run's online probe. `layerwise evaluate --save` fits a better classifier.")

    def best_class(features: Tensor) -> Tensor:
        probability, number = classifier(features).softmax(dim=1).max(dim=1)
        return torch.stack([number.float(), probability], dim=1)

    weights, classes = (classifier.weight, classifier.bias), list(map(as_text, classifier.classes))
    with writing(output, extractor, found, "Predicting", best_class, weights) as (file, results):
        # Without a byte order mark, Excel misreads any letter beyond ASCII.
        is_ascii = all(map(str.isascii, chain(classes, results.names())))
        encoding = "ascii" if is_ascii else "utf-8-sig"
        text = io.TextIOWrapper(file, encoding, errors="surrogateescape", newline="")
        # Quoted, so that a spreadsheet that splits at semicolons leaves the names whole too.
        table = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
        csv.writer(text).writerow(["path", "class", "probability"])
        rows = chain.from_iterable(chunk.tolist() for chunk in results.chunks())
        for name, (number, probability) in zip(results.names(), rows, strict=True):
            table.writerow([as_text(name), classes[int(number)], round(probability, 6)])
        text.detach()
    print(f"Wrote {len(results):,} predictions to {output}{results.left_out}")


def as_text(name: str) -> str:
    """With an apostrophe in front, if a spreadsheet would not leave it as it is."""
    is_changed = _NUMBER_OR_DATE.fullmatch(name) and not _SHOWN_AS_IT_IS.fullmatch(name)
    return f"'{name}" if is_changed or _FORMULA.match(name) else name
