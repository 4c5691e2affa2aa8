"""Find out which parameter each numbered entry of a plain optimizer's state belongs to."""

import math
import re
import reprlib
from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor, nn

from toolkit.errors import BadValue
from toolkit.optim.engine.loading import StateDict
from toolkit.optimization.building import CONFIGURED, Assembly
from toolkit.rules.matching import matching
from toolkit.rules.naming import without_wrappers

Owners = dict[Any, nn.Parameter]  # by the entry's key
_FACTORED = re.compile(r"row|col|_sq_[rc]$")
_MAX_CASES = 5000


def with_names(saved: StateDict, assembly: Assembly) -> tuple[StateDict, str]:
    """The state dict with `param_names`, and a few words on how they were found."""
    groups, state = saved["param_groups"], saved["state"]
    keys = [key for group in groups for key in group["params"]]
    if (order := assembly.optimization.saved_order) is not None:
        owners, how = _as_stated(order, keys, assembly), "in the order of saved_order"
    elif named := _by_name(groups, assembly):
        owners, how = named, "by its parameters' names"
    else:
        owners = _Search(saved, assembly).result()
        how = (
            "by shape, taking each group's parameters to be in the model's order (if they were "
            "not, give saved_order)"
        )
    for key, param in owners.items():
        if not _fits(state.get(key), param):
            raise BadValue(
                f"entry {key} of the checkpoint's optimizer does not have the shape "
                f"{tuple(param.shape)} of {assembly.names[param][0]}: check saved_order"
            )
    named_groups = [
        group
        | {
            "params": (known := [key for key in group["params"] if key in owners]),
            "param_names": [assembly.names[owners[key]][0] for key in known],
        }
        for group in groups
    ]
    return saved | {"param_groups": named_groups}, how


def _as_stated(order: Any, keys: list[Any], assembly: Assembly) -> Owners:
    if callable(order):
        params = _flattened(order(assembly.module))
        if not all(param in assembly.names for param in params):
            raise BadValue("saved_order gave parameters that this Optimization does not train")
    else:
        found = (matching(text, assembly.module, assembly.names, "saved_order's") for text in order)
        params = list(dict.fromkeys(param for some in found for param in some))
    if len(params) != len(keys):
        params = [param for param in params if param.requires_grad]
    if len(params) != len(keys):
        raise BadValue(
            f"saved_order names {len(params)} trainable parameters, but the checkpoint's "
            f"optimizer held {len(keys)}"
        )
    return dict(zip(keys, params, strict=True))


def _flattened(given: Any) -> list[Any]:
    """The parameters of an optimizer, of a group, or of a list of groups or of parameters."""
    if isinstance(given, Tensor):
        return [given]
    if isinstance(given, str):  # a name may stand beside each
        return []
    if isinstance(given, dict):
        return _flattened(given["params"])
    return [param for item in getattr(given, "param_groups", given) for param in _flattened(item)]


def _by_name(groups: list[dict[str, Any]], assembly: Assembly) -> Owners | None:
    """The names may be those within a submodule."""
    if not all("param_names" in group for group in groups):
        return None
    pairs = (zip(group["params"], group["param_names"], strict=True) for group in groups)
    saved = {key: without_wrappers(name) for pair in pairs for key, name in pair}
    params = {name: param for param, names in assembly.names.items() for name in names}
    first = next(iter(saved.values()))
    prefixes = [name.removesuffix(first) for name in params if f".{name}".endswith(f".{first}")]
    fitting = [p for p in prefixes if all(p + name in params for name in saved.values())]
    if "" not in fitting and len(fitting) != 1:
        return None
    return {key: params[min(fitting) + name] for key, name in saved.items()}


def _fits(entry: dict[str, Any] | None, param: Tensor) -> bool:
    tensors = {k: v for k, v in (entry or {}).items() if isinstance(v, Tensor) and k != "step"}
    shaped = not any(map(_FACTORED.search, tensors)) and "func_evals" not in (entry or {})
    return not (tensors and shaped) or any(v.shape == param.shape for v in tensors.values())


