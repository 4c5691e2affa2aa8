"""LAMB (You et al. 2020, arXiv:1904.00962)."""

from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from toolkit.optim.engine import checks, foreach
from toolkit.optim.engine.backends import Backend
from toolkit.optim.engine.base import MultiTensorOptimizer, count_step
from toolkit.optim.engine.batch import Batch, State
from toolkit.optim.engine.traits import Original, Traits
from toolkit.support.workspace import Workspace

_TIMMS = Original(
    ("always_adapt", "betas"),
    when={"grad_averaging": True, "bias_correction": True, "trust_clip": False},
    adapts_what_it_decays=True,
)


class Scalars(NamedTuple):
    lr: float
    decay: float
    adapt: float
    beta1: float
    m_gain: float  # 1−β₁
    m_debias: float  # 1/(1−β₁ᵗ)
    beta2: float
    v_gain: float  # 1−β₂
    v_debias: float  # 1/(1−β₂ᵗ)
    eps: float


class LAMB(MultiTensorOptimizer):
    """AdamW with each tensor's step scaled to the norm of its weights.

    r = m̂/(√v̂ + ε) + λw, with Adam's bias-corrected moments      w ← w − γ(‖w‖/‖r‖)r

    Args:
        params: Parameters or groups. A group's `adapt` key switches the ratio on or off.
        lr: γ.
        betas: β₁ and β₂.
        eps: ε.
        weight_decay: λ.
        exclude_bias_n_norm: In groups with no `adapt` key, neither decay nor adapt tensors of at
            most one dimension.
        kahan: For half-precision weights, carry what rounding loses over to the next step.
        backend: "fused" raises where no kernel applies; "auto" takes "foreach" there.
        maximize: Climb the objective, by taking −g for g.
        foreach: True is `backend="foreach"`. False saves memory where no kernel applies, by
            updating one tensor at a time.
    """

    _buffers = ("exp_avg", "exp_avg_sq")
    _counters: ClassVar[dict[str, Any]] = {"step": 0}

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        *,
        exclude_bias_n_norm: bool = True,
        kahan: bool = True,
        backend: Backend = "auto",
        maximize: bool = False,
        foreach: bool | None = None,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        defaults |= {"exclude_bias_n_norm": exclude_bias_n_norm, "kahan": kahan}
        super().__init__(params, defaults, backend, maximize, foreach)

    @property
    def traits(self) -> Traits:
        return Traits(
            adapts=True,
            whole_tensors=True,
            exclusion=None if self.defaults["exclude_bias_n_norm"] else False,
            originals=(_TIMMS,),
        )

    def _check(self, group: checks.Group) -> None:
        checks.check_common(group)
        checks.check_betas(group)

    def _scalars(
        self, group: checks.Group, params: list[Tensor], states: list[State]
    ) -> list[Scalars]:
        beta1, beta2 = checks.betas_of(group)
        adapted = foreach.adapted(params, group, group["exclude_bias_n_norm"])
        kinds = list(zip(count_step(states), adapted, strict=True))
        scalars = {
            (step, adapt): Scalars(
                lr=float(group["lr"]),
                decay=foreach.decay_of(group, adapt),
                adapt=adapt,
                beta1=beta1,
                m_gain=1 - beta1,
                m_debias=1 / (1 - beta1**step),
                beta2=beta2,
                v_gain=1 - beta2,
                v_debias=1 / (1 - beta2**step),
                eps=group["eps"],
            )
            for step, adapt in set(kinds)
        }
        return [scalars[kind] for kind in kinds]

    def _kernel(self, group: checks.Group) -> str:
        return "lamb"

    def _foreach(self, batch: Batch) -> Iterator[Tensor]:
        m, shared = batch.buffers[0], batch.scalars[0]
        grads = foreach.widened(batch, batch.grads)
        scales = foreach.adam_moments_(batch, grads, foreach.column(batch, "v_debias"))

        with foreach.master_weights(batch) as weights:
            steps = Workspace(weights, weights[0].dtype, times=foreach.column(batch, "decay"))
            torch._foreach_addcdiv_(steps.tensors, m, scales, foreach.column(batch, "m_debias"))
            del scales
            yield from foreach.adapt_(batch, weights, steps, eta=1.0)
            torch._foreach_add_(weights, steps.tensors, alpha=-shared.lr)
