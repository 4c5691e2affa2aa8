"""Lay settings over one another. This imports nothing that they name.

The result is flat: a class's arguments stand beside its `class_path`, with no `init_args` between.
"""

from collections.abc import Mapping
from typing import Any

from recipes.support.yaml_text import parse
from toolkit.errors import BadValue

Settings = dict[str, Any]

# A name alone chooses their class, which keeps those of the earlier arguments that it takes.
CLASS_SETTINGS = ("model", "optimizer", "wrapper", "schedule", "weight_decay_schedule")
INHERITED = "_inherited"  # the names of the arguments that were given to another class
PLAIN_DICTS = ("backbone_args", "options")  # values, and not sections: a new one replaces
_BATCH_SIZES = ("batch_size", "global_batch_size")


class Whole(dict):
    """Stands for an object from Python, and so replaces all that it is laid over."""


def merge(base: Any, update: Any, key: str = "") -> Any:
    """A dict changes the keys that it has, which may be dotted. Anything else replaces."""
    if isinstance(update, list):
        return [merge(None, item) for item in update]
    if isinstance(update, str) and key in CLASS_SETTINGS:
        update = {"class_path": update}
    if not isinstance(update, Mapping):
        return update
    if isinstance(update, Whole) or ("class_path" in update and key not in CLASS_SETTINGS):
        base = None
    if base is None and key == "views":
        base = [{"copies": 2}]
    if isinstance(base, list):
        return _merge_into_items(base, update, key)
    merged = {"class_path": base} if isinstance(base, str) else _copy(base)
    if key == "data" and any(update.get(name) is not None for name in _BATCH_SIZES):
        merged |= dict.fromkeys(_BATCH_SIZES) | {"shrink_batch": False}  # they are one setting
    for name in sorted(update, key=lambda name: name != "class_path"):
        merged = _with_setting(merged, str(name), update[name], key)
    return merged


def _copy(section: Any) -> Settings:
    return dict(section) if isinstance(section, Mapping) else {}


def _with_setting(section: Settings, name: str, value: Any, key: str) -> Settings:
    head, _, rest = name.partition(".")
    if head == "init_args":
        return merge(section, {rest: value} if rest else value or {}, key)
    if head == "class_path":
        if not isinstance(value, str):
            raise BadValue(f"class_path must name a class, but it is {value!r}")
        if section.get(head, value) != value:
            section[INHERITED] = [name for name in section if name not in (head, INHERITED)]
        return section | {head: value}
    if head.endswith("+"):
        head = head.removesuffix("+")
        value = [*as_list(section.get(head)), *merge(None, as_list(value), head)]
    elif head in PLAIN_DICTS and rest:
        value = _copy(section.get(head)) | {
            rest: parse(value, name) if type(value) is str else value
        }
    elif head not in PLAIN_DICTS:
        value = merge(section.get(head), {rest: value} if rest else value, head)
    if INHERITED in section:
        section[INHERITED] = [other for other in section[INHERITED] if other != head]
    return section | {head: value}


def _merge_into_items(items: list[Any], update: Mapping[Any, Any], key: str) -> list[Any]:
    """An index picks one. Otherwise all change, or of callbacks the last, as in LightningCLI."""
    items = list(items)
    for name, value in update.items():
        head, _, rest = str(name).partition(".")
        places, change = range(len(items)), {name: value}
        if head.isdigit():
            places, change = places[int(head) : int(head) + 1], {rest: value} if rest else value
        elif key not in ("views", "rules"):
            places = places[-1:]
        if not places:
            raise BadValue(f"{key}.{name} changes nothing, as {key} has {len(items)} items")
        for place in places:
            items[place] = merge(items[place], change)
    return items


def as_list(value: Any) -> list[Any]:
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, list | tuple) else [value]
