"""Tell a bug, which keeps its traceback, from a wrong setting, a full disk or a dead process."""

import errno
import io
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from recipes.support.summary import printable
from toolkit.errors import OUT_OF_MEMORY, BadValue, MissingPackage, Refusal

_LIBRARIES = ("lightning.", "torch.", "timm.")
# torch has no types for these: a dead worker; a dead rank in gloo, in NCCL or in the store.
_LOST_WORKER = re.compile(r"DataLoader worker \(pid")
_LOST_RANK = re.compile(r"gloo.*(by peer|Broken pipe)|remote process exited|^DistNetworkError")
_MEMORY_ADVICE = re.compile(rf"\w[\w ]* {OUT_OF_MEMORY}\. ")
_NOT_DETERMINISTIC = re.compile(r"([^:\s][^:\n]*) does not have a deterministic implementation")
_SPAWNED_REFUSAL = re.compile(r"^(?:toolkit|recipes)\.[\w.]+: (.*)\Z", re.MULTILINE | re.DOTALL)


@contextmanager
def as_bad_setting(kind: type) -> Iterator[None]:
    """Report a value that a library's constructor rejects as a wrong setting."""
    try:
        yield
    except Exception as error:
        if kind.__module__.startswith(_LIBRARIES) and not isinstance(error, Refusal):
            if isinstance(error, ModuleNotFoundError):
                raise MissingPackage(f"{kind.__name__}: {error}") from error
            if isinstance(error, ValueError) or type(error).__name__ == "MisconfigurationException":
                raise BadValue(f"{kind.__name__}: {error}") from error
        raise


def one_line(error: BaseException) -> str | None:
    """The message of an error of ours or of the system's. A bug has none."""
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
    if isinstance(error, Refusal):  # from a loader's worker, it comes below a traceback
        last = text.splitlines()[-1].partition(": ")[2] if "Original Traceback" in text else text
        return " ".join(last.split())
    # Our own missing files are a Refusal, so any other is a bug in the user's code.
    if isinstance(error, OSError) and error.errno not in (None, errno.ENOENT):
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return None


@contextmanager
def errors_in_one_line() -> Iterator[None]:
    """End a command with status 2 and a line for a user's mistake. Warnings get a line too."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a class's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    usual, warnings.formatwarning = warnings.formatwarning, _format_warning
    try:
        yield
    except KeyboardInterrupt:
        raise SystemExit(1) from None
    except Exception as error:
        message = one_line(error)
        if message is None or os.environ.get("LAYERWISE_TRACEBACK"):
            raise
        print(f"layerwise: error: {printable(message)}", file=sys.stderr)
        raise SystemExit(2) from None
    finally:
        warnings.formatwarning = usual


def _format_warning(message: Warning | str, *_: Any, **__: Any) -> str:
    lines = map(printable, f"layerwise: warning: {message}".split("\n"))
    return "\n".join([*lines, ""])


def lost_process(error: BaseException) -> str | None:
    """Say which process died, if that is what `error` comes from."""
    text = f"{type(error).__name__}: {error}" if isinstance(error, RuntimeError) else ""
    if _LOST_WORKER.search(text):
        return "a data worker died, perhaps for lack of memory or /dev/shm: lower data.num_workers"
    return "another process of this run died" if _LOST_RANK.search(text) else None
