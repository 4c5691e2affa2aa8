"""Let the ranks agree without a collective, which would hang unless all of them came."""

from contextlib import suppress
from datetime import timedelta
from weakref import WeakKeyDictionary

import torch.distributed as dist

TIMEOUT = timedelta(seconds=60)

_answers: WeakKeyDictionary[object, dict[str, bool]] = WeakKeyDictionary()


def true_on_all_ranks(question: str, answer: bool) -> bool:
    """Whether a value is true on all ranks. One that does not answer in time counts as false."""
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return answer
    world = dist.group.WORLD
    assert world is not None
    known = _answers.setdefault(world, {})
    if question not in known:
        store = dist.PrefixStore(f"layerwise/{question}", world.get_group_store())
        known[question] = _vote(store, answer)
    return known[question] and answer


def _vote(store: dist.Store, answer: bool) -> bool:
    is_unanimous = answer and store.add("in favour", 1) == dist.get_world_size()
    if answer and not is_unanimous:
        with suppress(RuntimeError):  # the time-out
            store.wait(["result"], TIMEOUT)
    # Only the first result is stored, and every rank gets that one back.
    return store.compare_set("result", "", str(is_unanimous)) == b"True"
