"""Check stored settings before a LightningCLI parser sees them.

That parser builds whatever a `class_path` names, imports any dotted name that could be a class or
a function, takes a text for more YAML, and reads a file whose name stands in place of a class.
"""

import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from os.path import isfile
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, get_args

import yaml
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from toolkit.errors import BadValue

_MAX_VALUES, _MAX_DEPTH = 100_000, 30
_ALWAYS_IMPORTABLE = ("toolkit.optim", "toolkit.callbacks", "torch.distributed.optim", "timm.optim")
_MODEL_CODE = (
    *("torch.nn.", "torch._C._nn", "torchvision.models", "torchvision.transforms"),
    *("timm.layers", "timm.models", "transformers.models", "toolkit.schedules", "toolkit.rules"),
)
_LEAVES_THE_FOLDER = re.compile(r"^[/\\~]|^\w:[/\\]|://|\.\.|^\w+::")
_NAMES_A_PLACE = re.compile(r"(?<!save_)(?<!sub_)dir$|(path|folder|file)$")


class Allowed(NamedTuple):
    """The classes that a setting may name: ones of these kinds that are imported already."""

    kinds: tuple[type, ...] = ()
    # If given, only from these, or from the user's own code. Others might reach a file or a host.
    packages: tuple[str, ...] | None = None

    def accepts(self, found: Any) -> bool:
        if not (isinstance(found, type) and issubclass(found, self.kinds)):
            return False
        return self.packages is None or found.__module__.startswith(self.packages) or is_own(found)

    def classes(self, name: str) -> list[Any]:
        """The imported classes that the parser could take a dotted or short name for."""
        module, _, last = name.rpartition(".")
        if not module:
            return [kind for kind in _with_subclasses(self.kinds) if kind.__name__ == name]
        if module in _ALWAYS_IMPORTABLE:
            import_module(module)
        return [getattr(sys.modules.get(module), last, None)]


NOTHING = Allowed()
_LAYERS = Allowed((nn.Module,), ("torch.nn.",))


def check_allowed(
    settings: Any, allowlist: Mapping[str, Allowed], source: str, advice: str
) -> None:
    """Raise an error if the settings name any class that `allowlist` lacks for their key."""
    _Checker(allowlist, source, advice).check(settings, "", NOTHING, 0)


def check_imported(value: Any, key: str, source: str, advice: str) -> None:
    """Check only the code that a user's own setting names, as it may hold any text."""
    _CodeChecker({}, source, advice).check(value, key, NOTHING, 0)


class _Checker:
    def __init__(self, allowlist: Mapping[str, Allowed], source: str, advice: str) -> None:
        self.allowlist, self.source, self.advice = allowlist, source, advice
        self.values = 0

    def reject(self, key: str, text: object, reason: str = "") -> NoReturn:
        raise BadValue(
            f"the setting {key} in {self.source} names {str(text)[:80]!r}{reason}, and stored "
            f"settings may not bring in code or other files: {self.advice}"
        )

    def check(self, value: Any, key: str, allowed: Allowed, depth: int) -> None:
        self.values += 1
        if self.values > _MAX_VALUES or depth > _MAX_DEPTH:
            limits = f"{_MAX_VALUES:,} values, {_MAX_DEPTH} deep"
            raise BadValue(f"the settings in {self.source} are past the limit of {limits}")
        if isinstance(value, dict):
            self.check_mapping(value, key, allowed, depth)
        elif isinstance(value, list | tuple | set):
            for item in value:
                self.check(item, key, allowed, depth + 1)
        elif isinstance(value, str):
            self.check_text(value, key, allowed, depth)

    def check_mapping(self, value: dict[Any, Any], key: str, allowed: Allowed, depth: int) -> None:
        owner = (
            self.named_class(value["class_path"], key, allowed) if "class_path" in value else None
        )
        own = owner is not None and is_own(owner)
        for name, item in _arguments(value):
            # These reach other settings.
            if "." in name or name == "__path__" or (name == "config" and not key):
                self.reject(key or name, name)
            if not (own and isinstance(item, str) and takes_text(owner, name)):
                inner = self.allowlist.get(name, _LAYERS if own else NOTHING)
                self.check(item, name, inner, depth + 1)

    def named_class(self, name: Any, key: str, allowed: Allowed) -> Any:
        found = allowed.classes(name) if isinstance(name, str) else []
        if not found or not all(map(allowed.accepts, found)):
            absent = allowed.kinds and found == [None]
            self.reject(key, name, ", which is not imported" if absent else "")
        return found[0]

    def check_text(self, text: str, key: str, allowed: Allowed, depth: int) -> None:
        # A bare word is read as a file only in place of a class or of a whole section.
        may_be_read = allowed.kinds or depth <= 1 or not text.isidentifier()
        is_file = may_be_read and isfile(text)  # noqa: PTH113  (Path's raises on a long text)
        if is_file or _LEAVES_THE_FOLDER.search(text) or _NAMES_A_PLACE.search(key):
            self.reject(key, text)
        if _is_importable(text) or (text.isidentifier() and allowed.classes(text)):
            self.named_class(text, key, allowed)
        self.check_as_yaml(text, key, allowed, depth)

    def check_as_yaml(self, text: str, key: str, allowed: Allowed, depth: int) -> None:
        parsed = None
        with suppress(yaml.YAMLError, ValueError, RecursionError):
            parsed = yaml.safe_load(text)
        if isinstance(parsed, dict | list | str) and parsed != text:
            self.check(parsed, key, allowed, depth + 1)


