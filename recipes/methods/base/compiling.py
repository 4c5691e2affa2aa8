"""Run a method's loss through torch.compile."""

from collections.abc import Callable, Iterable
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from toolkit.errors import BadValue

Mode = Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]
_WITH_CUDA_GRAPHS = ("reduce-overhead", "max-autotune")


class Compiler:
    """Compiles a loss. It wraps no module, so checkpoints and exports do not depend on it."""

    def __init__(self, setting: Literal[True] | Mode, micro_batches: bool) -> None:
        self.mode = "default" if setting is True else setting
        if self.mode not in get_args(Mode):
            modes = ", ".join(get_args(Mode))
            raise BadValue(f"compile is true, false or one of {modes}; got {setting!r}")
        if micro_batches and self.mode in _WITH_CUDA_GRAPHS:
            raise BadValue(
                f"compile={self.mode} replays CUDA graphs, in which one micro-batch would "
                "overwrite another's results: set compile to true, or unset micro_batch_size"
            )
        self.micro_batches = micro_batches
        self._compiled: Callable[..., Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_compiled": None}  # a copy of the method compiles its own

    def set_up(self, micro_batched_modules: Iterable[nn.Module]) -> None:
        """Compile each module that runs on micro-batches, as no graph can span those."""
        if self.micro_batches:
            for module in micro_batched_modules:
                module.compile(mode=self.mode)

    def loss(self, method: Any, *inputs: Any) -> tuple[Tensor, Tensor | None]:
        if self.micro_batches:
            return method.loss(*inputs)
        if self._compiled is None:
            self._compiled = torch.compile(method.loss, mode=self.mode, dynamic=False)
        if self.mode in _WITH_CUDA_GRAPHS:
            if method.trainer.accumulate_grad_batches > 1:
                _copy_gradients(method)
            torch.compiler.cudagraph_mark_step_begin()
        loss, features = self._compiled(*inputs)
        return loss.clone(), features  # callbacks may keep it past the next replay


def _copy_gradients(module: nn.Module) -> None:
    """Copy the gradients out of the CUDA graph's memory, which the next replay reuses."""
    for param in module.parameters():
        if param.grad is not None:
            param.grad = param.grad.clone()
