"""Read settings from YAML, with an error for what a YAML loader would get wrong or choke on."""

import re
from importlib import import_module
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import get_loader

from recipes.support.limits import MAX_CONFIG_BYTES, MAX_CONFIG_VALUES
from toolkit.errors import BadValue
from toolkit.migrate import FORMAT

HEADER_START = "# layerwise format "  # of a config that `fit` writes
HEADER = f"{HEADER_START}{FORMAT}\n"
OBJECTS = "# Given as objects in Python: "  # starts the last line of such a config, if any were


def read_text(path: Path | str) -> str:
    """The text of a config in a file, or at an address that fsspec opens."""
    with path.open("rb") if isinstance(path, Path) else import_module("fsspec").open(path) as file:
        content = file.read(MAX_CONFIG_BYTES + 1)
    if len(content) > MAX_CONFIG_BYTES:
        raise BadValue(f"{path} is past the limit of {MAX_CONFIG_BYTES:,} bytes for a config")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadValue(f"{path} is not valid YAML in UTF-8: {error}") from error


def read_config(path: Path) -> dict[str, Any]:
    return parse_config(read_text(path), str(path))


def config_text(settings: dict[str, Any]) -> str:
    """A run's settings as `config.yaml` holds them."""
    return HEADER + yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)


def objects_in(text: str) -> list[str]:
    """The keys of the settings that a run's config could not hold."""
    _, found, keys = text.rpartition(f"\n{OBJECTS}")
    return keys.strip().split(", ") if found else []


def parse_config(text: str, source: str) -> dict[str, Any]:
    config = parse(text, source)
    if not isinstance(config, dict):
        raise BadValue(f"{source} holds no settings")
    return config


def parse(text: str, source: str) -> Any:
    try:
        _check_nodes(yaml.compose(text, yaml.SafeLoader), source)
        return get_loader("yaml")(text)
    except (yaml.YAMLError, RecursionError) as error:
        raise BadValue(f"{source} is not valid YAML: {error}") from error


def _check_nodes(root: yaml.Node | None, source: str) -> None:
    """Refuse too many values, counting each use of an alias, and any key that comes twice."""
    waiting, count = [root], 0
    while waiting:
        node, count = waiting.pop(), count + 1
        if count > MAX_CONFIG_VALUES:
            raise BadValue(f"{source} is past the limit of {MAX_CONFIG_VALUES:,} values")
        if isinstance(node, yaml.ScalarNode) and re.search("[\ud800-\udfff]", node.value):
            raise BadValue(f"{source} cannot hold {node.value!a}, which is not UTF-8: rename it")
        if isinstance(node, yaml.SequenceNode):
            waiting += node.value
        elif isinstance(node, yaml.MappingNode):
            _check_keys_differ([key for key, _ in node.value], source)
            waiting += [value for _, value in node.value]


def _check_keys_differ(keys: list[yaml.Node], source: str) -> None:
    lines: dict[str, int] = {}
    for key in keys:
        if not isinstance(key, yaml.ScalarNode) or key.value == "<<":
            continue
        if key.value in lines:
            raise BadValue(
                f"{source} has the key {key.value} twice, on lines {lines[key.value]} and "
                f"{key.start_mark.line + 1}, and the second would replace the first: join them"
            )
        lines[key.value] = key.start_mark.line + 1
