"""The traits that an optimizer declares, so that other code names no class or setting."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Original:
    """An optimizer of another library, from whose saved state ours can go on.

    Args:
        marks: Group settings or state keys that, together, tell it from others.
        implies: Our settings under which the state means the same.
        renamed: Our names for its settings.
        when: Values that its settings must have.
        adapts_what_it_decays: It gives a trust ratio to groups with decay or `always_adapt` only.
    """

    marks: tuple[str, ...]
    implies: Mapping[str, Any] = field(default_factory=dict)
    renamed: Mapping[str, str] = field(default_factory=dict)
    when: Mapping[str, Any] = field(default_factory=dict)
    adapts_what_it_decays: bool = False


@dataclass(frozen=True, kw_only=True)
class Traits:
    """The properties that an optimizer declares as its `traits`.

    Args:
        adapts: The optimizer scales each tensor's step, where the group's `adapt` key is true.
        whole_tensors: The step needs sums over whole tensors, which FSDP1 and DeepSpeed lack.
        fixed: Settings that decide what the state holds, so that a resume may not change them.
        group_options: Settings that a group may have, and the constructor has not.
        settings: The settings kept outside the groups. A resume reports changes to them.
        exclusion: Whether the user has told it to exclude biases and norms by itself, or not to.
        originals: The first whose marks a state dict has is taken to have written it.
    """

    adapts: bool = False
    whole_tensors: bool = False
    fixed: tuple[str, ...] = ()
    group_options: tuple[str, ...] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    exclusion: bool | None = None
    originals: tuple[Original, ...] = ()
