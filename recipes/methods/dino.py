"""DINO (Caron et al. 2021, arXiv:2104.14294)."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, normalize

from recipes.distributed import gather
from recipes.encoder.vit import set_drop_path
from recipes.methods.base.ema import TeacherMethod
from recipes.methods.parts import check_positive, in_float32
from recipes.support.limits import MAX_PROTOTYPES, MAX_WIDTH, check_sizes
from toolkit import WarmupConstant
from toolkit.errors import BadValue


@in_float32
def dino_loss(
    student: Tensor,
    teacher: Tensor,
    centre: Tensor,
    temperature: float,
    teacher_temperature: float | Tensor,
) -> Tensor:
    """Cross-entropy from each teacher view to every other student view; views x images x logits."""
    targets = ((teacher - centre) / teacher_temperature).softmax(dim=-1)
    log_predictions = (student / temperature).log_softmax(dim=-1)
    pairs = -targets.flatten(1) @ log_predictions.flatten(1).T / student.shape[1]
    return (pairs.sum() - pairs.diagonal().sum()) / (pairs.numel() - len(teacher))


class Head(nn.Module):
    """An MLP, then the cosine similarity to each prototype."""

    def __init__(self, widths: list[int], prototypes: int, batch_norm: bool) -> None:
        super().__init__()
        self.mlp = nn.Sequential()
        for inputs, outputs in pairwise(widths[:-1]):
            norm = nn.BatchNorm1d(outputs) if batch_norm else nn.Identity()
            self.mlp += nn.Sequential(nn.Linear(inputs, outputs), norm, nn.GELU())
        self.mlp.append(nn.Linear(widths[-2], widths[-1]))
        for layer in self.mlp:
            if isinstance(layer, nn.Linear):
                nn.init.trunc_normal_(layer.weight, std=0.02)
                nn.init.zeros_(layer.bias)
        self.prototypes = nn.Parameter(normalize(torch.randn(prototypes, widths[-1])))

    def forward(self, features: Tensor) -> Tensor:
        return linear(normalize(self.mlp(features)), normalize(self.prototypes))


class DINO(TeacherMethod):
    """Self-distillation. The teacher sees the first two views; any more are the local crops.

    Args:
        hidden_dim: The width of the head's two hidden layers.
        output_dim: The width of its bottleneck.
        prototypes: The number of logits.
        batch_norm: Use BatchNorm in the head.
        temperature: The student's temperature.
        teacher_temperature: The teacher's temperature, before and after its warm-up.
        temperature_warmup_epochs: The length of that warm-up.
        centre_momentum: The momentum of the running mean of the teacher's logits.
        frozen_prototype_epochs: The prototypes stand still for this long.
        drop_path: The rate of stochastic depth in a ViT's last block, for the student alone.
    """

    view_count = None
    prefers_teacher = True
    running_centre: Tensor
    logits_sum: Tensor  # of the teacher's mean logits, over the batches of this step
    batches: Tensor

    def __init__(
        self,
        *args: Any,
        hidden_dim: int = 2048,
        output_dim: int = 256,
        prototypes: int = 4096,
        batch_norm: bool = False,
        temperature: float = 0.1,
        teacher_temperature: tuple[float, float] = (0.04, 0.07),
        temperature_warmup_epochs: float = 0,
        centre_momentum: float = 0.9,
        frozen_prototype_epochs: int = 1,
        drop_path: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        check_sizes(MAX_WIDTH, hidden_dim=hidden_dim, output_dim=output_dim)
        check_sizes(MAX_PROTOTYPES, prototypes=prototypes)
        check_positive(temperature=temperature, teacher_temperature=min(teacher_temperature))
        widths = [self.width, hidden_dim, hidden_dim, output_dim]
        self.projector: Head = Head(widths, prototypes, batch_norm)
        self.register_buffer("running_centre", torch.zeros(prototypes))
        self.register_buffer("logits_sum", torch.zeros(prototypes), persistent=False)
        self.register_buffer("batches", torch.zeros(()), persistent=False)
        self.temperature, self.centre_momentum = temperature, centre_momentum
        start, peak = teacher_temperature
        self.sharpness = WarmupConstant(
            warmup_epochs=temperature_warmup_epochs, start=start, peak=peak
        )
        self.frozen_prototype_epochs = frozen_prototype_epochs
        self.add_teacher()
        if not 0 <= drop_path < 1:
            raise BadValue(f"drop_path must be in [0, 1), got {drop_path}")
        if drop_path:
            set_drop_path(self.backbone, drop_path)

    def step_inputs(self, views: list[Tensor]) -> list[Tensor]:
        dtype = torch.promote_types(self.running_centre.dtype, torch.float32)
        return [torch.full((), self.scheduled(self.sharpness), dtype=dtype, device=self.device)]

    def loss(self, views: list[Tensor], labels: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        (teacher_temperature,) = inputs or self.step_inputs(views)
        features = [self(view) for view in views]
        student = torch.stack([self.projector(rows) for rows in features])
        teacher = torch.stack([self.teach(view) for view in views[:2]])
        temperatures = self.temperature, teacher_temperature
        loss = dino_loss(student, teacher, self.running_centre, *temperatures)
        mean = gather(teacher.to(self.running_centre.dtype).mean(dim=(0, 1))[None]).mean(dim=0)
        self.logits_sum.add_(mean)
        self.batches.add_(1)
        return loss, features[0]

    def update_teacher(self) -> None:
        super().update_teacher()
        # A step that NonFiniteGuard has undone counts no batches.
        mean = (self.logits_sum / self.batches).where(self.batches > 0, self.running_centre)
        self.move_average("centre", [self.running_centre], [mean], self.centre_momentum)
        torch._foreach_zero_([self.logits_sum, self.batches])

    def on_after_backward(self) -> None:
        # Dropping the gradient, unlike freezing, leaves DDP no unused parameter.
        if self.current_epoch < self.frozen_prototype_epochs:
            self.projector.prototypes.grad = None
