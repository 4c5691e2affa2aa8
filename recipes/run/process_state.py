"""What a run changes for its whole process, which the next one there must not inherit."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_VARIABLES = ("PL_GLOBAL_SEED", "PL_SEED_WORKERS", "CUBLAS_WORKSPACE_CONFIG")


def _is_no_advertisement(record: logging.LogRecord) -> bool:
    return "Tip: " not in str(record.msg)


@contextmanager
def left_as_found() -> Iterator[None]:
    variables = {name: os.environ.get(name) for name in _VARIABLES}
    deterministic, warn_only = _determinism()
    benchmark, on_ctrl_c = torch.backends.cudnn.benchmark, signal.getsignal(signal.SIGINT)
    lightning_log = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    lightning_log.addFilter(_is_no_advertisement)
    try:
        yield
    except SystemExit as stop:
        # Lightning answers Ctrl-C with an exit, and ignores the next one.
        if isinstance(stop.__context__, KeyboardInterrupt):
            raise stop.__context__ from None
        raise
    finally:
        lightning_log.removeFilter(_is_no_advertisement)
        if on_ctrl_c is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, on_ctrl_c)
        torch.backends.cudnn.benchmark = benchmark
        if (deterministic, warn_only) != _determinism():
            torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)
        for name, value in variables.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})


def _determinism() -> tuple[bool, bool]:
    enabled = torch.are_deterministic_algorithms_enabled()
    return enabled, torch.is_deterministic_algorithms_warn_only_enabled()
