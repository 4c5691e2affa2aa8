"""BYOL (Grill et al. 2020, arXiv:2006.07733)."""

from typing import Any

from torch import Tensor
from torch.nn.functional import normalize

from recipes.methods.base.ema import TeacherMethod
from recipes.methods.parts import in_float32, mlp
from recipes.support.limits import MAX_WIDTH, check_sizes


@in_float32
def byol_loss(predictions: Tensor, targets: Tensor) -> Tensor:
    """The squared distance between unit vectors."""
    return (normalize(predictions) - normalize(targets)).square().sum(dim=1).mean()


class BYOL(TeacherMethod):
    """Predict the teacher's embedding of one view from the other view.

    Args:
        hidden_dim: The hidden width of the projector and the predictor.
        output_dim: The embeddings' width.
    """

    def __init__(
        self, *args: Any, hidden_dim: int = 4096, output_dim: int = 256, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        check_sizes(MAX_WIDTH, hidden_dim=hidden_dim, output_dim=output_dim)
        self.projector = mlp(self.width, hidden_dim, output_dim)
        self.predictor = mlp(output_dim, hidden_dim, output_dim)
        self.add_teacher()

    def loss(self, views: list[Tensor], labels: Tensor) -> tuple[Tensor, Tensor]:
        features = [self(view) for view in views]
        p1, p2 = (self.predictor(self.projector(rows)) for rows in features)
        z1, z2 = map(self.teach, views)
        return byol_loss(p1, z2) + byol_loss(p2, z1), features[0]
