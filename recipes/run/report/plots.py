"""The report's charts, as data URLs."""

import io
import math
from collections.abc import Mapping
from itertools import compress

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from recipes.run.metrics import Metrics
from recipes.support.data_urls import png_url

# A panel's title, and how the names of its metrics start.
_PANELS = {
    "Loss": ("train/loss",),
    "Learning rate": ("lr-",),
    "Top-1 accuracy": ("val/knn_top1", "val/probe_top1", "val/top1"),
    "Feature spread (0 is collapse)": ("val/feature_std",),
    "Effective rank": ("val/effective_rank",),
    "Images per second": ("perf/images_per_second",),
}
# How the names of our other metrics start. All the rest are a method's or a callback's own.
_OURS = (
    *("epoch", "val/knn_", "val/probe_", "val/balanced", "perf/", "noise_scale"),
    *("trust_ratio/", "update_norm/", "weight_norm/", "grad_norm", "spikes/"),
)
# SpikeGuard's totals, and the marks on the loss curve where they rise.
_MARKS = {
    "spikes/skipped": ("skipped", "#e08a1e", 0.08),
    "spikes/rollbacks": ("went back", "#b91c1c", 1),
}
_MAX_COLUMNS, _MAX_OWN_CURVES = 500, 24


def _url(figure: Figure) -> str:
    figure.savefig(png := io.BytesIO(), format="png", dpi=100)
    return png_url(png)


def _marker(steps: list[int]) -> str:
    return "." if len(steps) < 30 else ""


def _mark_spikes(axes: Axes, metrics: Metrics) -> None:
    for name, (label, colour, height) in _MARKS.items():
        steps, totals = metrics.get(name, ([], []))
        if marked := list(compress(steps, np.diff([0, *totals]) > 0)):
            across = axes.get_xaxis_transform()
            axes.vlines(marked, 0, height, colour, label=label, transform=across, linewidth=1)


def curves(metrics: Metrics, baselines: Mapping[str, float]) -> str:
    figure = Figure(figsize=(11, 5.4), layout="constrained")
    for axes, (title, starts) in zip(figure.subplots(2, 3).flat, _PANELS.items(), strict=True):
        names = [name for name in metrics if name.startswith(starts)]
        for name in names:
            steps, values = metrics[name]
            axes.plot(steps, values, marker=_marker(steps), label=name.split("/")[-1])
        if title == "Top-1 accuracy":
            for (name, value), style in zip(baselines.items(), ("--", ":", "-."), strict=False):
                axes.axhline(value, color="grey", linestyle=style, label=f"kNN, {name}")
        if title == "Loss":
            _mark_spikes(axes, metrics)
        if 1 < len(axes.lines) <= 6 or axes.collections:
            axes.legend(fontsize=8, frameon=False)
        if not names:
            axes.text(0.5, 0.5, "not logged", ha="center", color="grey")
        axes.set(title=title, xlabel="step")
        axes.spines[["top", "right"]].set_visible(False)
    return _url(figure)


def own_curves(metrics: Metrics) -> tuple[list[str], str] | None:
    """The names and a picture of what a method or a callback has logged itself."""
    ours = (*_OURS, *(start for starts in _PANELS.values() for start in starts))
    names = [name for name in metrics if not name.startswith(ours)][:_MAX_OWN_CURVES]
    if not names:
        return None
    rows = math.ceil(len(names) / 3)
    figure = Figure(figsize=(11, 2.7 * rows), layout="constrained")
    for place, name in enumerate(names, start=1):
        axes, (steps, values) = figure.add_subplot(rows, 3, place), metrics[name]
        axes.plot(steps, values, marker=_marker(steps))
        axes.set_title(name, parse_math=False)
        axes.set_xlabel("step")
        axes.spines[["top", "right"]].set_visible(False)
    return names, _url(figure)


def noise_scale(metrics: Metrics) -> str | None:
    if "noise_scale" not in metrics:
        return None
    figure = Figure(figsize=(11, 2.4), layout="constrained")
    axes, (steps, values) = figure.subplots(), metrics["noise_scale"]
    axes.plot(steps, np.maximum(values, 1), marker=_marker(steps))
    axes.set(title="Gradient noise scale", xlabel="step", ylabel="images", yscale="log")
    axes.spines[["top", "right"]].set_visible(False)
    return _url(figure)


def heat_map(metrics: Metrics) -> tuple[str, str] | None:
    """A title and a picture: trust ratios, or the update's relative size where there are none."""
    title = "Trust ratios of the adapted layers"
    layers = {
        name.removeprefix("trust_ratio/"): dict(zip(*series, strict=True))
        for name, series in metrics.items()
        if name.startswith("trust_ratio/") and set(series[1]) != {1}
    }
    if not layers:
        title = "Update norm over weight norm (there are no trust ratios)"
        for name, (steps, updates) in metrics.items():
            if name.startswith("update_norm/") and not name.endswith("bias"):
                layer = name.removeprefix("update_norm/")
                norms = zip(steps, updates, metrics[f"weight_norm/{layer}"][1], strict=True)
                layers[layer] = {step: update / weight for step, update, weight in norms if weight}
    steps = sorted({step for series in layers.values() for step in series})
    steps = steps[:: len(steps) // _MAX_COLUMNS + 1]
    # The log has its columns in alphabetical order, which puts block 10 before block 2.
    names = sorted(
        layers,
        key=lambda name: [part.zfill(4) if part.isdigit() else part for part in name.split(".")],
    )
    values = np.ma.masked_less_equal(
        np.ma.masked_invalid([[layers[name].get(step, 0) for step in steps] for name in names]), 0
    )
    if not values.count():
        return None
    figure = Figure(figsize=(11, 1 + 0.14 * len(names)), layout="constrained")
    axes = figure.subplots()
    extent = (steps[0], steps[-1] + 1, len(names) - 0.5, -0.5)
    image = axes.imshow(values, norm=LogNorm(), aspect="auto", interpolation="none", extent=extent)
    axes.set_yticks(range(len(names)), names, fontsize=7, parse_math=False)
    axes.set_xlabel("step")
    figure.colorbar(image, pad=0.01)
    return title, _url(figure)
