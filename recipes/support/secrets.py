"""Keep passwords and keys out of the settings in checkpoints, exports and reports."""

import re
from typing import Any

WITHHELD = "<withheld>"
# For NAME=VALUE. A short `token` may be one of a transformer's, such as "cls".
_SECRET = re.compile(r"(secret|password|(api|access|auth|hf)_?(key|token))=|^token=.{12}", re.I)
_SIGNED_ADDRESS = re.compile(r"://[^/]*@|://.*\?")
# Classes whose arguments we know to hold no secret.
_KNOWN = re.compile(
    r"(toolkit|recipes)\.|lightning\.\w+\.(?!loggers\.)|lightning\..*\.(CSV|TensorBoard)Logger$"
)


def without_secrets(settings: Any, marks: bool = True, section: str = "") -> Any:
    """A copy with WITHHELD for each text that may be secret, or without `marks` with no such key.

    That is any text given to an unknown class under `trainer`, such as a logger or a callback, a
    text under a name such as `api_key`, and an address with a password or a query.
    """
    if type(settings) is list:
        return [without_secrets(item, marks, section) for item in settings]
    if type(settings) is not dict:
        is_text = isinstance(settings, str) and settings
        is_secret = is_text and (section == WITHHELD or _SIGNED_ADDRESS.search(settings))
        return WITHHELD if is_secret else settings
    if section == "trainer" and not _KNOWN.match(settings.get("class_path", "toolkit.")):
        section = WITHHELD
    kept = {}
    for key, value in settings.items():
        is_named_so = isinstance(value, str) and _SECRET.search(f"{key}={value}")
        inner = WITHHELD if is_named_so else section or str(key)
        kept[key] = value if key == "class_path" else without_secrets(value, marks, inner)
    return {key: value for key, value in kept.items() if marks or value is not WITHHELD}
