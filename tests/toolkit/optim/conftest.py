from typing import NamedTuple

import pytest
import torch

from toolkit.optim.engine import backends


class Engine(NamedTuple):
    name: str
    backend: str
    device: str


@pytest.fixture(
    params=[
        "foreach",
        "numba",
        pytest.param("triton", marks=pytest.mark.slow),
        *["foreach-cuda"] * torch.cuda.is_available(),
    ]
)
def engine(request, monkeypatch):
    """Each way to take a step. With no GPU, Triton's interpreter runs its kernels on the CPU."""
    name = request.param
    if name == "triton":
        pytest.importorskip("triton")
        if not torch.cuda.is_available():
            monkeypatch.setitem(backends.KERNELS, "cpu", backends.KERNELS["cuda"])
    on_gpu = name in ("triton", "foreach-cuda") and torch.cuda.is_available()
    return Engine(name, "foreach" if "foreach" in name else "fused", "cuda" if on_gpu else "cpu")
