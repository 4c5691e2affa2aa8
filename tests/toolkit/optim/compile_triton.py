"""Compile every kernel for one architecture, which needs no GPU, and describe the results."""

import json
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tests.optimizer_cases import KERNEL_CASES, parameters
from toolkit.optim.engine.backends import Kernel
from toolkit.optim.kernels.cuda import launch, sweep

TYPES = {"addresses": "*i64", "scalars": "*fp32", "chunks": "*i64", "firsts": "*i64"}
TYPES |= {"results": "*fp64", "partials": "*fp64", "tensors": "i32"}


def describe(kernel, constants):
    signature = {name: TYPES.get(name, "constexpr") for name in kernel.arg_names}
    built = triton.compile(
        ASTSource(kernel, signature, constants),
        target=GPUTarget("cuda", int(sys.argv[1]), 32),
        options={"num_warps": launch.WARPS},
    )
    return {
        "binary_bytes": len(built.asm["cubin"]),
        "wide_loads": len(re.findall(r"ld\.global\.v4\.b32", built.asm["ptx"])),
        "float64": len(
            re.findall(r"^\s+(?:add|mul|fma|div|sqrt|cvt)\S*\.f64", built.asm["ptx"], re.M)
        ),
        "atomics": "atom." in built.asm["ptx"],
    }


kernels = {"add_up": describe(sweep.add_up, {"BLOCK": launch.SUM_BLOCK})}
variants = [(case, "float32") for case in KERNEL_CASES]
variants += [(KERNEL_CASES[0], "bfloat16"), (KERNEL_CASES[-1], "float16")]
for case, dtype in variants:
    (param,) = parameters((2, 2), dtype=getattr(torch, dtype))
    optimizer = case([param])
    (group,) = optimizer.param_groups
    (scalars,) = optimizer._scalars(group, [param], [dict(optimizer._counters)])
    kind = (param.device, param.dtype, param.dtype, dtype != "float32")
    kernel = Kernel("cuda", optimizer._kernel(group), *kind)
    launcher = launch.Launcher(kernel, (4,), len(optimizer._buffers))
    for phase in ("measure", "apply"):
        if hasattr(launcher.rule, phase):
            constants = launcher.constants(len(scalars), phase == "measure")
            kernels[f"{case} {phase} {dtype}"] = describe(sweep.sweep, constants)
print(json.dumps(kernels))