class _Search:
    """Deal the model's parameters out to the saved groups, in order, in every way that fits."""

    def __init__(self, saved: StateDict, assembly: Assembly) -> None:
        self.groups, self.state, self.assembly = saved["param_groups"], saved["state"], assembly
        self.params = list(assembly.names)
        self.homes = {
            p: g[CONFIGURED] for g in assembly.optimizer.param_groups for p in g["params"]
        }
        self.top_now = max((home.get("lr", 0) for home in self.homes.values()), default=0)
        self.top_then = max(map(_peak, self.groups))

    def result(self) -> Owners:
        ways = self._ways(lambda *_: True, lambda param: not param.requires_grad)
        if len(ways) > 1:  # the rules may tell the groups apart as the old code did
            ways = self._ways(self._same_settings, lambda param: not param.requires_grad) or ways
        ways = ways or self._ways(lambda *_: True, lambda _: True) or self._by_shape_alone()
        if len(ways) == 1:
            return ways[0]
        if not self.state:
            return {}
        self._refuse("fit them in several ways" if ways else "do not fit them in the model's order")

    def _ways(
        self, suits: Callable[[dict[str, Any], Any], bool], may_skip: Callable[[Any], bool]
    ) -> list[Owners]:
        """None, one or two. Ways that differ only in entries without state count as one."""
        cases: dict[tuple[int, ...], list[Owners]] = {(0,) * len(self.groups): [{}]}
        entries = sum(len(group["params"]) for group in self.groups)
        for index, param in enumerate(self.params):
            suited = [place for place, group in enumerate(self.groups) if suits(group, param)]
            following: dict[tuple[int, ...], list[Owners]] = {}
            for dealt, ways in cases.items():
                if may_skip(param) and entries - sum(dealt) < len(self.params) - index:
                    self._join(following.setdefault(dealt, []), ways)
                for place in suited:
                    for key in self.groups[place]["params"][dealt[place] : dealt[place] + 1]:
                        if _fits(self.state.get(key), param):
                            more = (*dealt[:place], dealt[place] + 1, *dealt[place + 1 :])
                            longer = [way | {key: param} for way in ways]
                            self._join(following.setdefault(more, []), longer)
            if len(cases := following) > _MAX_CASES:
                return [{}, {}]
        return cases.get(tuple(len(group["params"]) for group in self.groups), [])

    def _join(self, kept: list[Owners], ways: list[Owners]) -> None:
        for way in ways:
            if not kept or (
                len(kept) == 1 and any(kept[0].get(k) is not way.get(k) for k in self.state)
            ):
                kept.append(way)

    def _same_settings(self, group: dict[str, Any], param: Any) -> bool:
        if (home := self.homes.get(param)) is None:
            return True
        # As shares of the highest, since the lr has not been scaled yet.
        same_lr = math.isclose(
            _peak(group) * self.top_now, home.get("lr", 0) * self.top_then, rel_tol=1e-6
        )
        return same_lr and group.get("weight_decay", 0) == home.get("weight_decay", 0)

    def _by_shape_alone(self) -> list[Owners]:
        """Any order will do if no two shapes are alike."""
        keys = [key for group in self.groups for key in group["params"] if key in self.state]
        fitting = {key: [p for p in self.params if _fits(self.state[key], p)] for key in keys}
        owners = {key: params[0] for key, params in fitting.items() if len(params) == 1}
        return [owners] if len(set(owners.values())) == len(keys) else []

    def _refuse(self, reason: str) -> NoReturn:
        sizes = reprlib.repr([len(group["params"]) for group in self.groups])
        raise BadValue(
            f"the checkpoint's optimizer names no parameters, and its groups of {sizes} {reason}, "
            "so its state cannot be matched for certain. State the order in which it was given "
            'them, by name or pattern: Optimization(saved_order=["head.*", "body.*"]). A '
            "function from the module to the old groups serves too"
        )


def _peak(group: dict[str, Any]) -> float:
    return float(group.get("initial_lr") or group.get("lr") or 0) * group.get("lr_scale", 1)
