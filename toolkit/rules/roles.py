"""Find the weights that Muon must not take for ordinary matrices, from the model's structure."""

from collections.abc import Iterable, Sequence

from torch import nn
from torch.nn.parameter import is_lazy

from toolkit.rules.exclusion import excluded_parameters
from toolkit.rules.matching import as_list
from toolkit.rules.names import unwrap
from toolkit.support.group_roles import Role

_NAME_THE_HEAD = ("get_output_embeddings", "get_classifier")  # in transformers, and in timm


def roles(model: nn.Module) -> dict[nn.Parameter, Role]:
    """The role of each embedding table and head. A head that is tied to a table is a table."""
    modules = list(model.modules())
    tables = _weights([m for m in modules if isinstance(m, nn.Embedding | nn.EmbeddingBag)])
    kernels = set(_weights([m for m in modules if hasattr(m, "kernel_size")]))
    found: dict[nn.Parameter, Role] = {
        param: "stack" for param in _weights([model]) if param.ndim == 3 and param not in kernels
    }
    # GPT-2's linear layer, which has a column for each output.
    for param in _weights(
        [m for m in modules if type(m).__name__ == "Conv1D" and hasattr(m, "nf")]
    ):
        found[param] = "transposed"
    heads = _heads(model, tables)
    for param in _weights(heads):
        found[param] = "head"
    if not heads:
        found |= dict.fromkeys(_weights(_last_layer(model)), "last_layer")
    for param in tables:
        found[param] = "embedding"
    return found


def _weights(modules: Iterable[nn.Module]) -> list[nn.Parameter]:
    params = (param for module in modules for param in module.parameters())
    return [param for param in params if not is_lazy(param) and param.ndim > 1]


def _heads(model: nn.Module, tables: list[nn.Parameter]) -> Sequence[nn.Module]:
    """The output heads that a model names, or else a layer with an output per token or label."""
    getters = (getattr(module, name, None) for module in model.modules() for name in _NAME_THE_HEAD)
    answers = (head for getter in getters if callable(getter) for head in as_list(getter()))
    if named := _with_weights(answers):
        return named
    sizes = {len(table) for table in set(tables) - excluded_parameters(model)}  # not positions
    sizes |= {getattr(module, "num_labels", 0) for module in model.modules()}
    layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    fitting = [layer for layer in layers if layer.out_features in sizes]
    # A hidden layer may have such a size by chance, but then each block has one.
    return fitting if len(fitting) == 1 else [layer for layer in layers[-1:] if layer in fitting]


def _last_layer(model: nn.Module) -> list[nn.Module]:
    """The layer that ends a model, unless it may be part of a block or the model has no head."""
    if any(hasattr(unwrap(model), name) for name in _NAME_THE_HEAD):
        return []
    layers = [m for m in model.modules() if any(p.requires_grad for p in m.parameters(False))]
    if not layers or not _maps_features(last := layers[-1]):
        return []
    weights = _weights([model])
    shapes = [weight.shape for weight in weights if weight.requires_grad]
    # Blocks repeat their shapes.
    is_unique = all(shapes.count(weight.shape) == 1 for weight in _weights([last]))
    return [last] if is_unique and len(weights) > 1 else []


def _maps_features(layer: nn.Module) -> bool:
    is_pointwise = isinstance(layer, nn.modules.conv._ConvNd) and set(layer.kernel_size) == {1}
    return isinstance(layer, nn.Linear) or is_pointwise


def _with_weights(answers: Iterable[object]) -> list[nn.Module]:
    return [head for head in answers if isinstance(head, nn.Module) and _weights([head])]
