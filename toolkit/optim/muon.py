"""Muon (Jordan et al. 2024), scaled as in Liu et al. 2025, arXiv:2502.16982."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, get_args

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from toolkit.errors import BadType, BadValue
from toolkit.optim.engine import checks, foreach, last_layer, matrix_step
from toolkit.optim.engine.backends import Backend
from toolkit.optim.engine.base import MultiTensorOptimizer, count_step
from toolkit.optim.engine.batch import Batch, StateLayout, split_group
from toolkit.optim.engine.loading import StateDict
from toolkit.optim.engine.orthogonal import Iteration, Precision, iteration_dtype
from toolkit.optim.engine.traits import Original, Traits
from toolkit.support.group_roles import FOR_ADAMW, roles_in

_MATRIX = StateLayout(("momentum_buffer",), {})
_STACK = StateLayout(("momentum_buffer",), {"stack": True})
_ADAMW = StateLayout(("exp_avg", "exp_avg_sq"), {"step": 0})
_TORCHS = Original(
    ("ns_coefficients", "adjust_lr_fn"),
    renamed={"ns_steps": "steps", "eps": "norm_eps"},
    when={"adjust_lr_fn": "match_rms_adamw", "ns_coefficients": (3.4445, -4.775, 2.0315)},
)


class Muon(MultiTensorOptimizer):
    """Orthogonalised momentum for a model's matrices, and AdamW for the rest, at one lr.

    m ← μm + (1−μ)g      w ← w(1 − γλ) − 0.2γ√max(rows, columns) · orthogonalised((1−μ)g + μm)

    A tensor is read as a matrix with a row for each index of its first dimension. AdamW takes
    tensors of at most one dimension, and groups whose `adapt` is false. The groups of
    `param_groups` and the mixin also say which tensors are embeddings or an output head, for
    AdamW, and which are stacks of experts, with a matrix for each.

    A group may set `blocks`, to split each matrix into that many along its outputs, and `stack`,
    to say itself whether its tensors of three dimensions are stacks.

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
        maximize: Climb the objective, by taking −g for g.
        foreach: False saves memory, by taking AdamW's step for one tensor at a time.
        process_group: Ranks with equal gradients, as under DDP, which then share the products. All
            of them must step together. The mixin sets it.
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
        maximize: bool = False,
        foreach: bool | None = None,
        process_group: Any = None,
    ) -> None:
        defaults: checks.Group = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum}
        defaults |= {"nesterov": nesterov, "steps": steps, "betas": betas, "eps": eps}
        if process_group is not None and not hasattr(process_group, "rank"):
            raise BadType(
                "process_group must be one that this rank is in, such as "
                f"torch.distributed.group.WORLD; got {process_group!r}"
            )
        self.process_group = process_group
        self._roles: dict[Tensor, str] = {}
        defaults |= {"precision": precision, "kahan": kahan}
        super().__init__(params, defaults, backend, maximize, foreach)

    @property
    def traits(self) -> Traits:
        return Traits(
            adapts=True,
            whole_tensors=True,
            fixed=("adapt",),
            group_options=("blocks", "stack"),
            originals=(_TORCHS,),
        )

    def add_param_group(self, param_group: checks.Group) -> None:
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        try:
            self._roles |= roles_in(group)
            for param in group["params"]:
                self._check_blocks(param, group)
        except BadValue:
            self.param_groups.pop()
            raise

    def matrices_for_adamw(self) -> list[Any]:
        """The embeddings and heads, which take AdamW's step although their group is adapted."""
        adapted = (group for group in self.param_groups if group.get("adapt", True))
        params = (param for group in adapted for param in group["params"])
        return [param for param in params if self._roles.get(param) in FOR_ADAMW]

    @property
    def _last_layers(self) -> set[Tensor]:
        return {param for param, role in self._roles.items() if role == "last_layer"}

    def state_dict(self) -> StateDict:
        return last_layer.packed(super().state_dict(), self.param_groups, self._last_layers)

    def load_state_dict(self, state_dict: StateDict) -> None:
        super().load_state_dict(state_dict)
        last_layer.announce(self.state, self._last_layers)

    def _in_own_words(self, saved: StateDict) -> StateDict:
        return super()._in_own_words(last_layer.unpacked(saved))

    def __getstate__(self) -> dict[str, Any]:
        # A process group cannot be copied.
        return super().__getstate__() | {"_roles": self._roles, "process_group": None}

    def _expect_state(self, param: Tensor, keys: Collection[str]) -> None:
        """Give each tensor the step that it had in the stored run, whatever its role is now."""
        took_muons_step = "momentum_buffer" in keys and "exp_avg" not in keys
        if "stack" in keys:
            self._roles[param] = "stack"
        elif took_muons_step and self._roles.get(param) != "transposed":
            self._roles.pop(param, None)

    def _check(self, group: checks.Group) -> None:
        checks.check_common(group)
        checks.check_betas(group)
        checks.check_fraction("momentum", group["momentum"])
        if not isinstance(steps := group["steps"], int) or not 1 <= steps <= 100:
            raise BadValue(f"steps must be a whole number from 1 to 100, got {steps!r}")
        if (precision := group["precision"]) not in get_args(Precision):
            raise BadValue(f"precision must be one of {get_args(Precision)}, got {precision!r}")
        if (blocks := group.get("blocks")) is not None and (type(blocks) is not int or blocks < 1):
            raise BadValue(f"blocks must be a whole number of at least 1, got {blocks!r}")
        if not isinstance(group.get("stack"), bool | None):
            raise BadValue(f"stack must be True or False, got {group['stack']!r}")
        # Other Muons' switches, which arrive in hand-written groups and foreign state dicts.
        if "use_muon" in group or "use_fallback" in group:
            raise BadValue("a group chooses between Muon's step and AdamW's by `adapt`")
        for name, ours in {**_TORCHS.when, "ns_steps": steps}.items():
            if group.get(name, ours) != ours:
                raise BadValue(f"{name}={group[name]!r} is not supported: here it is {ours!r}")

    def _check_blocks(self, param: Tensor, group: checks.Group) -> None:
        if (blocks := group.get("blocks")) and self._layout(param, group) is not _ADAMW:
            outputs = param.shape[self._output_dim(param, group)]
            if outputs % blocks:
                name = checks.describe(param, group)
                raise BadValue(f"the {outputs} outputs of {name} do not make {blocks} equal blocks")

    def _layout(self, param: Tensor, group: checks.Group) -> StateLayout:
        role, is_matrix = self._roles.get(param), param.ndim > 1 and param.numel()
        if not (is_matrix and group.get("adapt", True)) or role in FOR_ADAMW:
            return _ADAMW
        return _STACK if role == "stack" else _MATRIX

    def _is_stack(self, param: Tensor, group: checks.Group) -> bool:
        stated = group.get("stack")
        return param.ndim == 3 and (self._roles.get(param) == "stack" if stated is None else stated)

    def _output_dim(self, param: Tensor, group: checks.Group) -> int:
        return 1 if self._is_stack(param, group) or self._roles.get(param) == "transposed" else 0

    def _batches(self, group: checks.Group) -> Iterator[Batch]:
        by_layout: dict[int, list[Tensor]] = {}
        for param in group["params"]:
            if state := self.state.get(param):  # which ZeRO loads without `load_state_dict`
                self._expect_state(param, state)
            layout = self._layout(param, group)
            if state and layout.buffers[0] not in state:
                name = checks.describe(param, group)
                raise BadValue(f"{name} cannot change between Muon's step and AdamW's in a run")
            self._check_blocks(param, group)
            by_layout.setdefault(id(layout), []).append(param)
        for params in by_layout.values():
            yield from split_group(group, params)

    def _foreach(self, batch: Batch) -> None:
        if self._layout(batch.params[0], batch.group) is not _ADAMW:
            batch.is_deferred = True  # so that matrices of all groups share products and exchange
            return
        last_layer.announce(self.state, self._last_layers)
        with foreach.master_weights(batch) as weights:
            _decay_(weights, batch.group)
            _step_adamw_(batch, weights, foreach.widened(batch, batch.grads))

    def _step_deferred(self, batches: list[Batch]) -> None:
        weights: list[matrix_step.Weight] = []
        with ExitStack() as in_float32:
            for batch in batches:
                values = in_float32.enter_context(foreach.master_weights(batch))
                _decay_(values, batch.group)
                weights += self._move_momenta(batch, values)
            matrix_step.step_(weights, self.process_group)

    def _move_momenta(self, batch: Batch, values: list[Tensor]) -> list[matrix_step.Weight]:
        group, grads, (momenta,) = batch.group, foreach.widened(batch, batch.grads), batch.buffers
        torch._foreach_lerp_(momenta, grads, 1 - group["momentum"])
        iteration = Iteration(
            momentum_weight=group["momentum"] if group["nesterov"] else 1.0,
            steps=group["steps"],
            dtype=iteration_dtype(group["precision"], momenta[0]),
        )
        weights = []
        for param, *tensors in zip(batch.params, values, grads, momenta, strict=True):
            split = partial(
                _matrices,
                is_stack=self._is_stack(param, group),
                blocks=group.get("blocks") or 1,
                dim=self._output_dim(param, group),
            )
            settings = (batch.shards or (), split, iteration, float(group["lr"]))
            weights.append(matrix_step.Weight._make((param, *tensors, *settings)))
        return weights


def _matrices(tensor: Tensor, is_stack: bool, blocks: int, dim: int) -> Sequence[Tensor]:
    parts = tensor.chunk(blocks, dim) if blocks > 1 else (tensor,)
    return [matrix for part in parts for matrix in part.unbind()] if is_stack else parts


def _decay_(weights: list[Tensor], group: checks.Group) -> None:
    if group["weight_decay"]:
        torch._foreach_mul_(weights, 1 - float(group["lr"]) * group["weight_decay"])


def _step_adamw_(batch: Batch, weights: list[Tensor], grads: list[Tensor]) -> None:
    group, steps = batch.group, count_step(batch.states)
    beta1, beta2 = checks.betas_of(group)
    scales = foreach.adam_moments_(batch, grads, [1 / (1 - beta2**step) for step in steps])
    sizes = [-float(group["lr"]) / (1 - beta1**step) for step in steps]
    torch._foreach_addcdiv_(weights, batch.buffers[0], scales, sizes)
