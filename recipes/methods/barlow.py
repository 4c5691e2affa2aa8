"""Barlow Twins (Zbontar et al. 2021, arXiv:2103.03230)."""

from typing import Any

from torch import Tensor
from torch.nn.functional import batch_norm

from recipes.distributed import gather
from recipes.methods.base import Method
from recipes.methods.parts import check_positive, in_float32, mlp
from recipes.support.limits import MAX_WIDTH, check_sizes


@in_float32
def barlow_loss(first: Tensor, second: Tensor, off_diagonal_weight: float) -> Tensor:
    """The distance of the two views' cross-correlation matrix from the identity."""
    first, second = (batch_norm(rows, None, None, training=True) for rows in (first, second))
    correlation = first.T @ second / len(first)
    diagonal = correlation.diagonal()
    redundancy = correlation.square().sum() - diagonal.square().sum()
    return (1 - diagonal).square().sum() + off_diagonal_weight * redundancy


class BarlowTwins(Method):
    """Make each dimension agree across views, and differ from the other dimensions.

    Args:
        hidden_dim: The width of the projector's two hidden layers.
        output_dim: The embeddings' width.
        off_diagonal_weight: The paper's λ.
        loss_scale: Multiplies the loss. Under LARS it matters to unadapted parameters only.
    """

    def __init__(
        self,
        *args: Any,
        hidden_dim: int = 2048,
        output_dim: int = 2048,
        off_diagonal_weight: float = 0.0051,
        loss_scale: float = 0.1,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        check_sizes(MAX_WIDTH, hidden_dim=hidden_dim, output_dim=output_dim)
        check_positive(loss_scale=loss_scale)
        self.projector = mlp(self.width, hidden_dim, hidden_dim, output_dim)
        self.off_diagonal_weight, self.loss_scale = off_diagonal_weight, loss_scale

    def loss(self, views: list[Tensor], labels: Tensor) -> tuple[Tensor, Tensor]:
        features = [self(view) for view in views]
        first, second = (gather(self.projector(rows)) for rows in features)
        return self.loss_scale * barlow_loss(first, second, self.off_diagonal_weight), features[0]
