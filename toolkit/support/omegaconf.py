"""Settings that come through OmegaConf, as Hydra's do. It is never imported for them."""

import sys
from dataclasses import fields
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type)


def open_to_omegaconf(kind: Class) -> Class:
    """Make a dataclass acceptable to OmegaConf, which rejects types such as unions of classes.

    It reads the class's annotations. Other tools read the constructor's, which stay.
    """
    kind.__annotations__ = {field.name: Any for field in fields(kind)}
    return kind


def type_of(value: Any) -> type:
    """The type of `unpacked(value)`, found without resolving anything."""
    omegaconf = _owner(value)
    return (omegaconf.OmegaConf.get_type(value) or type(None)) if omegaconf else type(value)


def unpacked(value: Any) -> Any:
    """OmegaConf's containers as lists, dicts and the dataclasses that they stand for."""
    omegaconf = _owner(value)
    return omegaconf.OmegaConf.to_object(value) if omegaconf else value


def _owner(value: Any) -> Any:
    omegaconf = sys.modules.get("omegaconf")
    return omegaconf if omegaconf and isinstance(value, omegaconf.Container) else None
