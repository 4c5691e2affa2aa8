"""Find out which parameter each numbered entry of a plain optimizer's state belongs to."""

import re
from typing import Any

from torch import Tensor, nn

from toolkit.errors import BadValue
from toolkit.optim.engine.loading import StateDict
from toolkit.optimization.build.assembly import Assembly
from toolkit.rules.matching import Matcher
from toolkit.rules.names import without_wrappers

Owners = dict[Any, nn.Parameter]  # by the entry's key
_FACTORED = re.compile(r"row|col|_sq_[rc]$")


def with_names(saved: StateDict, assembly: Assembly) -> tuple[StateDict, str]:
    """The state dict with `param_names`, and a few words on how they were found."""
    groups, state = saved["param_groups"], saved["state"]
    keys = [key for group in groups for key in group["params"]]
    if (order := assembly.optimization.saved_order) is not None:
        owners, how = _as_stated(order, keys, assembly), "in the order of saved_order"
    elif named := _by_name(groups, assembly):
        owners, how = named, "by its parameters' names"
    else:
        owners, how = _by_shape(saved, assembly), "by its parameters' shapes"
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
        matcher = Matcher(assembly.module, assembly.names)
        found = (matcher.require(text, "saved_order's") for text in order)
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
    """Match saved entries to parameters by names, which may be those within a submodule."""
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


def _by_shape(saved: StateDict, assembly: Assembly) -> Owners:
    """Match saved entries to parameters by unique shapes. Equal ones could be swapped unseen."""
    owners: Owners = {}
    for group in saved["param_groups"]:
        for key in filter(saved["state"].__contains__, group["params"]):
            fitting = [param for param in assembly.names if _fits(saved["state"][key], param)]
            if len(fitting) != 1 or any(fitting[0] is taken for taken in owners.values()):
                raise BadValue(
                    "the checkpoint's optimizer names no parameters, and their shapes do not tell "
                    "them apart. State the order in which it was given them: saved_order=['*'] "
                    "for self.parameters(), or patterns as in Optimization(saved_order=['head.*', "
                    "'body.*']). A function from the module to the old groups serves too"
                )
            owners[key] = fitting[0]
    return owners
