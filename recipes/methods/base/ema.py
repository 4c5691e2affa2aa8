"""Methods whose teacher is an exponential moving average (EMA) of the student."""

import copy
from typing import Any, Self

import torch
from torch import Tensor, nn

from recipes.methods.base.method import Method
from toolkit import WarmupCosine, micro_batched
from toolkit.errors import BadValue


class TeacherMethod(Method):
    """The teacher is an EMA of `backbone` and `projector`.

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

    def add_teacher(self) -> None:
        """Call this once the student is built."""
        student = nn.Sequential(self.backbone, self.projector)
        self.teacher = copy.deepcopy(student).requires_grad_(False)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self._freeze_statistics(self.teacher[0])
        return self

    def adapt_to_channels(self) -> None:
        self.teacher[0] = copy.deepcopy(self.backbone).requires_grad_(False)

    def micro_batched_modules(self) -> list[nn.Module]:
        return [self.backbone, self.teacher[0]]

    @torch.no_grad()
    def teach(self, images: Tensor) -> Tensor:
        backbone, projector = self.teacher
        images = images.contiguous(memory_format=self.layout)
        return projector(micro_batched(backbone, images, self.micro_batch_size))

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        # Here it runs once for each step however many batches that took, and before any save.
        super().optimizer_step(*args, **kwargs)
        student: list[Tensor] = [*self.backbone.parameters(), *self.projector.parameters()]
        with torch.no_grad():
            weight = 1 - self.scheduled(self.momentum)
            torch._foreach_lerp_(list(self.teacher.parameters()), student, weight)
