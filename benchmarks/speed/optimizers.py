"""A step of each optimizer on a model's tensors, beside the other libraries'."""

import pkgutil
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest import mock

import pytorch_optimizer
import timm.optim
import torch
from lightly.utils.lars import LARS as LightlyLARS
from torch import nn

from benchmarks.speed import OURS, Contest, Contests, Costs, Material
from benchmarks.speed.timing import Job, race
from recipes.process.allocator import keep_freed_memory
from toolkit.optim import LAMB, LARS, Adamax, LaProp, LARSWrapper, Muon
from toolkit.optim.engine.orthogonal import iteration_dtype

Factory = Callable[..., Any]
_SETTINGS = {"lr": 1e-3, "weight_decay": 1e-4}
_TIMMS_LARS = partial(timm.optim.Lars, momentum=0.9)
_PEERS_ITERATIONS = (
    "timm.optim.muon.zeropower_via_newtonschulz",
    "pytorch_optimizer.optimizer.muon.base.zero_power_via_newton_schulz_5",
    "pytorch_optimizer.optimizer.muon.base.zero_power_via_gram_newton_schulz",
)


def _wrapped_sgd(params: Any, **settings: Any) -> LARSWrapper:
    return LARSWrapper(torch.optim.SGD(params, momentum=0.9, fused=True, **settings))


def _muon_of_pytorch_optimizer(params: list[nn.Parameter], **settings: Any) -> Any:
    groups = [
        {"params": [param for param in params if (param.ndim > 1) == muon], "use_muon": muon}
        for muon in (True, False)
    ]
    return pytorch_optimizer.Muon(groups, nesterov=True, **settings)


class _TorchsMuon:
    """torch's Muon, which takes nothing but matrices, and its AdamW for the rest."""

    def __init__(self, params: list[nn.Parameter], **settings: Any) -> None:
        matrices = [param for param in params if param.ndim > 1]
        for matrix in matrices:
            matrix.data = matrix.data.flatten(1)
        vectors = torch.optim.AdamW([param for param in params if param.ndim < 2], fused=True)
        self.parts = torch.optim.Muon(matrices, **settings), vectors

    def step(self) -> None:
        for part in self.parts:
            part.step()


_FACTORIES: dict[str, dict[str, Factory]] = {
    "LARS": {
        OURS: partial(LARS, exclude_bias_n_norm=False),
        "timm": _TIMMS_LARS,
        "lightly": partial(LightlyLARS, momentum=0.9),
        "pytorch_optimizer": partial(pytorch_optimizer.LARS, momentum=0.9),
    },
    "LARSWrapper": {OURS: _wrapped_sgd, "timm": partial(_TIMMS_LARS, trust_clip=True)},
    "LaProp": {
        OURS: LaProp,
        "timm": timm.optim.LaProp,
        "pytorch_optimizer": pytorch_optimizer.LaProp,
    },
    "cautious LaProp": {
        OURS: partial(LaProp, caution=True),
        "timm": partial(timm.optim.LaProp, caution=True),
    },
    "Adamax": {
        OURS: Adamax,
        "torch": torch.optim.Adamax,
        "torch's foreach": partial(torch.optim.Adamax, foreach=True),
    },
    "LAMB": {
        OURS: partial(LAMB, exclude_bias_n_norm=False),
        "timm": partial(timm.optim.Lamb, max_grad_norm=None),
        "pytorch_optimizer": pytorch_optimizer.Lamb,
    },
}
_MUONS: dict[str, Factory] = {
    OURS: Muon,
    "timm": partial(timm.optim.Muon, nesterov=True),
    "pytorch_optimizer": _muon_of_pytorch_optimizer,
    "pytorch_optimizer's Gram": partial(_muon_of_pytorch_optimizer, ns_method="gram_newton_schulz"),
}


def optimizer_contests(material: Material) -> Contests:
    keep_freed_memory()  # or the peers would be timed as they fault their temporaries in
    dtype = iteration_dtype("auto", torch.empty(0))
    for model in material.optimized:
        for name, factories in _FACTORIES.items():
            yield Contest(name, "step", model, 1, "model", partial(_steps, factories, model))
        case = f"{model}, {str(dtype).removeprefix('torch.')}"
        yield Contest("Muon", "step", case, 1, "model", partial(_muons, dtype, model))


def _steps(factories: dict[str, Factory], model: str, copies: int) -> Costs:
    with torch.device("meta"):
        shapes = [param.shape for param in timm.create_model(model).parameters()] * copies
    grads = [torch.randn(shape) for shape in shapes]
    _stepper(factories[OURS], grads[:8])()  # which loads the kernels
    return race({name: _stepper(factory, grads) for name, factory in factories.items()})


def _muons(dtype: torch.dtype, model: str, copies: int) -> Costs:
    """The peers are changed to our precision, as theirs may be emulated. torch's cannot be."""
    with ExitStack() as patches:
        for path in _PEERS_ITERATIONS:
            patches.enter_context(
                mock.patch(path, partial(pkgutil.resolve_name(path), dtype=dtype))
            )
        torchs = {"torch": _TorchsMuon} if dtype is torch.bfloat16 else {}
        return _steps(_MUONS | torchs, model, copies)


def _stepper(factory: Factory, grads: list[torch.Tensor]) -> Job:
    params = [nn.Parameter(torch.rand_like(grad) - 0.5) for grad in grads]
    optimizer = factory(params, **_SETTINGS)

    def new_gradients() -> None:  # some peers write to them, until they are slow denormals
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad.view_as(param).clone()

    new_gradients()
    step: Any = partial(optimizer.step)
    step.prepare = new_gradients
    return step
