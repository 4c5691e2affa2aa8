"""`layerwise evaluate`: how well models' features tell some classes apart."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn
from torch.utils.data import Dataset

from recipes.downstream.devices import Devices, run_on_devices
from recipes.downstream.scoring.evaluation import Evaluation
from recipes.downstream.scoring.models import Model
from recipes.encoder.options import ModelOptions
from recipes.encoder.stored import Network
from recipes.support.data_options import DataOptions, check_precision_name, options_without_section
from recipes.support.limits import check_settings


@options_without_section
def evaluate(
    models: Model | Sequence[Model],
    data: str | Path | Dataset,
    *,
    json: str | Path | None = None,
    save: str | Path | None = None,
    report: str | Path | None = None,
    balanced: bool = False,
    k: int | Sequence[int] = 20,
    temperature: float = 0.07,
    backbone: nn.Module | str | None = None,
    backbone_args: Mapping[str, Any] | None = None,
    network: Network | None = None,
    precision: str = "fp32",
    devices: Devices = None,
    **options: Any,
) -> Any:
    """Score a model's own classifier, kNN and a logistic regression, and print a table.

    Without a validation split or a `holdout`, every label is scored out of fold.
    Returns a dict with `knn_top1`, `linear_top1` and more, or a list of them for a list of models.
    The arguments that are not listed here are those of `embed`.

    Args:
        models: One model or several: checkpoints, exports, weights files or pretrained names.
            A model may also be an `Encoder`, a method, or a module from images to features.
        data: Labelled images, as for `data.root`.
        json: A file to write the results to.
        save: A folder to export the model to, with the fitted classifier. Of several models it
            takes the one whose logistic regression scores best.
        report: A folder for a page that shows the mistakes, and for its tables.
        balanced: Weigh rare classes up in kNN and the regression, so that each counts the same.
        k: The number of neighbours. For several, the keys start with `knn_k10` and so on, and those
            with `knn` alone are for the first.
        temperature: A neighbour's vote weighs exp(cosine similarity / temperature).
        options: Any of `ImageData`'s that say how to read images, such as `labels`, `val_root`,
            `group_column`, `holdout` and `image_size`.
    """
    is_one = isinstance(models, str | nn.Module) or not isinstance(models, Iterable)
    ks = list(dict.fromkeys(np.ravel(k).tolist()))
    are_counts = bool(ks) and all(type(one) is int and one >= 1 for one in ks)
    names: list[Any] = [models] if is_one else list(models)  # type: ignore[arg-type]
    check_settings(
        ("models", names, len(names) > 0, "one or more"),
        ("k", k, are_counts, "positive, and a whole number or a list of them"),
        ("temperature", temperature, temperature > 0, "positive"),
    )
    check_precision_name(precision)
    reading = DataOptions(**options)
    job = Evaluation(
        names,
        reading.checked_root(data),
        reading,
        is_one=is_one,
        json=json,
        save=save,
        report=report,
        balanced=balanced,
        ks=ks,
        temperature=temperature,
        opening=ModelOptions(backbone, backbone_args, network),
        precision=precision,
    )
    return run_on_devices(job.run, devices, (*names, data, json, save, report))
