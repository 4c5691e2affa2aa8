"""The lines with which a command starts."""

from collections.abc import Mapping


def format_summary(rows: Mapping[str, str]) -> str:
    return "\n".join(f"{title:<9}{printable(text)}" for title, text in rows.items())


def printable(text: str) -> str:
    """Escape a name's control characters, and its bytes that are not UTF-8."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
