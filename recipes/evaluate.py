"""`layerwise evaluate`: how well models' features tell some classes apart."""

import copy
import io
import json as json_text
import os
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from torch.utils.data import Dataset

from recipes.data.images import Images, some_of
from recipes.data.sources import open_source
from recipes.data.sources.labels import class_name
from recipes.data.splits import Splits, split
from recipes.encoder import Classifier, Encoder, read_with_backbone
from recipes.exporting import write_export
from recipes.inference.extractor import Extractor
from recipes.inference.float32 import full_float32
from recipes.inference.logistic import fit_logistic
from recipes.inference.scores import scores
from recipes.inference.table import print_table
from recipes.process.hardware import best_device
from recipes.support.data_options import DataOptions, option, options_without_section
from recipes.support.limits import check_settings
from recipes.support.outputs import claim_export, claim_file
from recipes.support.paths import describe
from recipes.support.summary import format_summary, printable
from toolkit.errors import BadValue
from toolkit.support.neighbours import vote

Result = dict[str, Any]


@options_without_section
def evaluate(
    models: str | Path | Sequence[str | Path],
    data: str | Path | Dataset,
    *,
    json: str | Path | None = None,
    save: str | Path | None = None,
    k: int = 20,
    temperature: float = 0.07,
    backbone: nn.Module | str | None = None,
    **options: Any,
) -> Any:
    """Score kNN, a logistic regression and any classifier of the model's own, and print a table.

    Returns a dict with `knn_top1`, `linear_top1` and more, or a list of them for a list of models.
    The arguments that are not listed here are those of `embed`.

    Args:
        models: One model or several: checkpoints, exports, weights files or pretrained names.
        data: Labelled images, as for `data.root`.
        json: A file to write the results to.
        save: A folder to export the model to, with the fitted classifier. Of several models it
            takes the one whose logistic regression scores best.
        k: The number of neighbours.
        temperature: A neighbour's vote weighs exp(cosine similarity / temperature).
        options: Any of `ImageData`'s that say how to read images, such as `labels`, `val_root`,
            `holdout` and `image_size`.
    """
    is_one = isinstance(models, str | os.PathLike)
    names: list[Any] = [models] if is_one else list(models)  # type: ignore[arg-type]
    check_settings(
        ("models", names, len(names) > 0, "one or more"),
        ("k", k, k >= 1, "positive"),
        ("temperature", temperature, temperature > 0, "positive"),
    )
    reading = DataOptions(**options)
    root = reading.checked_root(data)
    with (
        claim_file(json) if json else nullcontext() as json_file,
        claim_export(save) if save else nullcontext() as export,
    ):
        results, (name, best) = _compare(names, root, reading, backbone, k, temperature)
        outcome = results[0] if is_one else results
        # One within the other, so that a full disk leaves neither.
        with json_file.writing() if json_file else io.BytesIO() as file:
            file.write(f"{json_text.dumps(outcome, indent=2)}\n".encode())
            file.flush()
            if export:
                print(f"Saving {printable(name)} with its logistic regression.")
                write_export(export, best.as_stored(name), best.model)
    return outcome


def _compare(
    names: Sequence[str | Path],
    root: Any,
    options: DataOptions,
    backbone: nn.Module | str | None,
    k: int,
    temperature: float,
) -> tuple[list[Result], tuple[str, Encoder]]:
    """Print and return each model's results, and the best with its logistic regression."""
    stored = [read_with_backbone(name, backbone) for name in names]  # a typo shows before any work
    splits = _labelled_splits(root, options)
    results: list[Result] = []
    for name, one in zip(names, stored, strict=True):
        encoder = Encoder.from_stored(one, backbone, options.image_size)
        extractor = Extractor.for_fitting(encoder, splits.train, options, best_device())
        if not results:  # the table has each model's size
            machine = extractor.describe(splits.train)["Machine"]
            print(format_summary({"Images": f"{describe(root)}: {splits}", "Machine": machine}))
        with full_float32():
            result, classifier = _judge(extractor, splits, k, temperature)
        if all(result["linear_top1"] > other["linear_top1"] for other in results):
            best = str(name), replace(encoder, inputs=extractor.inputs, classifier=classifier)
            if isinstance(backbone, nn.Module):  # which the next model's weights will go into
                best = copy.deepcopy(best)
        results.append({"model": str(name)} | result)
    print_table(results)
    if splits.is_held_out and any("classifier_top1" in result for result in results):
        print("A model's own classifier is judged fairly only if its run had this same hold-out.")
    return results, best


def _labelled_splits(root: Any, options: DataOptions) -> Splits:
    where = describe(options.labels or root)
    splits = split(open_source(root, options), where, options.labelled, options.holdout)
    labelled = splits.changed(Images.labelled)
    if not (labelled.classes and labelled.train and labelled.val):
        raise BadValue(
            f"evaluate needs labelled images to fit and others to score, and {describe(root)} has "
            f"{splits}. Give class folders, or a CSV as {option('labels')}"
        )
    return labelled


def _judge(
    extractor: Extractor, splits: Splits, k: int, temperature: float
) -> tuple[Result, Classifier]:
    def labelled_features(images: Images | None, which: str) -> tuple[Tensor, Tensor]:
        assert images is not None
        features, readable = extractor.features(images, f"Reading the {which} images")
        if not len(readable):
            raise BadValue(f"none of the {which} images can be read")
        return features.to(extractor.device), images.labels[readable].to(extractor.device)

    bank, votes = labelled_features(splits.train, "training")
    queries, truth = labelled_features(splits.val, "validation")
    classifier, penalty = fit_logistic(bank, votes, splits.classes)
    guesses = {
        "knn": vote(queries, normalize(bank), votes, k, temperature),
        "linear": classifier(queries).argmax(dim=1),
    }
    if (own := _own_guesses(extractor.encoder.classifier, queries, splits.classes)) is not None:
        guesses["classifier"] = own
    result: Result = {
        "image_size": extractor.encoder.image_size,
        "training_images": len(bank),
        "validation_images": len(queries),
        "linear_penalty": penalty,
    }
    for judge, guessed in guesses.items():
        result |= scores(judge, guessed.cpu(), truth.cpu(), splits.classes)
    return result, classifier


def _own_guesses(own: Classifier | None, queries: Tensor, classes: Sequence[str]) -> Tensor | None:
    """As places among the data's classes, which are matched by name."""
    known = list(map(class_name, own.classes if own else ()))
    unknown = sorted(set(classes) - set(known))
    if own is None or unknown:
        if len(unknown) <= len(classes) / 2:  # so it is no classifier for another task
            message = f"the model's classifier is not scored, as it lacks {some_of(unknown)}"
            warnings.warn(message, stacklevel=1)
        return None
    places = {name: place for place, name in enumerate(classes)}
    table = torch.tensor([places.get(name, -1) for name in known], device=queries.device)
    return table[own(queries).argmax(dim=1)]
