"""Score several models one after another."""

import copy
from collections.abc import Sequence
from dataclasses import replace

from torch import nn

from recipes.downstream.scoring.comparison import Comparison, Result
from recipes.downstream.scoring.report import Report
from recipes.encoder import Encoder
from recipes.encoder.stored import StoredEncoder
from recipes.features.extractor import Extractor
from recipes.features.float32 import full_float32
from recipes.process.hardware import best_device
from recipes.support.data_options import DataOptions
from recipes.support.summary import format_summary


def score_each(
    models: Sequence[tuple[str, StoredEncoder]],
    comparison: Comparison,
    options: DataOptions,
    backbone: nn.Module | str | None,
    page: Report | None,
    saves: bool,
) -> tuple[list[Result], tuple[str, Encoder] | None]:
    """Score each model. If one is to be saved, also return the best with its regression."""
    results: list[Result] = []
    best, most = None, -1.0
    for name, stored in models:
        encoder = Encoder.from_stored(stored, backbone, options.image_size)
        extractor = Extractor.for_fitting(encoder, comparison.train, options, best_device())
        rows = extractor.describe(comparison.train)
        machine = {} if results else {"Machine": rows["Machine"]}
        print(format_summary(machine | {"Input": f"{name}: {rows['Input']}"}))
        with full_float32():
            scored = comparison.score(name, stored, extractor)
            merit = comparison.merit(scored) if saves and len(models) > 1 else 0.0
            if page:  # about the classifier that the user will have
                is_finished = encoder.classifier and not (saves or encoder.classifier.is_probe)
                page.add(scored, "classifier" if is_finished else "linear")
        if saves and scored.fitted and merit > most:
            encoder = replace(encoder, inputs=extractor.inputs, classifier=scored.fitted.classifier)
            if isinstance(backbone, nn.Module):  # which the next model's weights will go into
                encoder = copy.deepcopy(encoder)
            best, most = (name, encoder), merit
        results.append(scored.result)
    return results, best
