"""LARS (You, Gitman and Ginsburg 2017, arXiv:1708.03888), in the four forms in use."""

from collections.abc import Iterator
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from toolkit.errors import BadValue
from toolkit.optim.engine import checks, foreach
from toolkit.optim.engine.backends import Backend
from toolkit.optim.engine.base import MultiTensorOptimizer
from toolkit.optim.engine.batch import Batch, State, state_dtype
from toolkit.optim.engine.traits import Original, Traits
from toolkit.support.workspace import Workspace

Variant = Literal["moco", "simclr", "simclr_popular", "larc"]
_VARIANTS = get_args(Variant)

_LARC, _UNDAMPED = {"variant": "larc"}, {"dampening": 0}
_TIMM_NAMES = {"trust_coeff": "trust_coefficient", "trust_clip": "clip"}
_SIMCLR_NAMES = {"eta": "trust_coefficient", "use_nesterov": "nesterov"}
_ORIGINALS = (
    Original(("mu",), {"variant": "moco"}),  # MoCo v3 and MAE
    Original(("use_nesterov",), {"variant": "simclr"}, _SIMCLR_NAMES, {"classic_momentum": True}),
    Original(("use_nesterov",), {"variant": "simclr_popular"}, _SIMCLR_NAMES),
    Original(("trust_coeff",), _LARC, _TIMM_NAMES, _UNDAMPED, adapts_what_it_decays=True),  # timm
    # solo-learn
    Original(("clip_lr",), _LARC, {"eta": "trust_coefficient", "clip_lr": "clip"}, _UNDAMPED),
    # lightly
    Original(("trust_coefficient", "dampening"), _LARC, {}, _UNDAMPED, adapts_what_it_decays=True),
)


class Scalars(NamedTuple):
    lr: float
    decay: float
    adapt: float
    eta: float
    eps: float
    clip: float
    momentum: float = 0
    nesterov: float = 0
    larc: float = 1
    lr_in_momentum: float = 0


class LARS(MultiTensorOptimizer):
    """SGD with momentum, each tensor's step scaled by its trust ratio q. With d = g + λw:

    moco            q = η‖w‖/‖d‖                m ← μm + qd     w ← w − γm
    simclr          q = η‖w‖/‖d‖                m ← μm + γqd    w ← w − m
    simclr_popular  q = η‖w‖/‖m‖                m ← μm + d      w ← w − γqm
    larc            q = η‖w‖/(‖g‖ + λ‖w‖ + ε)   as moco

    Args:
        params: Parameters or groups. A group's `adapt` key switches the ratio on or off.
        lr: γ. It has no default, so give it here or in each group.
        weight_decay: λ.
        momentum: μ.
        trust_coefficient: η.
        variant: Whose form to follow.
        nesterov: Step along the look-ahead momentum.
        clip: For `larc` only: q ← min(q/γ, 1).
        eps: ε, in `larc`'s ratio.
        exclude_bias_n_norm: In groups with no `adapt` key, neither decay nor adapt tensors of at
            most one dimension.
        kahan: For half-precision weights, carry what rounding loses over to the next step.
        backend: "fused" raises where no kernel applies; "auto" takes "foreach" there.
        maximize: Climb the objective, by taking −g for g.
        foreach: True is `backend="foreach"`. False saves memory where no kernel applies, by
            updating one tensor at a time.
    """

    _buffers = ("momentum_buffer",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | None = None,
        weight_decay: float = 0.0,
        momentum: float = 0.9,
        trust_coefficient: float = 0.001,
        *,
        variant: Variant = "moco",
        nesterov: bool = False,
        clip: bool = False,
        eps: float = 1e-8,
        exclude_bias_n_norm: bool = True,
        kahan: bool = True,
        backend: Backend = "auto",
        maximize: bool = False,
        foreach: bool | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "trust_coefficient": trust_coefficient,
            "variant": variant,
            "nesterov": nesterov,
            "clip": clip,
            "eps": eps,
            "exclude_bias_n_norm": exclude_bias_n_norm,
            "kahan": kahan,
        }
        super().__init__(params, defaults, backend, maximize, foreach)

    @property
    def traits(self) -> Traits:
        return Traits(
            adapts=True,
            whole_tensors=True,
            fixed=("variant",),
            exclusion=None if self.defaults["exclude_bias_n_norm"] else False,
            originals=_ORIGINALS,
        )

    def _check(self, group: checks.Group) -> None:
        checks.check_common(group)
        checks.check_non_negative(group, "trust_coefficient")
        checks.check_fraction("momentum", group["momentum"])
        variant = group["variant"]
        if variant not in _VARIANTS:
            raise BadValue(f"variant must be one of {_VARIANTS}, got {variant!r}")
        if group["clip"] and variant != "larc":
            raise BadValue(f"clip=True needs variant='larc', got variant={variant!r}")

    def _scalars(
        self, group: checks.Group, params: list[Tensor], states: list[State]
    ) -> list[Scalars]:
        adapted = foreach.adapted(params, group, group["exclude_bias_n_norm"])
        scalars = {
            adapt: Scalars(
                lr=float(group["lr"]),
                decay=foreach.decay_of(group, adapt),
                adapt=adapt,
                eta=group["trust_coefficient"],
                eps=group["eps"],
                clip=group["clip"],
                momentum=group["momentum"],
                nesterov=group["nesterov"],
                larc=group["variant"] == "larc",
                lr_in_momentum=group["variant"] == "simclr",
            )
            for adapt in set(adapted)
        }
        return [scalars[adapt] for adapt in adapted]

    def _kernel(self, group: checks.Group) -> str:
        return "lars_popular" if group["variant"] == "simclr_popular" else "lars"

    def _foreach(self, batch: Batch) -> Iterator[Tensor]:
        variant, lr = batch.group["variant"], batch.scalars[0].lr
        workspace = Workspace(batch.grads, state_dtype(batch.dtype))
        steps = workspace.tensors
        with foreach.master_weights(batch) as weights:
            if variant == "larc":
                yield from foreach.larc_(batch, weights, workspace)
            else:
                foreach.add_decay_(batch, steps, weights)
                if variant == "simclr_popular":
                    _through_momentum_(batch, steps)
                yield from foreach.adapt_(batch, weights, workspace, batch.scalars[0].eta)

            if variant == "simclr":
                torch._foreach_mul_(steps, lr)
            if variant != "simclr_popular":
                _through_momentum_(batch, steps)
            torch._foreach_add_(weights, steps, alpha=-1 if variant == "simclr" else -lr)


def _through_momentum_(batch: Batch, steps: list[Tensor]) -> None:
    """m ← μm + s; then s ← m, or s + μm with Nesterov."""
    (momenta,), momentum = batch.buffers, batch.group["momentum"]
    torch._foreach_mul_(momenta, momentum)
    torch._foreach_add_(momenta, steps)
    if batch.group["nesterov"]:
        torch._foreach_add_(steps, momenta, alpha=momentum)
    else:
        torch._foreach_copy_(steps, momenta)
