"""A table as JSON: a list of objects, or one on each line, as in Hugging Face's metadata.jsonl."""

import json
from pathlib import Path
from typing import Any

from recipes.data.sources.csv_file import Table
from toolkit.errors import BadValue


def read_json(path: Path) -> Table:
    try:
        with path.open(encoding="utf-8-sig") as file:
            if path.suffix.lower() == ".jsonl":
                rows = {n: _parsed(line, path, n) for n, line in enumerate(file, 1) if line.strip()}
            elif isinstance(content := _parsed(file.read(), path, 1), list):
                rows = dict(enumerate(content, 1))
            else:
                rows = {}
    except UnicodeDecodeError:
        raise BadValue(f"{path} is not text in UTF-8") from None
    if not rows or not all(isinstance(row, dict) for row in rows.values()):
        raise BadValue(f"{path} must hold a JSON object for each image, in a list or one on a line")
    flat = list(map(_flat, rows.values()))
    names = list(dict.fromkeys(name for row in flat for name in row))
    return Table(path, names, [[row.get(name) for row in flat] for name in names], list(rows))


def _parsed(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text.rstrip())
    except (json.JSONDecodeError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        raise BadValue(f"{path} is no JSON, near line {line}") from None


def _flat(row: dict[str, Any]) -> dict[str, Any]:
    """Flatten a task of Label Studio's full export: its data, and a column for each question."""
    if not (isinstance(row.get("data"), dict) and isinstance(row.get("annotations"), list)):
        return row
    answers: dict[str, list[str]] = {}
    for annotation in row["annotations"]:
        for result in () if annotation.get("was_cancelled") else annotation.get("result", ()):
            if result.get("type") == "choices":
                chosen = answers.setdefault(result["from_name"], [])
                chosen += [name for name in result["value"]["choices"] if name not in chosen]
    return row["data"] | answers
