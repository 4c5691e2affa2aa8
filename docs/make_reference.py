"""Write docs/reference.md from the docstrings and the command's parser: `make reference`."""

import argparse
import inspect
import re
from collections.abc import Iterator
from importlib import import_module
from importlib.resources import files
from operator import attrgetter
from pathlib import Path
from typing import Any

import docstring_parser

from recipes.cli.commands import parser
from recipes.support.catalogue import summaries

PAGE = Path(__file__).with_name("reference.md")
# Each module's public names. None stands for its `__all__`.
MODULES: dict[str, list[str] | None] = {
    "recipes.cli": ["RecipeCLI"],
    "recipes.fit": ["fit", "Run"],
    "recipes.compare": ["compare"],
    "recipes.evaluate": ["evaluate"],
    "recipes.predict": ["predict"],
    "recipes.embed": ["embed"],
    "recipes.export": ["export"],
    "recipes.encoder": ["Encoder", "Encoder.load", "Classifier", "Inputs"],
    "recipes.methods": None,
    "recipes.data": None,
    "recipes.augment": None,
    "toolkit": None,
    "toolkit.mixin": [f"OptimizerMixin.{m}" for m in ("scheduled", "weighted", "trained_samples")],
    "toolkit.optim": None,
    "toolkit.callbacks": None,
}
INTRODUCTION = """# Reference

This page lists every command, packaged config, public class and public function. It is made from
the source by `make reference`, so change the source and not this page.

A class's arguments are also settings of a config. Those of a method go under `model`,
`ImageData`'s under `data`, `Augment`'s under `data.views`, and `Optimization`'s under
`model.optimization`. Those under `trainer` are the arguments of Lightning's Trainer.
"""


def table(*rows: tuple[str, ...]) -> str:
    cells = [[" ".join(cell.split()).replace("|", r"\|") for cell in row] for row in rows]
    lines = [f"| {' | '.join(row)} |" for row in cells]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def commands() -> Iterator[str]:
    (choice,) = (a for a in parser()._actions if isinstance(a, argparse._SubParsersAction))
    for listed in choice._get_subactions():
        yield f"### layerwise {listed.dest}"
        if listed.dest == "fit":
            yield f"```text\n{files('recipes.cli').joinpath('fit_help.txt').read_text()}```"
            continue
        actions = choice.choices[listed.dest]._actions[1:]  # without --help
        operands = [f"{a.metavar}{'...' * (a.nargs == '+')}" for a in actions if a.required]
        yield f"`{' '.join(['layerwise', listed.dest, *operands])}`: {listed.help}."
        if actions:
            yield table(("Argument", "Meaning"), *((spelling(a), a.help or "") for a in actions))


def spelling(action: argparse.Action) -> str:
    value = action.metavar or "|".join(action.choices or ())
    return f"`{' '.join([*action.option_strings, str(value)]).strip()}`"


def entry(name: str, value: Any) -> Iterator[str]:
    yield f"### {name}"
    if not (inspect.isclass(value) and issubclass(value, Exception)):
        parameters = inspect.signature(value).parameters.values()
        bare = inspect.Signature([one.replace(annotation=one.empty) for one in parameters])
        yield f"`{name}{re.sub(r'<[^>]*>', '...', str(bare))}`"
    text = docstring_parser.parse(inspect.getdoc(value) or "", docstring_parser.Style.GOOGLE)
    paragraphs = f"{text.short_description}\n\n{text.long_description or ''}".strip().split("\n\n")
    yield from (f"```text\n{one}\n```" if "←" in one else one for one in paragraphs)  # equations
    if text.params:
        rows = ((f"`{one.arg_name}`", one.description or "") for one in text.params)
        yield table(("Argument", "Meaning"), *rows)


def public() -> Iterator[tuple[str, dict[str, Any]]]:
    for name, members in MODULES.items():
        module = import_module(name)
        found = {member: attrgetter(member)(module) for member in members or module.__all__}
        yield name, {member: value for member, value in found.items() if callable(value)}


def reference() -> str:
    configs = ((f"`{name}`", summary) for name, summary in summaries().items())
    parts = [INTRODUCTION.strip(), "## Commands", *commands()]
    parts += ["## Configs", table(("Name", "What it trains"), *configs)]
    for module, members in public():
        parts.append(f"## {module}")
        for name, value in members.items():
            parts += entry(name, value)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
