"""Put a function in front of one object's method for a while. Its class stays as it is."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def shadowed(owner: object, name: str, function: Callable[..., Any]) -> Iterator[None]:
    attributes = vars(owner)
    earlier = {name: attributes[name]} if name in attributes else {}
    attributes[name] = function
    try:
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(earlier)


def do_nothing(*_: object, **__: object) -> None:
    pass
