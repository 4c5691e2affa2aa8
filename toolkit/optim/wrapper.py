"""LARC's gradient scaling around any optimizer, as solo-learn and Lightning Bolts have it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from toolkit.errors import BadType
from toolkit.optim.engine import checks, foreach, loading
from toolkit.optim.engine.backends import Backend, check_backend
from toolkit.optim.engine.base import MultiTensorOptimizer
from toolkit.optim.engine.batch import Batch, State, state_dtype
from toolkit.optim.engine.traits import Traits
from toolkit.optim.lars import Scalars
from toolkit.support.workspace import Workspace

# State that torch's optimizers keep in the shape of its parameter.
_ELEMENTWISE = {"momentum_buffer", "exp_avg", "exp_avg_sq", "exp_inf", "square_avg"}
_SETTINGS = ("optim", "eta", "clip", "eps", "exclude_bias_n_norm", "backend")


def _inner(name: str) -> Any:
    # Lightning must not see the inner `_step_supports_amp_scaling`, so there is no __getattr__.
    return property(
        lambda self: getattr(self.optim, name), lambda self, value: setattr(self.optim, name, value)
    )


class LARSWrapper(MultiTensorOptimizer):
    """Replace each gradient by q(g + λw), then step `optimizer` with its own decay off.

    q = η‖w‖/(‖g‖ + λ‖w‖ + ε). Groups, state and the state dict are the inner optimizer's.

    Args:
        optimizer: Any torch optimizer. It is kept as `optim`.
        eta: η.
        clip: q ← min(q/γ, 1).
        eps: ε.
        exclude_bias_n_norm: In groups with no `adapt` key, neither decay nor adapt tensors of at
            most one dimension.
        backend: The backend that scales the gradients.
    """

    _writes_gradients = True

    param_groups = _inner("param_groups")
    state = _inner("state")
    defaults = _inner("defaults")
    register_state_dict_pre_hook = _inner("register_state_dict_pre_hook")
    register_state_dict_post_hook = _inner("register_state_dict_post_hook")
    register_load_state_dict_pre_hook = _inner("register_load_state_dict_pre_hook")
    register_load_state_dict_post_hook = _inner("register_load_state_dict_post_hook")

    def __init__(
        self,
        optimizer: Optimizer,
        eta: float = 1e-3,
        clip: bool = False,
        eps: float = 1e-8,
        exclude_bias_n_norm: bool = False,
        *,
        backend: Backend = "auto",
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise BadType(
                f"LARSWrapper wraps an optimizer, not a {type(optimizer).__name__}. In an "
                "Optimization, give it as `wrapper` and the inner optimizer as `optimizer`"
            )
        check_backend(backend)
        checks.check_non_negative({"eta": eta, "eps": eps}, "eta", "eps")
        self.optim = optimizer
        self.eta, self.clip, self.eps = eta, clip, eps
        self.exclude_bias_n_norm = exclude_bias_n_norm
        self.backend = backend
        for group in self.param_groups:
            self._check(group)
        # Optimizer.__init__ would replace the groups; this sets up only the hooks.
        self.__setstate__({"_ratios": []})

    @property
    def traits(self) -> Traits:
        return Traits(
            adapts=True,
            whole_tensors=True,
            settings={"eta": self.eta, "clip": self.clip, "eps": self.eps},
            exclusion=self.exclude_bias_n_norm or None,
        )

    def _check(self, group: checks.Group) -> None:
        checks.check_non_negative({"weight_decay": 0} | group, "lr", "weight_decay")

    def _scalars(
        self, group: checks.Group, params: list[Tensor], states: list[State]
    ) -> list[Scalars]:
        adapted = foreach.adapted(params, group, self.exclude_bias_n_norm)
        lr, shared = float(group["lr"]), (self.eta, self.eps, self.clip)
        scalars = {
            adapt: Scalars(lr, foreach.decay_of(group, adapt), adapt, *shared)
            for adapt in set(adapted)
        }
        return [scalars[adapt] for adapt in adapted]

    def _kernel(self, group: checks.Group) -> str:
        return "wrapper"

    def _foreach(self, batch: Batch) -> Iterator[Tensor]:
        scaled = Workspace(batch.grads, state_dtype(batch.dtype))
        yield from foreach.larc_(batch, foreach.widened(batch, batch.weights), scaled)
        torch._foreach_copy_(batch.grads, scaled.tensors)

    def _update(self) -> None:
        super()._update()
        decays = [(g, g["weight_decay"]) for g in self.param_groups if "weight_decay" in g]
        for group, _ in decays:
            group["weight_decay"] = 0.0
        try:
            self.optim.step()
        finally:
            for group, decay in decays:
                group["weight_decay"] = decay

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optim.zero_grad(set_to_none)

    def add_param_group(self, param_group: checks.Group) -> None:
        self._check(self.defaults | param_group)
        self.optim.add_param_group(param_group)

    def state_dict(self) -> loading.StateDict:
        return self.optim.state_dict()

    def load_state_dict(self, state_dict: loading.StateDict) -> None:
        def check(_: Optimizer, saved: loading.StateDict) -> loading.StateDict:
            saved = loading.align(saved, self.param_groups)
            for param, group, state in loading.saved_states(saved, self.param_groups):
                names = [name for name in _ELEMENTWISE if state.get(name) is not None]
                loading.check_shapes(state, names, param, group)
            return saved

        with self.optim.register_load_state_dict_pre_hook(check):
            self.optim.load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _SETTINGS} | {"_ratios": []}
