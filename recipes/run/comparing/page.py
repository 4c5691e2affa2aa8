"""One offline page with a comparison's table, and its curves against steps and minutes."""

import io
from collections.abc import Sequence
from typing import Any

import jinja2
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from recipes.run.comparing.table import SHOWN, Row, Table
from recipes.support.data_urls import png_url
from recipes.support.summary import printable

_MAX_POINTS = 500  # of a curve


def page(table: Table) -> bytes:
    colours = [to_hex(colormaps["tab10"](place % 10)) for place in range(len(table.rows))]
    logged = {name for row in table.rows for run in row.runs for name in run.curves}
    charts = {SHOWN[name][0]: _chart(name, table.rows, colours) for name in SHOWN if name in logged}
    headings, *cells = table.cells()
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    templates.filters["text"] = printable
    rows = list(zip(table.rows, cells, colours, strict=True))
    template = templates.get_template("page.html")
    return template.render(
        headings=headings, rows=rows, charts=charts, notes=table.notes()
    ).encode()


def _chart(name: str, rows: Sequence[Row], colours: Sequence[str]) -> str:
    """A metric's curves, marked with their rows' numbers, so that no name has to be drawn."""
    title, factor, _ = SHOWN[name]
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    by_step, by_minute = figure.subplots(1, 2, sharey=True)
    for number, (row, colour) in enumerate(zip(rows, colours, strict=True), start=1):
        for run in (run for run in row.runs if name in run.curves):
            steps, values = run.curves[name]
            steps, values = _thinned(steps), [factor * value for value in _thinned(values)]
            label = str(number) if run is row.runs[0] else ""
            _draw(by_step, steps, values, colour, row.is_finished, label)
            if (minutes := run.minutes_at(steps)) is not None:
                _draw(by_minute, minutes.tolist(), values, colour, row.is_finished, label)
    by_step.set(xlabel="step", ylabel=title)
    by_minute.set(xlabel="minutes of training")
    for axes in (by_step, by_minute):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(png := io.BytesIO(), format="png", dpi=100)
    return png_url(png)


def _thinned(points: list[Any]) -> list[Any]:
    """Evenly spaced points, with the first and the last."""
    return points[: -1 : len(points) // _MAX_POINTS + 1] + points[-1:]


def _draw(
    axes: Axes, xs: Sequence[float], ys: list[float], colour: str, is_finished: bool, label: str
) -> None:
    style, marker = "-" if is_finished else "--", "." if len(xs) < 30 else ""
    axes.plot(xs, ys, linestyle=style, marker=marker, color=colour, linewidth=1.2)
    axes.annotate(label, (xs[-1], ys[-1]), (4, 0), textcoords="offset points", color=colour)
