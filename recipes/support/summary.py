"""The lines with which a command starts."""

from collections.abc import Mapping


def format_summary(rows: Mapping[str, str]) -> str:
    return "\n".join(f"{title:<9}{text}" for title, text in rows.items())


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
