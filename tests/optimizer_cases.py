"""Every optimizer and mode beside its reference, and every backend."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from tests.reference import optimizers as reference
from toolkit.optim import LAMB, LARS, Adamax, LaProp, LARSWrapper, Muon


@dataclass
class Case:
    name: str
    optimizer: Callable
    rule: Callable
    settings: dict

    def __call__(self, params, **overrides):
        return self.optimizer(params, **self.settings | overrides)

    def __repr__(self):
        return self.name


def wrapped_sgd(params, trust_coefficient, clip, exclude_bias_n_norm, variant, **settings):
    backend = settings.pop("backend", "auto")
    inner = torch.optim.SGD(params, **settings)
    return LARSWrapper(inner, trust_coefficient, clip, 1e-8, exclude_bias_n_norm, backend=backend)


_LARS = {"lr": 0.3, "weight_decay": 0.05, "momentum": 0.9, "trust_coefficient": 0.02}
_LARC = _LARS | {"variant": "larc", "clip": True, "exclude_bias_n_norm": False}
_ADAM = {"lr": 0.02, "betas": (0.8, 0.95), "weight_decay": 0.1}

# One for each kernel.
KERNEL_CASES = [
    Case("lars", LARS, reference.lars, _LARS),
    Case("lars-popular", LARS, reference.lars, _LARS | {"variant": "simclr_popular"}),
    Case("wrapper", wrapped_sgd, reference.lars, _LARC),
    Case("laprop", LaProp, reference.laprop, _ADAM),
    Case("laprop-cautious", LaProp, reference.laprop, _ADAM | {"caution": True}),
    Case("adamax", Adamax, reference.adamax, _ADAM),
    Case("lamb", LAMB, reference.lamb, _ADAM),
]
CASES = [
    *KERNEL_CASES,
    Case("lars-simclr", LARS, reference.lars, _LARS | {"variant": "simclr"}),
    Case("lars-larc-clip", LARS, reference.lars, _LARC),
    *(
        Case(
            f"lars-{name}-nesterov",
            LARS,
            reference.lars,
            _LARS | {"variant": name, "nesterov": True},
        )
        for name in ("moco", "simclr", "simclr_popular", "larc")
    ),
    Case("adamax-uncorrected", Adamax, reference.adamax, _ADAM | {"bias_correction": False}),
]
# It has no kernel. In float32 its results are the same on every processor, up to rounding.
MUON = Case("muon", Muon, reference.muon, _ADAM | {"momentum": 0.8, "precision": "float32"})
# The wrapper's state and precision are those of the optimizer inside it.
OWN_STATE_CASES = [case for case in KERNEL_CASES if case.name != "wrapper"]


def parameters(*shapes, dtype=torch.float32, device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [
        torch.nn.Parameter(torch.randn(shape, generator=generator).to(device, dtype))
        for shape in shapes or [(5, 7), (3, 2, 2, 2), (6,)]
    ]


def take_steps(optimizer, params, seeds):
    """One step for each seed, with gradients drawn from it."""
    for seed in seeds:
        generator = torch.Generator().manual_seed(1000 + seed)
        for param in params:
            param.grad = torch.randn(param.shape, generator=generator).to(param)
        optimizer.step()


def assert_same(left, right, tolerance=0.0):
    torch.testing.assert_close(list(left), list(right), rtol=0, atol=tolerance)
