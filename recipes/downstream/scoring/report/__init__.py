"""One offline page about a classifier's mistakes, and its tables as CSV."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import Any

import jinja2

from recipes.data import UnreadableImage
from recipes.data.images import Images
from recipes.data.splits.sides import Splits
from recipes.downstream.scoring.classifiers import Answers
from recipes.downstream.scoring.comparison import Scored
from recipes.downstream.scoring.report import tables
from recipes.downstream.scoring.report.tables import ClassRow, Confusion, Copy, Coverage, Mistake
from recipes.downstream.scoring.table import CLASSIFIERS, classifiers_in, table
from recipes.support.csv_text import write_csv
from recipes.support.image_urls import image_url
from recipes.support.inputs import Inputs
from recipes.support.paths import REPORT_PAGE
from recipes.support.summary import counted, printable

_PICTURE_SIDE = 128
_MARKED_THRESHOLDS = (0, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
_IN_THEIR_OWN_ORDER, _MAX_IN_THE_MATRIX = 30, 500  # classes
_SCORES = ["images", "top1", "balanced", "majority"]
_FURTHER = ["distinct_images", "distinct_top1", "fitted_on", "trained_on_known_images"]
_FURTHER += ["top5", "network"]
_ROW_TYPES: dict[str, Any] = {"classes": ClassRow, "confusion": Confusion, "coverage": Coverage}
_ROW_TYPES |= {"mistakes": Mistake, "doubted": Mistake}


@dataclass(frozen=True)
class _Section:
    """The report's section on one classifier. Each list is also a CSV of its name."""

    model: str
    kind: str
    inputs: Inputs
    classes: list[ClassRow]
    confusion: list[Confusion]
    mistakes: list[Mistake]
    doubted: list[Mistake]
    coverage: list[Coverage]

    @property
    def places(self) -> dict[str, int]:
        """The classes' places in the matrix. The most confused come first, side by side."""
        names = [row.label for row in self.classes]
        wrong = [name for cell in self.confusion if cell[0] != cell[1] for name in cell[:2]]
        order = names + wrong if len(names) <= _IN_THEIR_OWN_ORDER else wrong + names
        return {name: n for n, name in enumerate(list(dict.fromkeys(order))[:_MAX_IN_THE_MATRIX])}


@dataclass
class Report:
    summary: str
    splits: Splits
    _results: list[dict[str, Any]] = field(default_factory=list)
    _sections: list[_Section] = field(default_factory=list)

    def add(self, scored: Scored, kind: str) -> None:
        """Add a section on that classifier's answers, or on another's if it has none."""
        self._results.append(result := scored.result)
        kind = kind if kind in scored.answers else next(reversed(scored.answers))
        answers = every_label = scored.answers[kind]
        if scored.fitted:
            every_label = Answers.joined([*scored.training_folds, scored.answers["linear"]])
        cells = tables.confusions(answers)
        section = _Section(
            result["model"],
            CLASSIFIERS[kind],
            scored.train.images.inputs,
            tables.class_rows(cells, result["training_counts"]),
            cells,
            sorted(tables.mistakes(answers), key=attrgetter("probability"), reverse=True),
            sorted(tables.mistakes(every_label), key=attrgetter("probability_of_label")),
            tables.coverages(answers),
        )
        self._sections.append(section)

    def files(self) -> dict[str, bytes]:
        copies = tables.copy_sets(self.splits)
        header = ["model", "image_size", "classified_by", *_SCORES, "interval_low", "interval_high"]
        header += _FURTHER
        files = {
            "scores.csv": _csv(header, self._score_rows()),
            "near_copies.csv": _csv(Copy._fields, (one for some in copies for one in some)),
        }
        for name, row_type in _ROW_TYPES.items():
            rows = ((one.model, *row) for one in self._sections for row in getattr(one, name))
            files[f"{name}.csv"] = _csv(["model", *row_type._fields], rows)
        # File names need not be valid UTF-8.
        return files | {REPORT_PAGE: self._page(copies).encode(errors="backslashreplace")}

    def _score_rows(self) -> Iterator[list[Any]]:
        for result in self._results:
            for kind, classified_by in classifiers_in(result).items():
                lead = result["model"], result["image_size"], classified_by
                figures = (result[f"{kind}_{name}"] for name in _SCORES)
                further = (result.get(f"{kind}_{name}", result.get(name)) for name in _FURTHER)
                yield [*lead, *figures, *result[f"{kind}_interval"], *further]

    def _page(self, copies: list[list[Copy]]) -> str:
        environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
        environment.filters |= {"text": printable, "percent": _percent, "counted": counted}
        environment.filters["picture"] = _picture
        source = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
        headings, *scores = table(self._results)
        return environment.from_string(source).render(
            summary=self.summary,
            headings=headings,
            scores=scores,
            sections=self._sections,
            copies=copies,
            own_order=_IN_THEIR_OWN_ORDER,
            marked=_MARKED_THRESHOLDS,
        )


def _csv(header: Sequence[str], rows: Iterator[Sequence[Any]]) -> bytes:
    header = [name for name in header if name != "image"]
    write_csv(file := io.BytesIO(), header, (row[: len(header)] for row in rows))
    return file.getvalue()


def _percent(fraction: float | None) -> str:
    return "–" if fraction is None else f"{fraction:.1%}"


def _picture(image: tuple[Images, int], inputs: Inputs) -> str:
    images, index = image
    try:
        pixels = images.read_with(inputs).decode(index, _PICTURE_SIDE)
    except UnreadableImage:  # a copy may have channels that the model does not take
        return "data:,"
    return image_url(pixels, _PICTURE_SIDE)
