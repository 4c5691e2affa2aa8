"""The text that commands print: summaries, tables and names."""

from collections.abc import Mapping, Sequence


def format_summary(rows: Mapping[str, str]) -> str:
    return "\n".join(f"{title:<9}{printable(text)}" for title, text in rows.items())


def format_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def printable(text: str) -> str:
    """Escape a name's control characters, and its bytes that are not UTF-8."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def with_network(model: object, network: str | None) -> str:
    """A model's name, and whether it is the student or the teacher of a file that holds both."""
    return f"{model} (the {network})" if network else str(model)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
