"""Shorten the parser's errors, and suggest what may have been meant."""

import difflib
import re
from collections.abc import Callable, Iterator
from typing import Any

from recipes.config.spelling import SHORT_NAMES
from toolkit.errors import BadValue

_KEY = re.compile(r'Parser key "([\w.]+)": ')
_WRAPPER = re.compile(r"Problem with given class_path '[\w.]+': (?=Parser key)")
_UNKNOWN_CLASS = re.compile(r"Expected a dot import path string: (\w+)")
_UNKNOWN_OPTION = re.compile(
    r"[Uu]nrecognized arguments: -*([\w.-]+)|Option '([\w.-]+)' is not accepted"
    r"|does not accept option '([\w.-]+)'"
)
_OTHER_NAMES = {
    "learning_rate": "lr",
    "epochs": "max_epochs",
    "gpus": "devices",
    "wd": "weight_decay",
}
_OTHER_NAMES |= {"seed": "seed_everything", "resume": "ckpt_path", "workers": "num_workers"}
_NOISE = (
    *("Does not validate", "Subtypes:", "Errors:", "Given value"),
    *("Expected a <class 'NoneType'>", "Type collections.abc.Callable[[torch.optim"),
)
_MAX_LENGTH = 300


def explained(error: Exception, known_settings: Callable[[], dict[str, Any]]) -> BadValue:
    """The parser's error in one line, without the list of types that a value was tried as."""
    lines = (line.strip(" -") for line in str(error).splitlines())
    message = " ".join(line for line in lines if not line.startswith(_NOISE))
    message = re.sub(r"Type collections\.abc\.Callable.*? a callable class: ", "", message)
    if re.search(r"required: .*\bmodel\b", message) and "Parser key" not in message:
        return BadValue("there is no model: give --config, with a name from `layerwise configs`")
    message = _WRAPPER.sub("", message)
    keys = _KEY.findall(message)
    if found := _UNKNOWN_OPTION.search(message):
        name = next(group for group in found.groups() if group)
        return _unknown_option(name, ".".join(keys), list(_options(known_settings())))
    if found := _UNKNOWN_CLASS.search(message):
        by_lower = {name.lower(): name for name in SHORT_NAMES}
        near = [by_lower[name] for name in difflib.get_close_matches(found[1].lower(), by_lower, 1)]
        if near == [found[1]]:
            return BadValue(f"{found[1]} is not a class of the kind that its setting takes")
        hint = f"Did you mean {near[0]}?" if near else "Give one of your own as module.Class"
        return BadValue(f"there is no class {found[1]}. {hint}")
    message = ": ".join(filter(None, [".".join(keys), _KEY.sub("", message)]))
    message = re.sub(r"<class '([\w.]+)'>", r"\1", message)
    message = re.sub(r"Expected a \w+ (?=Problem with|the following)", "", message)
    return BadValue(message if len(message) < _MAX_LENGTH else f"{message[:_MAX_LENGTH]}...")


def _unknown_option(name: str, section: str, options: list[str]) -> BadValue:
    last = name.rpartition(".")[2].replace("-", "_")
    endings = {option: option.rpartition(".")[2] for option in options}
    best = difflib.get_close_matches(_OTHER_NAMES.get(last, last), endings.values(), 1, cutoff=0.7)
    matches = [f"--{option}" for option, ending in endings.items() if [ending] == best]
    near = sorted(matches, key=lambda one: (not one.startswith(("--model.", "--data.")), len(one)))
    hint = f"Did you mean {' or '.join(near[:2])}?" if near else "See `layerwise fit --help`"
    is_of_another_class = f"--{section}.{name}" in matches
    is_unlike_any = section.startswith("model") and not any("--model." in one for one in near)
    if is_of_another_class or is_unlike_any:
        hint = "Its class_path decides which settings it has"
    return BadValue(f"there is no setting {name}{section and f' in {section}'}. {hint}")


def _options(settings: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _options(value, prefix if key == "init_args" else f"{prefix}{key}.")
        if key not in ("init_args", "class_path"):
            yield f"{prefix}{key}"
