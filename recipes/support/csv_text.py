"""Write a CSV in which users' names stay text, whatever opens it."""

import codecs
import csv
import re
from collections.abc import Iterable, Sequence
from typing import BinaryIO

_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r\n]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def write_csv(file: BinaryIO, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a CSV, with six decimals for floats."""
    text = codecs.getwriter("utf-8")(file, "backslashreplace")
    csv.writer(text).writerow(map(as_text, header))
    # Quoted, so that a spreadsheet that splits at semicolons leaves the names whole too.
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_cell, row) for row in rows)


def _cell(value: object) -> object:
    if isinstance(value, float):
        return round(value, 6)
    return as_text(value) if isinstance(value, str) else value


def as_text(name: str) -> str:
    """Put an apostrophe before a name that a spreadsheet would run as a formula."""
    return f"'{name}" if _FORMULA.match(name) and not _NUMBER.fullmatch(name) else name
