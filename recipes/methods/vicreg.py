"""VICReg (Bardes, Ponce and LeCun 2022, arXiv:2105.04906)."""

from typing import Any

from torch import Tensor
from torch.nn.functional import mse_loss, relu

from recipes.distributed import gather
from recipes.methods.base import Method
from recipes.methods.parts import in_float32, mlp
from recipes.support.limits import MAX_WIDTH, check_sizes


@in_float32
def vicreg_loss(first: Tensor, second: Tensor, weights: tuple[float, float, float]) -> Tensor:
    """Invariance, variance and covariance, scaled as in the authors' implementation."""
    loss = weights[0] * mse_loss(first, second)
    for rows in (first, second):
        centred = rows - rows.mean(dim=0)
        covariance = centred.T @ centred / (len(rows) - 1)
        variances = covariance.diagonal()
        flatness = relu(1 - (variances + 1e-4).sqrt()).mean() / 2
        redundancy = (covariance.square().sum() - variances.square().sum()) / len(variances)
        loss = loss + weights[1] * flatness + weights[2] * redundancy
    return loss


class VICReg(Method):
    """Pull two views together, while each dimension stays spread out and uncorrelated.

    Args:
        hidden_dim: The width of the expander's two hidden layers.
        output_dim: The embeddings' width.
        weights: The weights of the invariance, variance and covariance terms.
    """

    def __init__(
        self,
        *args: Any,
        hidden_dim: int = 2048,
        output_dim: int = 2048,
        weights: tuple[float, float, float] = (25.0, 25.0, 1.0),
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        check_sizes(MAX_WIDTH, hidden_dim=hidden_dim, output_dim=output_dim)
        self.projector = mlp(self.width, hidden_dim, hidden_dim, output_dim)
        self.weights = weights

    def loss(self, views: list[Tensor], labels: Tensor) -> tuple[Tensor, Tensor]:
        features = [self(view) for view in views]
        first, second = (gather(self.projector(rows)) for rows in features)
        return vicreg_loss(first, second, self.weights), features[0]
