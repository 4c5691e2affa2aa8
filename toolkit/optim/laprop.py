"""LaProp (Ziyin, Wang and Ueda 2020, arXiv:2002.04839), with caution (arXiv:2411.16085)."""

from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from toolkit.optim.engine import checks, foreach
from toolkit.optim.engine.backends import Backend
from toolkit.optim.engine.base import MultiTensorOptimizer
from toolkit.optim.engine.batch import Batch, State
from toolkit.optim.engine.traits import Original, Traits
from toolkit.support.workspace import Workspace

MIN_AGREEMENT = 1e-3


class Scalars(NamedTuple):
    beta1: float
    m_gain: float  # γ(1−β₁)
    beta2: float
    v_gain: float  # 1−β₂
    v_debias: float  # 1/b
    eps: float
    step_size: float  # γ/a
    shrink: float  # 1−γλ
    size: float  # elements in the whole tensor, for caution


class LaProp(MultiTensorOptimizer):
    """Adam with the gradient normalised before, not after, it enters the momentum.

    v ← β₂v + (1−β₂)g²      a ← β₁a + (1−β₁)γ      b ← β₂b + (1−β₂)
    m ← β₁m + γ(1−β₁) g / (√(v/b) + ε)
    w ← (w − (γ/a)m)(1 − γλ)

    Args:
        params: Parameters or groups.
        lr: γ.
        betas: β₁ and β₂.
        eps: ε.
        weight_decay: λ, decoupled.
        caution: Step only where m and g agree in sign, rescaled by the fraction that agrees.
        kahan: For half-precision weights, carry what rounding loses over to the next step.
        backend: "fused" raises where no kernel applies; "auto" takes "foreach" there.
        maximize: Climb the objective, by taking −g for g.
        foreach: True is `backend="foreach"`. False saves memory where no kernel applies, by
            updating one tensor at a time.
    """

    _buffers = ("exp_avg", "exp_avg_sq")
    _counters: ClassVar[dict[str, Any]] = {"step": 0, "exp_avg_lr_1": 0.0, "exp_avg_lr_2": 0.0}

    def __init__(
        self,
        params: ParamsT,
        lr: float = 4e-4,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-15,
        weight_decay: float = 0.0,
        caution: bool = False,
        *,
        kahan: bool = True,
        backend: Backend = "auto",
        maximize: bool = False,
        foreach: bool | None = None,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        defaults |= {"caution": caution, "kahan": kahan}
        super().__init__(params, defaults, backend, maximize, foreach)

    @property
    def traits(self) -> Traits:
        return Traits(
            whole_tensors=any(group["caution"] for group in self.param_groups),
            originals=(Original(("exp_avg_lr_1",)),),
        )

    def _check(self, group: checks.Group) -> None:
        checks.check_common(group)
        checks.check_betas(group)

    def _scalars(
        self, group: checks.Group, params: list[Tensor], states: list[State]
    ) -> list[Scalars]:
        lr, (beta1, beta2) = float(group["lr"]), checks.betas_of(group)
        m_gain, v_gain = lr * (1 - beta1), 1 - beta2
        scalars, caution, previous = [], group["caution"], None
        for param, state in zip(params, states, strict=True):
            kind = state["exp_avg_lr_1"], state["exp_avg_lr_2"], param.numel() if caution else 1
            if kind != previous:  # mostly, all of a group's tensors share these
                previous, a, b = kind, beta1 * kind[0] + m_gain, beta2 * kind[1] + v_gain
                shared = Scalars(
                    beta1=beta1,
                    m_gain=m_gain,
                    beta2=beta2,
                    v_gain=v_gain,
                    v_debias=1 / b,
                    eps=group["eps"],
                    step_size=lr / a if a else 0.0,
                    shrink=1 - lr * group["weight_decay"],
                    size=max(kind[2], 1),
                )
            state["step"] += 1
            state["exp_avg_lr_1"], state["exp_avg_lr_2"] = a, b
            scalars.append(shared)
        return scalars

    def _kernel(self, group: checks.Group) -> str:
        return "laprop_cautious" if group["caution"] else "laprop"

    def _foreach(self, batch: Batch) -> Iterator[Tensor]:
        (m, v), shared = batch.buffers, batch.scalars[0]
        grads = foreach.widened(batch, batch.grads)
        torch._foreach_mul_(v, shared.beta2)
        torch._foreach_addcmul_(v, grads, grads, value=shared.v_gain)
        scales = torch._foreach_mul(v, foreach.column(batch, "v_debias"))
        torch._foreach_sqrt_(scales)
        torch._foreach_add_(scales, shared.eps)
        torch._foreach_mul_(m, shared.beta1)
        torch._foreach_addcdiv_(m, grads, scales, value=shared.m_gain)
        del scales

        step_sizes = foreach.column(batch, "step_size")
        if batch.group["caution"]:
            # Signs, because the product of two tiny numbers underflows.
            agree = torch._foreach_sign(m)
            torch._foreach_mul_(agree, torch._foreach_sign(grads))
            torch._foreach_clamp_min_(agree, 0)
            yield (counts := foreach.squared_norms(agree))
            fractions = counts[0] / foreach.device_column(batch, "size")
            workspace = Workspace(m, m[0].dtype, times=step_sizes)
            steps = workspace.tensors
            torch._foreach_mul_(steps, agree)
            workspace.scale_(1 / fractions.clamp(min=MIN_AGREEMENT))
        else:
            steps = list(torch._foreach_mul(m, step_sizes))

        with foreach.master_weights(batch) as weights:
            torch._foreach_sub_(weights, steps)
            torch._foreach_mul_(weights, shared.shrink)
