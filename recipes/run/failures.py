"""Tell the death of one of a run's processes from a bug."""

import re
import traceback

_LOST_WORKER = re.compile(r"DataLoader worker \(pid")
# From gloo, from NCCL, and from the store where the ranks meet.
_LOST_RANK = re.compile(r"gloo.*(by peer|Broken pipe)|remote process exited|^DistNetworkError")


def lost_process(error: BaseException) -> str | None:
    """What died or could not start, if that is what `error` comes from."""
    text = f"{type(error).__name__}: {error}" if isinstance(error, RuntimeError) else ""
    if _LOST_WORKER.search(text):
        return "a data worker died, perhaps for lack of memory or /dev/shm: lower data.num_workers"
    if _LOST_RANK.search(text):
        return "another process of this run died"
    frames = traceback.extract_tb(error.__traceback__)
    if isinstance(error, OSError) and frames and frames[-1].filename.endswith("synchronize.py"):
        return "data workers cannot start, as shared memory (/dev/shm) is full: enlarge it"
    return None
