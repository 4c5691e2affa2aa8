"""Settings that differ from a checkpoint's: logged, or an error if its state depends on them."""

from collections.abc import Container, Mapping
from typing import Any

from lightning.pytorch.utilities import rank_zero_info

from toolkit.errors import BadValue

START_ANEW = "Start from its weights with load_from_checkpoint"


class Changes:
    """Collects the changed settings, with a line for each however many groups it concerns."""

    def __init__(self) -> None:
        self._groups: dict[tuple[str, str, str], list[str]] = {}

    def note(
        self,
        group: Mapping[str, Any],
        then: Mapping[str, Any],
        now: Mapping[str, Any],
        fixed: Container[str],
    ) -> list[str]:
        """Note the settings that differ, and return their keys."""
        changed = [key for key in {**then, **now} if then.get(key) != now.get(key)]
        for key in changed:
            if key in fixed:
                raise BadValue(
                    f"cannot resume with {key} {now.get(key)}: the checkpoint holds the state of "
                    f"{key} {then.get(key)}. {START_ANEW}"
                )
            change = (key, str(then.get(key)), str(now.get(key)))
            self._groups.setdefault(change, []).append(group["name"])
        return changed

    def log(self) -> None:
        for (key, old, new), names in self._groups.items():
            rank_zero_info(f"Changed {key} of {', '.join(dict.fromkeys(names))}: {old} -> {new}")
