"""Score several models one after another."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import nn

from recipes.data.images import Images
from recipes.distributed import barrier_without_timeout
from recipes.downstream.scoring.comparison import Comparison, Result
from recipes.downstream.scoring.models import NamedModel
from recipes.downstream.scoring.report import Report
from recipes.encoder import Encoder
from recipes.features.extractor import Extractor
from recipes.features.precision import float32_products
from recipes.support.summary import format_summary


def score_each(
    models: Sequence[NamedModel],
    comparison: Comparison,
    extractor_for: Callable[[NamedModel, Images], Extractor],
    backbone: nn.Module | str | None,
    page: Report | None,
    saves: bool,
) -> tuple[list[Result], tuple[str, Encoder] | None]:
    """Score each model. If one is to be saved, also return the best with its regression.

    All ranks compute the features, and rank zero alone gets the results.
    """
    results: list[Result] = []
    best, most = None, -1.0
    for number, model in enumerate(models):
        name, extractor = model.name, extractor_for(model, comparison.train)
        encoder, rows = extractor.encoder, extractor.describe(comparison.train)
        machine = {} if number else {"Machine": rows["Machine"]}
        print(format_summary(machine | {"Input": f"{name}: {rows['Input']}"}))
        sides = comparison.features(extractor)
        with barrier_without_timeout(extractor.rank.fabric), float32_products():
            if not extractor.rank.is_first:
                continue
            scored = comparison.score(name, encoder, sides)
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
