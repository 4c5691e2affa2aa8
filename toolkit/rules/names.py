"""Names of modules and parameters as the user wrote them, without the wrappers' additions."""

from collections.abc import Iterator

from torch import nn

# The children under which torch.compile, activation checkpointing and FSDP1 keep a module.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def without_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPED)


def unwrap(module: nn.Module) -> nn.Module:
    if isinstance(module, _PARALLEL):
        return unwrap(module.module)
    for name in _WRAPPED:
        if name in module._modules and (wrapped := module._modules[name]) is not None:
            return unwrap(wrapped)
    return module


def children(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    # Not named_children(), which hides the second name of a shared module.
    for name, child in module._modules.items():
        if child is not None:
            yield join(prefix, name), unwrap(child)


def named_modules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Every module under each of its names."""
    waiting = [(prefix, unwrap(module))]
    while waiting:
        name, module = waiting.pop()
        yield name, module
        if module._modules:
            waiting += reversed(list(children(module, name)))


def own_parameters(module: nn.Module) -> list[tuple[str, nn.Parameter]]:
    """A module's own parameters, under each of their names. `named_parameters` is far slower."""
    return [(name, param) for name, param in module._parameters.items() if param is not None]


def parameter_names(module: nn.Module) -> dict[nn.Parameter, list[str]]:
    """Every parameter once, in the model's order. A tied one has several names."""
    names: dict[nn.Parameter, list[str]] = {}
    for prefix, owner in named_modules(module):
        for name, param in own_parameters(owner):
            names.setdefault(param, []).append(join(prefix, name))
    return names
