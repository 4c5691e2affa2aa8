"""Libraries that only some users need."""

from importlib import import_module
from typing import Any

from toolkit.errors import MissingPackage


def optional(module: str, extra: str, user: str) -> Any:
    """The module, or an error that says how to install it for `user`."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise MissingPackage(
            f"{user} needs the package {module}: pip install 'layerwise[{extra}]'"
        ) from None
