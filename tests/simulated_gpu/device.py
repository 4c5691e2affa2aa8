"""A second device without a GPU: its tensors say that they are on `gpu`, and compute on the CPU.

Mixing it with the CPU raises, as on CUDA, and `events` lists the launches, uploads and syncs.
These are dispatched operations, so near to what CUDA would count. It knows nothing of NCCL, pinned
memory, autocast's casts or time.

Importing this registers torch's PrivateUse1 backend for good: use it through the `gpu` fixture,
which gives it a process of its own.
"""

import sys
from pathlib import Path
from typing import NamedTuple

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy, StrategyRegistry
from torch.optim.optimizer import _foreach_supported_types as optimizers_foreach_types
from torch.utils import _foreach_utils, backend_registration
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.processes import ROOT


class _Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    # It draws from the CPU's generator.
    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        pass


backend_registration._setup_privateuseone_for_python_backend("gpu", _Backend())
torch._C._set_only_lift_cpu_tensors(True)  # or torch.tensor(..., device=) bypasses the mode
torch.autograd.set_multithreading_enabled(False)
_no_autocast = torch.library.Library("_", "IMPL")
_no_autocast.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")

GPU, CPU = torch.device("gpu", 0), torch.device("cpu")
_OURS = tuple(f"{ROOT / package}/" for package in ("toolkit", "recipes"))
_MAY_MIX = {"copy_", "index", "index_put", "index_put_", "_index_put_impl_"}
_WAITS = {"_local_scalar_dense", "nonzero", "masked_select", "bincount", "equal", "_unique2"}
_FREE = {"_unsafe_view", "is_same_size", "new_empty", "new_empty_strided"}
_FREE |= {"empty", "empty_like", "empty_strided"}


class OnGPU(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        self = torch.Tensor._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=GPU
        )
        self.host = host
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return SimulatedGPU().__torch_dispatch__(func, types, args, kwargs)

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"OnGPU({self.host})"

    def __reduce_ex__(self, protocol):
        return self.host.__reduce_ex__(protocol)


# As for CUDA's tensors, torch's optimizers and clipping take their multi-tensor paths.
optimizers_foreach_types.append(OnGPU)
_foreach_utils._foreach_supported_types.append(OnGPU)


class Event(NamedTuple):
    kind: str  # launch, upload or wait
    operation: str
    file: str | None  # the innermost of ours on the stack


class SimulatedGPU(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.events = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        source = any(isinstance(t, OnGPU) for t in tensors)
        target = kwargs["device"].type == "gpu" if kwargs.get("device") else source
        if not (source or target):
            return func(*args, **kwargs)
        mixed = [t for t in tensors if not isinstance(t, OnGPU) and t.ndim]
        if source and mixed and name not in _MAY_MIX:
            raise RuntimeError(f"{func} mixes the GPU with a CPU tensor {tuple(mixed[0].shape)}")

        masks = name.startswith("index") and any(t.dtype == torch.bool for t in tensors[1:])
        downloads = not target or (name == "copy_" and not isinstance(args[0], OnGPU))
        if name in _WAITS or masks or downloads:
            self._note("wait", name)
        elif mixed or (tensors and not source):
            self._note("upload", name)
        elif name.startswith("_foreach") and not _is_one_launch(name, args):
            self._note("launch", f"{name}, slow path", len(args[0]))
        elif not func.is_view and name not in _FREE and torch.Tag.inplace_view not in func.tags:
            self._note("launch", name)

        host_args, host_kwargs = tree_map_only(OnGPU, lambda t: t.host, (args, kwargs))
        if "overrideable" in name:  # other devices' convolutions
            func = getattr(torch.ops.aten, name.removesuffix("_overrideable")).default
            if "backward" in name:
                host_args = (*host_args[:3], None, *host_args[3:])
        if host_kwargs.get("device"):
            host_kwargs["device"] = CPU
        result = func(*host_args, **host_kwargs)
        if result is None or not target:
            return result
        if name == "copy_":
            return args[0]
        wrapped = tree_map_only(torch.Tensor, OnGPU, result)
        return return_and_correct_aliasing(func, args, kwargs, wrapped)

    def _note(self, kind, operation, count=1):
        frame = sys._getframe()
        while frame and not frame.f_code.co_filename.startswith(_OURS):
            frame = frame.f_back
        file = frame and Path(frame.f_code.co_filename).relative_to(ROOT).as_posix()
        self.events += [Event(kind, operation, file)] * count


def _is_one_launch(name, args):
    """The conditions of CUDA's multi-tensor path, from ATen's ForeachUtils.h."""
    lists = [a for a in args if isinstance(a, list | tuple) and isinstance(a[0], torch.Tensor)]
    dtypes = [{tensor.dtype for tensor in tensors} for tensors in lists]
    # A copy may go from one dtype to another.
    one_dtype = max(map(len, dtypes)) == 1 and (
        name == "_foreach_copy_" or dtypes[1:] == dtypes[:-1]
    )
    return one_dtype and all(len(set(map(_layout, row))) == 1 for row in zip(*lists, strict=True))


def _layout(tensor):
    return tensor.shape, *(s for n, s in zip(tensor.shape, tensor.stride(), strict=True) if n != 1)


class SimulatedGPUAccelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


class SimulatedGPUStrategy(SingleDeviceStrategy):
    """`Trainer(strategy="gpu")`, whichever accelerator is named beside it."""

    def __init__(self):
        super().__init__(GPU)

    def setup_environment(self):
        self.accelerator = SimulatedGPUAccelerator()
        super().setup_environment()


StrategyRegistry.register("gpu", SimulatedGPUStrategy)
