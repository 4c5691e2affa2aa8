"""Find the weights that Muon must not take for ordinary matrices, from the model's structure."""

from collections.abc import Iterable, Sequence
from typing import Literal

from torch import nn
from torch.nn.parameter import is_lazy

from toolkit.rules.exclusion import excluded_parameters
from toolkit.rules.matching import as_list

Role = Literal["embedding", "head", "stack", "transposed"]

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
    for param in _weights(_heads(model, tables)):
        found[param] = "head"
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


def _with_weights(answers: Iterable[object]) -> list[nn.Module]:
    return [head for head in answers if isinstance(head, nn.Module) and _weights([head])]
