"""Methods whose teacher is an exponential moving average (EMA) of the student."""

import copy
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from recipes.methods.base.method import Method
from toolkit import WarmupCosine, micro_batched
from toolkit.errors import BadValue

_ROUNDING_ERRORS = "teacher_rounding_errors"  # in a checkpoint


class TeacherMethod(Method):
    """A method with a teacher, which is an EMA of its `backbone` and its `projector`.

    Args:
        momentum: The teacher's momentum at the start and at the end, joined by half a cosine.
    """

    projector: nn.Module

    def __init__(
        self, *args: Any, momentum: tuple[float, float] = (0.99, 1.0), **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        if not all(0 <= value <= 1 for value in momentum):
            raise BadValue(f"momentum must be within [0, 1], got {momentum}")
        self.momentum = WarmupCosine(peak=momentum[0], end=momentum[1])
        self._rounding_errors: dict[str, list[Tensor]] = {}

    def add_teacher(self) -> None:
        """Copy the student. Unless the constructor does so, it happens before the first use."""
        if hasattr(self, "teacher"):
            return
        if not hasattr(self, "projector"):
            raise BadValue(
                f"{type(self).__name__} needs `self.projector`, which its teacher copies"
            )
        student = nn.Sequential(self.backbone, self.projector)
        self.teacher = copy.deepcopy(student).requires_grad_(False)

    def setup(self, stage: str) -> None:
        self.add_teacher()
        super().setup(stage)
        self.teacher[0].to(memory_format=self.layout)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if hasattr(self, "teacher"):
            self._freeze_statistics(self.teacher[0])
        return self

    def adapt_to_channels(self) -> None:
        self.add_teacher()
        self.teacher[0] = copy.deepcopy(self.backbone).requires_grad_(False)

    def micro_batched_modules(self) -> list[nn.Module]:
        return [self.backbone, self.teacher[0]]

    @torch.no_grad()
    def teach(self, images: Tensor) -> Tensor:
        """The teacher's embeddings of these images, without gradients."""
        self.add_teacher()
        backbone, projector = self.teacher
        images = images.contiguous(memory_format=self.layout)
        return projector(micro_batched(backbone, images, self.micro_batch_size))

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        # Here it runs once for each step however many batches that took, and before any save.
        super().optimizer_step(*args, **kwargs)
        self.update_teacher()

    def update_teacher(self) -> None:
        """Move the teacher towards the student, once after each optimizer step."""
        student: list[Tensor] = [*self.backbone.parameters(), *self.projector.parameters()]
        momentum = self.scheduled(self.momentum)
        self.move_average("teacher", list(self.teacher.parameters()), student, momentum)

    @torch.no_grad()
    def move_average(
        self, name: str, averages: list[Tensor], values: list[Tensor], momentum: float
    ) -> None:
        """Move averages towards these values, in at least float32.

        A 16-bit average would round most moves away, so its rounding error is kept under `name`.
        """
        if all(average.itemsize > 2 for average in averages):
            torch._foreach_lerp_(averages, values, 1 - momentum)
            return
        exact = [average.to(torch.float32, copy=True) for average in averages]
        if errors := self._rounding_errors.get(name):
            torch._foreach_add_(exact, [error.to(exact[0].device) for error in errors])
        torch._foreach_lerp_(exact, [value.float() for value in values], 1 - momentum)
        torch._foreach_copy_(averages, exact)
        self._rounding_errors[name] = list(torch._foreach_sub(exact, averages))

    def on_rollback(self) -> None:
        """Forget the rounding errors, as SpikeGuard has put other averages in place."""
        self._rounding_errors = {}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if self._rounding_errors and "optimizer_states" in checkpoint:
            checkpoint[_ROUNDING_ERRORS] = self._rounding_errors

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._rounding_errors = checkpoint.get(_ROUNDING_ERRORS, {})

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        self.add_teacher()
        return super().load_state_dict(state_dict, strict, assign)
