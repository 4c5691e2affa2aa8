"""Adamax (Kingma and Ba 2014, arXiv:1412.6980) in fairseq's form."""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from toolkit.optim.engine import checks, foreach
from toolkit.optim.engine.backends import Backend
from toolkit.optim.engine.base import MultiTensorOptimizer, count_step
from toolkit.optim.engine.batch import Batch, State


class Scalars(NamedTuple):
    beta1: float
    m_gain: float  # 1−β₁
    beta2: float
    eps: float
    step_size: float  # s
    shrink: float  # 1−γλ


class Adamax(MultiTensorOptimizer):
    """Adam under the infinity norm. Unlike torch's, decay is decoupled and ε is outside the max.

    m ← β₁m + (1−β₁)g      u ← max(β₂u, |g|)
    w ← w(1 − γλ) − s·m/(u + ε),   s = γ/(1 − β₁ᵗ)

    Args:
        params: Parameters or groups.
        lr: γ.
        betas: β₁ and β₂.
        eps: ε.
        weight_decay: λ, decoupled.
        bias_correction: Without it, s = γ.
        kahan: For half-precision weights, carry what rounding loses over to the next step.
        backend: "fused" raises where no kernel applies; "auto" takes "foreach" there.
        maximize: Climb the objective, by taking −g for g.
        foreach: True is `backend="foreach"`. False saves memory where no kernel applies, by
            updating one tensor at a time.
    """

    _buffers = ("exp_avg", "exp_inf")
    _counters: ClassVar[dict[str, Any]] = {"step": 0}

    def __init__(
        self,
        params: ParamsT,
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        bias_correction: bool = True,
        *,
        kahan: bool = True,
        backend: Backend = "auto",
        maximize: bool = False,
        foreach: bool | None = None,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        defaults |= {"bias_correction": bias_correction, "kahan": kahan}
        super().__init__(params, defaults, backend, maximize, foreach)

    @property
    def supports_memory_efficient_fp16(self) -> bool:
        """Tells fairseq that half-precision weights are updated in float32."""
        return True

    @property
    def supports_flat_params(self) -> bool:
        """Tells fairseq that the update is elementwise."""
        return True

    def _check(self, group: checks.Group) -> None:
        checks.check_common(group)
        checks.check_betas(group)

    def _scalars(
        self, group: checks.Group, params: list[Tensor], states: list[State]
    ) -> list[Scalars]:
        steps = count_step(states)
        lr, (beta1, beta2) = float(group["lr"]), checks.betas_of(group)
        scalars = {
            step: Scalars(
                beta1=beta1,
                m_gain=1 - beta1,
                beta2=beta2,
                eps=group["eps"],
                step_size=lr / (1 - beta1**step) if group["bias_correction"] else lr,
                shrink=1 - lr * group["weight_decay"],
            )
            for step in set(steps)
        }
        return [scalars[step] for step in steps]

    def _kernel(self, group: checks.Group) -> str:
        return "adamax"

    def _foreach(self, batch: Batch) -> None:
        (m, u), shared = batch.buffers, batch.scalars[0]
        grads = foreach.widened(batch, batch.grads)
        torch._foreach_mul_(m, shared.beta1)
        torch._foreach_add_(m, grads, alpha=shared.m_gain)
        torch._foreach_mul_(u, shared.beta2)
        torch._foreach_maximum_(u, torch._foreach_abs(grads))
        step_sizes = [-size for size in foreach.column(batch, "step_size")]
        with foreach.master_weights(batch) as weights:
            torch._foreach_mul_(weights, shared.shrink)
            torch._foreach_addcdiv_(weights, m, torch._foreach_add(u, shared.eps), step_sizes)
