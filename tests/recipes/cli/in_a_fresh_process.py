"""Prints what importing us, and then `fit`, have changed in torch, Lightning and the allocator."""

import ctypes
import gc
import os
import signal
import sys
import warnings
from functools import partial

import lightning.pytorch.cli  # noqa: F401
import timm.optim  # noqa: F401
import torch
import torch._dynamo  # it patches torch's optimizers, as any first step would have it do
import torchvision  # noqa: F401


class MallocInfo(ctypes.Structure):
    _fields_ = [(f"field_{number}", ctypes.c_size_t) for number in range(10)]


def maps_large_blocks():
    """By default glibc maps a block of this size until one as large has been freed, or for good."""
    libc = ctypes.CDLL(None)
    libc.mallinfo2.restype, libc.malloc.restype = MallocInfo, ctypes.c_void_p
    before = libc.mallinfo2().field_3  # the number of mapped blocks
    libc.malloc(31 << 20)
    return libc.mallinfo2().field_3 > before


def state():
    found = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in ("torch", "lightning", "timm"):
            for key, value in list(vars(module).items()):
                members = vars(value) if type(value) is type else {"": value}
                found |= {f"{name}.{key}.{m}": v for m, v in members.items() if is_code(v)}
    return found | {
        "signals": [signal.getsignal(one) for one in (signal.SIGTERM, signal.SIGINT)],
        "environment": {k: v for k, v in os.environ.items() if k.startswith(("PL_", "CUBLAS"))},
        "warnings": warnings.formatwarning,
        "gc": (gc.isenabled(), gc.get_freeze_count()),
        "cudnn": torch.backends.cudnn.benchmark,
        "threads": torch.get_num_threads(),
        "malloc": maps_large_blocks(),
    }


def is_code(value):
    return type(value) in (type(is_code), type, partial, classmethod, staticmethod, property)


def print_changes():
    now = state()
    print("Changed:", [key for key, value in before.items() if now.get(key) != value])


before = state()
from recipes.fit import fit  # noqa: E402
from toolkit import Rule, param_groups  # noqa: E402

param_groups(torch.nn.Linear(2, 2), [Rule("weight", lr_scale=0.5)], lr=1.0)
print_changes()
trainer = {"max_steps": 1, "enable_progress_bar": False}
fit("quickstart", data={"root": sys.argv[1], "batch_size": 8}, trainer=trainer)
print_changes()
