"""`layerwise compare`: runs side by side."""

import os
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from recipes.run.comparing.runs import LoggedRun, find_runs
from recipes.run.comparing.table import Table
from recipes.support.csv_text import write_csv
from recipes.support.outputs import claim_file
from recipes.support.paths import local_path
from recipes.support.summary import format_table, printable
from toolkit.errors import BadValue


def compare(
    runs: str | Path | Iterable[str | Path],
    *,
    csv: str | Path | None = None,
    html: str | Path | None = None,
) -> list[dict[str, Any]]:
    """Print the settings in which runs differ, and their final scores. No checkpoint is opened.

    Finished runs that differ in their seed alone share a row, with their mean and standard
    deviation. Returns the rows as dicts, whose keys are the CSV's columns.

    Args:
        runs: Runs' folders, or folders that hold some.
        csv: A file to write the table to, with all the validation metrics.
        html: A file to write a page to, with the table and the curves against steps and minutes.
    """
    if csv and html and local_path(csv, "csv").resolve() == local_path(html, "html").resolve():
        raise BadValue(f"the table and the page are two files, but both are named {csv}")
    folders = find_runs([runs] if isinstance(runs, str | os.PathLike) else runs)
    with (
        claim_file(csv) if csv else nullcontext() as csv_file,
        claim_file(html) if html else nullcontext() as html_file,
    ):
        table = Table([LoggedRun.read(folder) for folder in folders])
        records = table.records()
        print(format_table(table.cells()), *table.notes(), sep="\n")
        if csv_file:
            with csv_file.writing() as file:
                write_csv(file, list(records[0]), table.csv_rows())
        if html_file:
            from recipes.run.comparing.page import page  # the table does without Matplotlib

            with html_file.writing() as file:
                file.write(page(table))
    for written in filter(None, (csv_file, html_file)):
        print(printable(f"Wrote {written.path}"))
    return records
