"""Muon (Jordan et al. 2024), scaled as in Liu et al. 2025, arXiv:2502.16982."""

import math
from collections.abc import Iterator
from typing import Any, get_args

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from toolkit.errors import BadValue
from toolkit.optim.engine import checks, foreach, orthogonal, sharding
from toolkit.optim.engine.backends import Backend
from toolkit.optim.engine.base import MultiTensorOptimizer, count_step
from toolkit.optim.engine.batch import Batch, StateLayout, split_group
from toolkit.optim.engine.orthogonal import Precision
from toolkit.optim.engine.traits import Original, Traits

_MATRIX = StateLayout(("momentum_buffer",), {})
_ADAMW = StateLayout(("exp_avg", "exp_avg_sq"), {"step": 0})
_ADAMW_RMS = 0.2  # of a typical AdamW step, which a matrix's is scaled to
_TORCHS = Original(
    ("ns_coefficients", "adjust_lr_fn"),
    renamed={"ns_steps": "steps", "eps": "norm_eps"},
    when={"adjust_lr_fn": "match_rms_adamw", "ns_coefficients": (3.4445, -4.775, 2.0315)},
)


class Muon(MultiTensorOptimizer):
    """Orthogonalised momentum for a model's matrices, and AdamW for the rest, at one lr.

    m ← μm + (1−μ)g      w ← w(1 − γλ) − 0.2γ√max(rows, columns) · orthogonalised((1−μ)g + μm)

    A tensor is read as a matrix with a row for each index of its first dimension. AdamW takes
    tensors of at most one dimension, groups whose `adapt` is false, and the tables that a group
    names as its `embeddings`, which those of `param_groups` and the mixin do.

    Args:
        params: Parameters or groups.
        lr: γ.
        weight_decay: λ.
        momentum: μ.
        nesterov: Without it, m itself is orthogonalised.
        steps: The number of Newton-Schulz iterations.
        betas: AdamW's.
        eps: AdamW's.
        precision: The iterations' dtype. "auto" takes 16 bits on CUDA and on CPUs with bfloat16
            instructions, else float32; float64 weights keep their own.
        kahan: For half-precision weights, carry what rounding loses over to the next step.
        backend: Muon's time is matrix products, so it has no "fused" kernel.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        weight_decay: float = 0.0,
        momentum: float = 0.95,
        *,
        nesterov: bool = True,
        steps: int = 5,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        precision: Precision = "auto",
        kahan: bool = True,
        backend: Backend = "auto",
    ) -> None:
        defaults: checks.Group = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum}
        defaults |= {"nesterov": nesterov, "steps": steps, "betas": betas, "eps": eps}
        self._tables: set[Tensor] = set()
        super().__init__(params, defaults | {"precision": precision, "kahan": kahan}, backend)

    @property
    def traits(self) -> Traits:
        return Traits(adapts=True, whole_tensors=True, fixed=("adapt",), originals=(_TORCHS,))

    def add_param_group(self, param_group: checks.Group) -> None:
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        if not (tables := group.get("embeddings")):
            return
        params, names = group["params"], group["param_names"]
        if len(params) != len(names) and not set(names) <= set(tables):  # as under ZeRO
            raise BadValue(
                f"a group holds only some of the parameters that it names, so {tables[0]} cannot "
                "be found: give embeddings their own group, with Rule(nn.Embedding, adapt=False)"
            )
        self._tables.update(p for p, name in zip(params, names, strict=False) if name in tables)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_tables": self._tables}

    def _check(self, group: checks.Group) -> None:
        checks.check_common(group)
        checks.check_betas(group)
        checks.check_fraction("momentum", group["momentum"])
        if not isinstance(steps := group["steps"], int) or not 1 <= steps <= 100:
            raise BadValue(f"steps must be a whole number from 1 to 100, got {steps!r}")
        if (precision := group["precision"]) not in get_args(Precision):
            raise BadValue(f"precision must be one of {get_args(Precision)}, got {precision!r}")
        # Other Muons' switches, which arrive in hand-written groups and foreign state dicts.
        if "use_muon" in group or "use_fallback" in group:
            raise BadValue("a group chooses between Muon's step and AdamW's by `adapt`")
        for name, ours in {**_TORCHS.when, "ns_steps": steps}.items():
            if group.get(name, ours) != ours:
                raise BadValue(f"{name}={group[name]!r} is not supported: here it is {ours!r}")

    def _layout(self, param: Tensor, group: checks.Group) -> StateLayout:
        adapted = group.get("adapt", True) and param not in self._tables
        return _MATRIX if adapted and param.ndim > 1 and param.numel() else _ADAMW

    def _batches(self, group: checks.Group) -> Iterator[Batch]:
        matrices: list[Tensor] = []
        others: list[Tensor] = []
        for param in group["params"]:
            layout = self._layout(param, group)
            if (state := self.state.get(param)) and layout.buffers[0] not in state:
                name = checks.describe(param, group)
                raise BadValue(f"{name} cannot change between Muon's step and AdamW's in a run")
            (matrices if layout is _MATRIX else others).append(param)
        yield from split_group(group, matrices)
        yield from split_group(group, others)

    def _foreach(self, batch: Batch) -> None:
        group, grads = batch.group, foreach.widened(batch, batch.grads)
        is_matrix = self._layout(batch.params[0], group) is _MATRIX
        with foreach.master_weights(batch) as weights:
            if group["weight_decay"]:
                torch._foreach_mul_(weights, 1 - float(group["lr"]) * group["weight_decay"])
            (_step_matrices_ if is_matrix else _step_adamw_)(batch, weights, grads)


def _step_matrices_(batch: Batch, weights: list[Tensor], grads: list[Tensor]) -> None:
    group, (momenta,) = batch.group, batch.buffers
    torch._foreach_lerp_(momenta, grads, 1 - group["momentum"])
    weight = group["momentum"] if group["nesterov"] else 1.0
    dtype = orthogonal.iteration_dtype(group["precision"], momenta[0])
    for places in orthogonal.stacks(batch.params):
        params, w, g, m = (
            [side[place] for place in places] for side in (batch.params, weights, grads, momenta)
        )
        if batch.shards is None:
            stack, updates = orthogonal.empty_stack(m)
            torch._foreach_copy_(updates, g)
            torch._foreach_lerp_(updates, m, weight)
            orthogonal.orthogonalise_(stack, group["steps"], dtype)
        else:
            whole = list(map(sharding.joined, torch._foreach_lerp(g, m, weight), params))
            stack = torch.stack([tensor.flatten(1) for tensor in whole])
            orthogonal.orthogonalise_(stack, group["steps"], dtype)
            updates = list(map(sharding.own_shard, stack, params))
        scale = _ADAMW_RMS * math.sqrt(max(stack.shape[1:]))
        torch._foreach_add_(w, updates, alpha=-float(group["lr"]) * scale)


def _step_adamw_(batch: Batch, weights: list[Tensor], grads: list[Tensor]) -> None:
    group, steps = batch.group, count_step(batch.states)
    beta1, beta2 = group["betas"]
    scales = foreach.adam_moments_(batch, grads, [1 / (1 - beta2**step) for step in steps])
    sizes = [-float(group["lr"]) / (1 - beta1**step) for step in steps]
    torch._foreach_addcdiv_(weights, batch.buffers[0], scales, sizes)
