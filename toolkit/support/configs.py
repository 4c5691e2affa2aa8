"""Settings that come through OmegaConf, as Hydra's do. It is never imported for them."""

import sys
from dataclasses import fields
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type)


def open_to_omegaconf(kind: Class) -> Class:
    """OmegaConf takes apart any dataclass in a list, and refuses types such as unions of classes.

    It reads the class's annotations. Other tools read the constructor's, which stay.
    """
    kind.__annotations__ = {field.name: Any for field in fields(kind)}
    return kind


def is_raw_config(value: Any) -> bool:
    """A container that stands for no object, and may hold values that cannot be resolved."""
    omegaconf = sys.modules.get("omegaconf")
    if not (omegaconf and isinstance(value, omegaconf.Container)):
        return False
    return omegaconf.OmegaConf.get_type(value) in (dict, list, None)


def unpacked(value: Any) -> Any:
    """OmegaConf's containers as lists, dicts and the dataclasses that they stand for."""
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf and isinstance(value, omegaconf.Container):
        return omegaconf.OmegaConf.to_object(value)
    return value
