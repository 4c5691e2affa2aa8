"""The roles by which a group tells Muon which of its weights are no ordinary matrices.

The roles are an attribute of an empty OrderedDict, as torch keeps a state dict's metadata. Any
optimizer stores its groups, and a distributed checkpoint without one of their keys would not load.
"""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, Literal

from torch import Tensor

# A last layer is a head that its model does not name.
Role = Literal["embedding", "head", "last_layer", "stack", "transposed"]
FOR_ADAMW = ("embedding", "head", "last_layer")
MARKED = "marked"  # in the name of a group that marks such as `_no_weight_decay` have split off


def add_roles(group: dict[str, Any], roles: Mapping[Any, Role]) -> None:
    carrier = group["roles"] = OrderedDict()
    members = zip(group["params"], group["param_names"], strict=True)
    vars(carrier)["by_name"] = {name: roles[param] for param, name in members if param in roles}
    vars(carrier)["by_id"] = {id(param): role for param, role in roles.items()}


def roles_in(group: Mapping[str, Any]) -> dict[Tensor, Role]:
    if not hasattr(carrier := group.get("roles"), "by_name"):
        return {}
    params, names, roles = group["params"], group["param_names"], vars(carrier)
    if len(params) == len(names):  # also in a deep copy
        members = zip(params, names, strict=True)
        return {
            param: roles["by_name"][name] for param, name in members if name in roles["by_name"]
        }
    # ZeRO leaves a rank some of a group's parameters, and all of its names.
    return {param: roles["by_id"][id(param)] for param in params if id(param) in roles["by_id"]}
