"""Build a model without drawing its random weights, which takes most of the time."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_DRAWS: set[Any] = {Tensor.normal_, Tensor.uniform_, Tensor.erfinv_}
_DRAWS |= {nn.init.normal_, nn.init.uniform_, nn.init.kaiming_uniform_}


class UndrawnWeights(TorchFunctionMode):
    """A mode in which parameters get zeros in place of random values. Load all of them next.

    The meta device would be quicker still, but lose the buffers that no state dict holds.
    """

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        target = args[0] if args else kwargs.get("tensor")
        if func in _DRAWS and isinstance(target, nn.Parameter):
            target.detach().zero_()
            return target
        return func(*args, **kwargs)
