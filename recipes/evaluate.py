"""`layerwise evaluate`: how well models' features tell some classes apart."""

import io
import json as json_text
import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.data import Dataset

from recipes.data.sources import open_source
from recipes.data.splitter import Splitter
from recipes.downstream.exporting import write_export
from recipes.downstream.scoring.comparison import Comparison
from recipes.downstream.scoring.each_model import score_each
from recipes.downstream.scoring.report import Report
from recipes.downstream.scoring.table import print_table
from recipes.encoder import read_with_backbone
from recipes.features.scores import describe_counts
from recipes.support.data_options import DataOptions, options_without_section
from recipes.support.limits import check_settings
from recipes.support.outputs import claim_export, claim_file, claim_report
from recipes.support.paths import REPORT_PAGE, describe
from recipes.support.summary import format_summary, printable


@options_without_section
def evaluate(
    models: str | Path | Sequence[str | Path],
    data: str | Path | Dataset,
    *,
    json: str | Path | None = None,
    save: str | Path | None = None,
    report: str | Path | None = None,
    balanced: bool = False,
    k: int = 20,
    temperature: float = 0.07,
    backbone: nn.Module | str | None = None,
    **options: Any,
) -> Any:
    """Score a model's own classifier, kNN and a logistic regression, and print a table.

    Without a validation split or a `holdout`, every label is scored out of fold.
    Returns a dict with `knn_top1`, `linear_top1` and more, or a list of them for a list of models.
    The arguments that are not listed here are those of `embed`.

    Args:
        models: One model or several: checkpoints, exports, weights files or pretrained names.
        data: Labelled images, as for `data.root`.
        json: A file to write the results to.
        save: A folder to export the model to, with the fitted classifier. Of several models it
            takes the one whose logistic regression scores best.
        report: A folder for a page that shows the mistakes, and for its tables.
        balanced: Weigh rare classes up in kNN and the regression, so that each counts the same.
        k: The number of neighbours.
        temperature: A neighbour's vote weighs exp(cosine similarity / temperature).
        options: Any of `ImageData`'s that say how to read images, such as `labels`, `val_root`,
            `group_column`, `holdout` and `image_size`.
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
        claim_report(report) if report else nullcontext() as report_folder,
    ):
        stored = [(str(name), read_with_backbone(name, backbone)) for name in names]
        splitter = Splitter(open_source(root, reading), describe(reading.labels or root), reading)
        comparison = Comparison(splitter, [one for _, one in stored], k, temperature, balanced)
        if export:
            comparison.check_can_save(len(names))
        splits = replace(comparison.splits, train=comparison.train)  # only those with a label
        summary = {"Images": f"{describe(root)}: {splits}"}
        print(format_summary(summary | {"Classes": describe_counts(comparison.class_counts())}))
        page = Report(summary["Images"], splits) if report else None
        results, best = score_each(stored, comparison, reading, backbone, page, bool(export))
        print_table(results)

        outcome = results[0] if is_one else results
        # One within the other, so that a full disk leaves no figures without their model.
        with json_file.writing() if json_file else io.BytesIO() as file:
            file.write(f"{json_text.dumps(outcome, indent=2)}\n".encode())
            file.flush()
            if export and best:
                name, encoder = best
                print(f"Saving {printable(name)} with its logistic regression.")
                write_export(export, encoder)
            if report_folder and page:
                report_folder.write(page.files())
                print(printable(f"Wrote {report_folder.folder / REPORT_PAGE} and its tables"))
    return outcome
