"""Tell a bug, which keeps its traceback, from a wrong setting, a full disk or a dead process."""

import errno
import re
import sys
import traceback

from toolkit.errors import OUT_OF_MEMORY, BadValue, MissingPackage, Refusal

_LOST_WORKER = re.compile(r"DataLoader worker \(pid")
# From gloo, from NCCL, and from the store where the ranks meet.
_LOST_RANK = re.compile(r"gloo.*(by peer|Broken pipe)|remote process exited|^DistNetworkError")
_MEMORY_ADVICE = re.compile(rf"\w[\w ]* {OUT_OF_MEMORY}\. ")
_NOT_DETERMINISTIC = re.compile(r"([^:\s][^:\n]*) does not have a deterministic implementation")
_KNOWN = {"recipes", "toolkit", "lightning", "lightning_utilities", "jsonargparse"}
_KNOWN |= {"torch", "timm", "filelock", "fsspec"}
_SPAWNED_REFUSAL = re.compile(r"^(?:toolkit|recipes)\.[\w.]+: (.*)\Z", re.MULTILINE | re.DOTALL)


def _packages(error: BaseException) -> list[str]:
    """Those that it has come up through, but for Python's own, ending where it was raised."""
    frames = traceback.walk_tb(error.__traceback__)
    names = (frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames)
    return [name for name in names if name not in sys.stdlib_module_names]


def as_refusal(error: BaseException, *libraries: str, about: str = "") -> Refusal | None:
    """Ours, if one of these libraries has refused a setting, and no user's code is involved."""
    packages = _packages(error) or [""]
    if isinstance(error, Refusal) or packages[-1] not in libraries or set(packages) - _KNOWN:
        return None
    if isinstance(error, ModuleNotFoundError):
        return MissingPackage(f"{about}{error}")
    refused = isinstance(error, ValueError) or type(error).__name__ == "MisconfigurationException"
    return BadValue(f"{about}{error}") if refused else None


def one_line(error: BaseException) -> str | None:
    """The message of a refusal of ours or of the system's. A bug has none."""
    text = str(error).strip()
    for line in [*getattr(error, "__notes__", ()), *text.splitlines()]:  # the latter if spawned
        if _MEMORY_ADVICE.match(line):
            return line
    if found := _NOT_DETERMINISTIC.search(text):
        return (
            f"trainer.deterministic is true, but torch's {found[1]} is not deterministic on this "
            "device. Set it to warn, which keeps the other operations deterministic"
        )
    if type(error).__name__ == "ProcessRaisedException":  # under ddp_spawn, as text
        found = _SPAWNED_REFUSAL.search(text)
        return found and " ".join(found[1].split())
    if isinstance(error, Refusal) and "Original Traceback" in text:  # from a loader's worker
        return text.splitlines()[-1].partition(": ")[2]
    if isinstance(error, OSError) and error.errno and not isinstance(error, Refusal):
        disk_is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        if disk_is_full or set(_packages(error)) <= _KNOWN:
            return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return " ".join(text.split()) if isinstance(error, Refusal) else None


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
