"""The work of `evaluate` on one rank: from its models and images to its table and files."""

import io
import json
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from recipes.data.images import Images
from recipes.data.sources import open_source
from recipes.data.splitter import Splitter
from recipes.distributed import on_rank_zero
from recipes.downstream.devices import downloading_once
from recipes.downstream.exporting import write_export
from recipes.downstream.scoring.comparison import Comparison
from recipes.downstream.scoring.each_model import score_each
from recipes.downstream.scoring.models import NamedModel, opened
from recipes.downstream.scoring.report import Report
from recipes.downstream.scoring.table import table
from recipes.encoder.options import ModelOptions
from recipes.features.extractor import Extractor
from recipes.features.scores import describe_counts
from recipes.process.hardware import Rank
from recipes.support.data_options import DataOptions
from recipes.support.outputs import claim_export, claim_file, claim_report
from recipes.support.paths import REPORT_PAGE, describe
from recipes.support.summary import format_summary, format_table, printable


@dataclass(frozen=True)
class Evaluation:
    """A call of `evaluate`: its models, images, outputs and settings."""

    models: list[Any]
    root: Any
    options: DataOptions
    _: KW_ONLY
    is_one: bool  # a model, and not a list of one
    json: str | Path | None
    save: str | Path | None
    report: str | Path | None
    balanced: bool
    ks: list[int]
    temperature: float
    opening: ModelOptions
    precision: str

    def run(self, rank: Rank) -> Any:
        """Return the results on every rank. Only rank zero writes."""
        writes = rank.is_first
        with (
            claim_file(self.json) if self.json and writes else nullcontext() as json_file,
            claim_export(self.save) if self.save and writes else nullcontext() as export,
            claim_report(self.report) if self.report and writes else nullcontext() as report_folder,
            opened(self.models, self.opening, self.options.image_size) as models,
        ):
            comparison = self._comparison(models, rank)
            splits = replace(comparison.splits, train=comparison.train)  # only those with a label
            summary = {"Images": f"{describe(self.root)}: {splits}"}
            print(format_summary(summary | {"Classes": describe_counts(comparison.class_counts())}))
            page = Report(summary["Images"], splits) if report_folder else None
            extractor_for = partial(self._extractor, rank)
            results, best = score_each(
                models, comparison, extractor_for, self.opening.backbone, page, bool(export)
            )

            def finish() -> Any:
                print(format_table(table(results)))
                outcome = results[0] if self.is_one else results
                # One within the other, so that a full disk leaves no figures without their model.
                with json_file.writing() if json_file else io.BytesIO() as file:
                    file.write(f"{json.dumps(outcome, indent=2)}\n".encode())
                    file.flush()
                    if export and best:
                        name, encoder = best
                        print(f"Saving {printable(name)} with its logistic regression.")
                        write_export(export, encoder)
                    if report_folder and page:
                        report_folder.write(page.files())
                        path = report_folder.folder / REPORT_PAGE
                        print(printable(f"Wrote {path} and its tables"))
                return outcome

            return on_rank_zero(rank.fabric, finish)

    def _comparison(self, models: list[NamedModel], rank: Rank) -> Comparison:
        with downloading_once(self.root, rank):
            parts = open_source(self.root, self.options)
        splitter = Splitter(parts, describe(self.options.labels or self.root), self.options)
        settings = self.ks, self.temperature, self.balanced
        comparison = Comparison(splitter, [one.model for one in models], *settings, rank.fabric)
        if self.save:
            comparison.check_can_save(len(models))
        return comparison

    def _extractor(self, rank: Rank, model: NamedModel, like: Images) -> Extractor:
        encoder = model.encoder(self.opening, self.options.image_size)
        return Extractor.for_fitting(encoder, like, self.options, rank, self.precision)
