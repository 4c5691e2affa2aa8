"""Look at nested settings by their dotted keys. This imports nothing that they name."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

Settings = dict[str, Any]

# Another class keeps those of the earlier arguments that it takes. Elsewhere it replaces them.
CLASS_SETTINGS = ("model", "data", "optimizer", "wrapper", "schedule", "weight_decay_schedule")
# Values, and not sections: a new one replaces.
PLAIN_DICTS = ("backbone_args", "teacher_backbone_args", "options")


def _joined(prefix: str, name: object) -> str:
    return f"{prefix}.{name}".replace(".init_args", "").lstrip(".")


def last_name(key: str) -> str:
    return key.rpartition(".")[2].removesuffix("+")


def leaves(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value that replaces an earlier one as a whole, with its dotted key."""
    for name, value in settings.items():
        key = _joined(prefix, name)
        is_class_setting = last_name(key) in CLASS_SETTINGS
        is_section = isinstance(value, Mapping) and last_name(key) not in PLAIN_DICTS
        if key.endswith("+"):
            yield key, value
        elif is_class_setting and isinstance(value, str):
            yield f"{key}.class_path", value
        elif is_section and (is_class_setting or "class_path" not in value):
            yield from leaves(value, key)
        else:
            yield key, value


def without(settings: Mapping[str, Any], keys: Collection[str], prefix: str = "") -> Settings:
    """A copy of the settings that lacks these keys."""
    return {
        name: without(value, keys, key) if isinstance(value, Mapping) else value
        for name, value in settings.items()
        if (key := _joined(prefix, name)) not in keys
    }


def arguments_of(section: Any) -> Any:
    """The arguments in a section, whether or not it names their class."""
    return (section or {}).get("init_args", section or {})


def as_list(value: Any) -> list[Any]:
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, list | tuple) else [value]
