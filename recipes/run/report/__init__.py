"""Two self-contained pages about a run: a report to share, and a private one with its images."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from recipes.data import ImageData
from recipes.run.metrics import Metrics, read_metrics
from recipes.run.report import pictures, plots
from toolkit.support.files import write_atomically

__all__ = ["read_metrics", "write_report"]

PICTURES = "pictures.html"


def write_report(
    path: Path,
    *,
    summary: str,
    accuracies: Sequence[tuple[str, float, str]],
    baselines: Mapping[str, float],
    metrics: Metrics,
    model: Any,
    config: str,
    advice: Sequence[str] = (),
    verdict: Sequence[str] = (),
    spikes: Sequence[str] = (),
) -> None:
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__name__, "."), autoescape=True)
    data = model.data
    has_pictures = isinstance(data, ImageData)
    page = templates.get_template("page.html").render(
        title=path.parent.name,
        summary=summary,
        found="; ".join(data.describe(names_files=False).values()),
        accuracies=accuracies,
        curves=plots.curves(metrics, baselines),
        own_curves=plots.own_curves(metrics),
        counts=has_pictures and data.splits.class_counts(),
        has_pictures=has_pictures,
        advice=advice,
        verdict=verdict,
        spikes=spikes,
        noise_scale=plots.noise_scale(metrics),
        heat_map=plots.heat_map(metrics),
        config=config,
    )
    write_atomically(path, page.encode(errors="replace"))  # names need not be valid UTF-8
    if not has_pictures:
        return
    page = templates.get_template(PICTURES).render(
        title=path.parent.name,
        views=pictures.augmented_views(data),
        channels=model.inputs.channels,
        neighbours=pictures.nearest_neighbours(model, data),
    )
    write_atomically(path.with_name(PICTURES), page.encode(errors="replace"), private=True)
