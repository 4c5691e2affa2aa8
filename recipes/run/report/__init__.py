"""One self-contained page about a run."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2
from lightning.pytorch import LightningModule

from recipes.data import ImageData
from recipes.run.report import pictures, plots
from recipes.run.report.metrics import Metrics, read_metrics
from toolkit.support.files import write_atomically

__all__ = ["read_metrics", "write_report"]


def write_report(
    path: Path,
    *,
    summary: str,
    accuracies: Sequence[tuple[str, float, str]],
    baselines: Mapping[str, float],
    metrics: Metrics,
    model: LightningModule,
    data: ImageData,
    config: str,
    advice: Sequence[str] = (),
    verdict: Sequence[str] = (),
) -> None:
    source = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    page = jinja2.Template(source, autoescape=True).render(
        title=path.parent.name,
        summary=summary,
        found="; ".join(data.describe().values()),
        accuracies=accuracies,
        curves=plots.curves(metrics, baselines),
        counts=data.splits.class_counts(),
        advice=advice,
        verdict=verdict,
        noise_scale=plots.noise_scale(metrics),
        heat_map=plots.heat_map(metrics),
        views=pictures.augmented_views(data),
        channels=data.inputs.channels,
        neighbours=pictures.nearest_neighbours(model, data),
        config=config,
    )
    # File names need not be valid UTF-8.
    write_atomically(path, page.encode(errors="replace"))
