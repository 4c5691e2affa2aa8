"""The process-wide state that a run changes, and puts back afterwards."""

import logging
import os
import re
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_VARIABLES = ("PL_GLOBAL_SEED", "PL_SEED_WORKERS", "CUBLAS_WORKSPACE_CONFIG")
# Lightning's tips, and its notes on devices, seeds and restoring, which our summary replaces.
_CHATTER = re.compile(r"lightning.(fabric|pytorch.(trainer|loops|accelerators|strategies))\b")
_LOGGERS = [f"lightning.fabric.utilities.{name}" for name in ("rank_zero", "seed", "distributed")]
_LOGGERS += [
    f"lightning.pytorch.{name}"
    for name in ("utilities.rank_zero", "accelerators.cuda", "trainer.connectors.signal_connector")
]
_ENDING_RANKS = "torch.multiprocessing.spawn"  # lists those that it ends after one has failed
_NEEDLESS_WARNINGS = (
    ".*does not have many workers",  # images in memory need none
    ".*in eval mode at",  # as a frozen backbone is meant to be
    "Using DistributedSampler",  # no image that it repeats is scored
    "The AccumulateGrad node's stream",  # as Lightning wraps a model for DDP on a side stream
    "You defined a `validation_step` but have no",  # your own data need not have any
    ".*is smaller than the logging interval",
    ".*LeafSpec|.*all_gather.* is deprecated",  # Lightning's own use of torch
)


def _is_of_use(record: logging.LogRecord) -> bool:
    if record.name == _ENDING_RANKS:
        return False
    return record.levelno > logging.INFO or not _CHATTER.search(record.pathname)


def ignore_needless_warnings() -> None:
    warnings.filterwarnings("ignore", "|".join(_NEEDLESS_WARNINGS))


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Leave out what the user cannot act on."""
    for name in (*_LOGGERS, _ENDING_RANKS):
        logging.getLogger(name).addFilter(_is_of_use)
    try:
        with warnings.catch_warnings():
            ignore_needless_warnings()
            yield
    finally:
        for name in (*_LOGGERS, _ENDING_RANKS):
            logging.getLogger(name).removeFilter(_is_of_use)


@contextmanager
def variables_restored(*names: str) -> Iterator[None]:
    variables = {name: os.environ.get(name) for name in names}
    try:
        yield
    finally:
        for name, value in variables.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})


@contextmanager
def left_as_found() -> Iterator[None]:
    deterministic, warn_only = _determinism()
    benchmark, on_ctrl_c = torch.backends.cudnn.benchmark, signal.getsignal(signal.SIGINT)
    try:
        with variables_restored(*_VARIABLES):
            yield
    except SystemExit as stop:
        # Lightning answers Ctrl-C with an exit, and ignores the next one.
        if isinstance(stop.__context__, KeyboardInterrupt):
            raise stop.__context__ from None
        raise
    finally:
        if on_ctrl_c is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, on_ctrl_c)
        torch.backends.cudnn.benchmark = benchmark
        if (deterministic, warn_only) != _determinism():
            torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)


def _determinism() -> tuple[bool, bool]:
    enabled = torch.are_deterministic_algorithms_enabled()
    return enabled, torch.is_deterministic_algorithms_warn_only_enabled()
