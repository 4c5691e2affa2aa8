"""The step that every optimizer here shares."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from inspect import isgeneratorfunction
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from toolkit.errors import BadValue
from toolkit.optim.engine import loading, originals
from toolkit.optim.engine.backends import Backend, Kernel, backend_for, choose_kernel
from toolkit.optim.engine.batch import Batch, State, StateLayout, split_group
from toolkit.optim.engine.checks import Group, check_non_negative, check_not_captured
from toolkit.optim.engine.fused import FusedUpdate, Operands
from toolkit.optim.engine.plan import Plan
from toolkit.optim.engine.sharding import run_across_shards
from toolkit.optim.engine.traits import Traits


def count_step(states: list[State]) -> list[int]:
    """Advance each tensor's own step number. A tensor without a gradient falls behind."""
    for state in states:
        state["step"] += 1
    return [state["step"] for state in states]


class MultiTensorOptimizer(Optimizer):
    """The base of our optimizers, with state and backends. A subclass needs only `_foreach`.

    An update that needs per-tensor sums (norms, say) is a generator. It yields them once, and reads
    them afterwards: in between, the sums of sharded tensors are added up across processes.
    """

    _buffers: ClassVar[tuple[str, ...]] = ()
    _counters: ClassVar[dict[str, Any]] = {}
    _writes_gradients: ClassVar[bool] = False
    _plan: Plan | None = None
    foreach: bool | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "_foreach" in vars(cls) and "_kernel" not in vars(cls):
            # An inherited kernel would go on running the parent's rule.
            cls._kernel = MultiTensorOptimizer._kernel  # type: ignore[method-assign]

    def __init__(
        self,
        params: ParamsT,
        defaults: Group,
        backend: Backend = "auto",
        maximize: bool = False,
        foreach: bool | None = None,
    ) -> None:
        self.backend, self.foreach = backend_for(backend, foreach), foreach
        if maximize:  # only then, as a distributed checkpoint must have every key of a group
            defaults = defaults | {"maximize": True}
        if defaults.get("lr") is not None:  # or else each group brings its own
            self._check(defaults)
        self._ratios: list[tuple[list[Tensor], Tensor]] = []
        super().__init__(params, defaults)

    @property
    def traits(self) -> Traits:
        return Traits(whole_tensors=isgeneratorfunction(self._foreach))

    def _check(self, group: Group) -> None:
        """Raise on a bad setting."""
        check_non_negative(group, *group.keys() & {"lr", "weight_decay"})

    def _layout(self, param: Tensor, group: Group) -> StateLayout:
        return StateLayout(self._buffers, self._counters)

    def _batches(self, group: Group) -> Iterator[Batch]:
        """Split a group into batches whose tensors share a layout."""
        return split_group(group)

    def _scalars(self, group: Group, params: list[Tensor], states: list[State]) -> list[Any]:
        """Advance each tensor's counters, and return its scalars for this step."""
        return count_step(states) if "step" in self._counters else []

    def _foreach(self, batch: Batch) -> Iterator[Tensor] | None:
        """The update rule."""
        raise NotImplementedError

    def _step_deferred(self, batches: list[Batch]) -> None:
        """Update together the batches that `_foreach` has marked as deferred."""

    def _expect_state(self, param: Tensor, keys: Collection[str]) -> None:
        """Prepare to load a state with these keys, which `_layout` may then follow."""

    def _kernel(self, group: Group) -> str | None:
        """The module, in each package under kernels/, that fuses the rule."""
        return None

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step, after running `closure` if there is one, and return its loss."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._update()
        return loss

    def trust_ratios(self) -> dict[Tensor, Tensor]:
        """The ratio that the last step applied to each parameter: 1 where it is not adapted.

        Empty for an optimizer without layer-wise adaptation.
        """
        return {
            param: ratio
            for params, ratios in self._ratios
            for param, ratio in zip(params, ratios, strict=True)
        }

    @torch._disable_dynamo  # a trace would lose the tensors that kernels know only by address
    def _update(self) -> None:
        # Every check comes before the first weight changes.
        check_not_captured()
        for group in self.param_groups:
            self._check(group)
        plan = self._plan
        found = plan and plan.operands(self, self._kernel_settings())
        if not (plan and found):
            self._plan_and_update(lambda b: choose_kernel(b, self.backend, self._kernel(b.group)))
            return
        for update, operands in zip(plan.updates, found, strict=True):
            for _ in update.run(operands, self._scalars):
                pass  # no tensor of a plan is sharded, so its sums are whole
            written = [p.grad for p in update.params] if self._writes_gradients else update.params
            torch.autograd.graph.increment_version(written)  # type: ignore[arg-type]
        self._ratios = [(u.params, u.ratios) for u in plan.updates if u.ratios is not None]

    def _kernel_settings(self) -> list[Any]:
        of_groups = (
            (self._kernel(g), g.get("kahan"), g.get("maximize")) for g in self.param_groups
        )
        return [self.backend, *of_groups]

    def _plan_and_update(self, kernel_for: Callable[[Batch], Kernel | None]) -> None:
        """Look at every tensor afresh. If all of them suit a kernel as they are, keep the plan."""
        self._plan = None
        batches = [batch for group in self.param_groups for batch in self._batches(group)]
        if self.foreach is False:
            batches = [one for batch in batches for one in batch.one_by_one()]
        by_kernel = defaultdict(list)
        for batch in batches:
            batch.kahan &= not self._writes_gradients
            by_kernel[kernel_for(batch), batch.shards].append(batch)
        for batch in batches:
            if any(layout := self._layout(batch.params[0], batch.group)):
                batch.attach_state(self.state, *layout)

        fused, runs = [], []
        for (kernel, shards), alike in by_kernel.items():
            if kernel is None:
                runs += [(self._run_foreach(batch), shards) for batch in alike]
            else:
                fused.append(update := FusedUpdate(kernel, alike, self._buffers))
                operands = Operands(update.first_addresses, [s for b in alike for s in b.states])
                runs.append((update.run(operands, self._scalars), shards))
        run_across_shards(runs)
        self._step_deferred([batch for batch in batches if batch.is_deferred])

        for batch in batches:
            batch.commit(gradients=self._writes_gradients)
        updates: list[FusedUpdate | Batch] = [*fused, *batches]
        self._ratios = [(u.params, u.ratios) for u in updates if u.ratios is not None]
        if all(kernel for kernel, _ in by_kernel) and all(b.is_in_place for b in batches):
            self._plan = Plan(fused, self, self._kernel_settings())

    def _run_foreach(self, batch: Batch) -> Iterator[Tensor]:
        batch.scalars = self._scalars(batch.group, batch.params, batch.states)
        yield from self._foreach(batch) or ()

    def add_param_group(self, param_group: Group) -> None:
        self._check(self.defaults | param_group)
        super().add_param_group(param_group)
        params = self.param_groups[-1]["params"]
        if len(set(params)) != len(params):
            self.param_groups.pop()
            raise BadValue("a parameter appears twice in one group")

    def load_state_dict(self, state_dict: loading.StateDict) -> None:
        """Load as torch does, but reject state that does not fit, and keep it in float32."""
        states: dict[Tensor, State] = {}

        def take_state(_: Optimizer, saved: loading.StateDict) -> loading.StateDict:
            saved = loading.align(self._in_own_words(saved), self.param_groups)
            for group in saved["param_groups"]:
                self._check(group)
            for param, group, state in loading.saved_states(saved, self.param_groups):
                self._expect_state(param, state.keys())
                states[param] = loading.read_state(state, param, group, *self._layout(param, group))
            return {**saved, "state": {}}

        # As hooks, these two run inside the user's own, and torch never casts the state.
        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(
                lambda _: self.state.update(states), prepend=True
            ),
        ):
            super().load_state_dict(state_dict)

    def _in_own_words(self, saved: loading.StateDict) -> loading.StateDict:
        """A state dict with our names for its settings, if one of `traits.originals` wrote it."""
        return originals.translated(saved, self.traits.originals, self.defaults)

    def __getstate__(self) -> dict[str, Any]:
        own: dict[str, Any] = {"backend": self.backend, "foreach": self.foreach, "_ratios": []}
        return super().__getstate__() | own
