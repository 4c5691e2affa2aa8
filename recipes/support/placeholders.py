"""The placeholder in a config for an object that was given in Python."""


def placeholder(given: object) -> str:
    return f"<{type(given).__module__}.{type(given).__qualname__} object>"


def is_placeholder(name: str) -> bool:
    return name.startswith("<") and name.endswith(" object>")