class _CodeChecker(_Checker):
    """Allows parts of a model or of its training that are imported already."""

    def check_mapping(self, value: dict[Any, Any], key: str, allowed: Allowed, depth: int) -> None:
        owner = None
        if isinstance(name := value.get("class_path"), str) and "." in name:
            owner = self.named_class(name, key, allowed)
        for inner, item in _arguments(value):
            if not (isinstance(item, str) and takes_text(owner, inner)):
                self.check(item, key, allowed, depth + 1)

    def named_class(self, name: Any, key: str, allowed: Allowed) -> Any:
        found = _imported(name)
        if found is None:
            self.reject(key, name, ", which is not imported")
        if callable(found) and not _is_part_of_a_model(found):
            self.reject(key, name)
        return found

    def check_text(self, text: str, key: str, allowed: Allowed, depth: int) -> None:
        if _is_importable(text) and _leads_to_code(text):
            self.named_class(text, key, allowed)
        self.check_as_yaml(text, key, allowed, depth)


def _imported(name: str) -> Any:
    """The imported object that a dotted name stands for, which may be a class's method."""
    parent, _, last = name.rpartition(".")
    holder = sys.modules.get(parent) or (parent and _imported(parent))
    return getattr(holder, last, None) if holder else None


def _leads_to_code(text: str) -> bool:
    """Whether a dotted text names code, unlike `train.txt` beside the running `train.py`."""
    top, *rest = text.split(".")
    if len(rest) > 1:
        return True
    if top in sys.modules:
        return _imported(text) is not None
    return getattr(find_spec(top), "origin", None) is not None


def _is_part_of_a_model(found: Any) -> bool:
    if isinstance(found, type) and issubclass(found, (nn.Module, Optimizer, LRScheduler)):
        return True
    module = getattr(found, "__module__", None) or "builtins"
    return module.startswith(_MODEL_CODE) or (module != "builtins" and is_own(found))


def _arguments(spec: dict[Any, Any]) -> Iterator[tuple[str, Any]]:
    for name, item in spec.items():
        if name in ("init_args", "dict_kwargs") and isinstance(item, dict):
            # A class_path in here is checked as text in a place that allows no class.
            yield from ((str(inner), value) for inner, value in item.items())
        elif name != "class_path":
            yield str(name), item


def _is_importable(text: str) -> bool:
    top, *rest = parts = text.split(".")
    dotted = bool(rest) and all(part.isidentifier() for part in parts)
    return dotted and (top in sys.modules or find_spec(top) is not None)


def _with_subclasses(kinds: tuple[type, ...]) -> Iterator[type]:
    for kind in kinds:
        yield kind
        yield from _with_subclasses(tuple(type.__subclasses__(kind)))


def is_own(kind: type) -> bool:
    """Whether a class is from the user's script or project, and not from an installed library."""
    package = kind.__module__.partition(".")[0]
    file = Path(getattr(sys.modules.get(kind.__module__), "__file__", None) or "")
    installed = {"site-packages", "dist-packages"} & set(file.parts)
    return not installed and package not in {"toolkit", "recipes", *sys.stdlib_module_names}


def takes_text(kind: Any, name: str) -> bool:
    """Whether the class itself declares the argument as text, which the parser leaves alone."""
    constructor = vars(kind).get("__init__") if kind else None
    declared = getattr(constructor, "__annotations__", {}).get(name)
    members = set(get_args(declared) or [declared]) - {type(None)}
    return members <= {str, Path, "str", "str | None"}
