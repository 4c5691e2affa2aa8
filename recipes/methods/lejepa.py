"""LeJEPA (Balestriero and LeCun 2025, arXiv:2511.08544)."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from recipes.distributed import gather, mean_across_ranks
from recipes.methods.base import Method
from recipes.methods.parts import in_float32, mlp
from recipes.support.limits import MAX_WIDTH, check_sizes
from toolkit.errors import BadValue
from toolkit.support.devices import upload

# The integrand is even and has all but vanished at 3, so these knots cover half of it.
_KNOTS, _LAST_KNOT = 17, 3.0


@in_float32
def sigreg_loss(embeddings: Tensor, directions: Tensor) -> Tensor:
    """The distance of views x images x values from a standard Gaussian, over the global batch.

    Along each unit direction, this is the Epps-Pulley statistic N∫|φ̂(t) − φ(t)|²φ(t)dt, which
    compares the characteristic function of the projections with the Gaussian's, φ = exp(−t²/2).
    """
    t = torch.linspace(0, _LAST_KNOT, _KNOTS, dtype=embeddings.dtype, device=embeddings.device)
    angles = (embeddings @ directions.T.to(embeddings))[..., None] * t
    by_rank = gather(torch.stack([angles.cos().mean(dim=1), angles.sin().mean(dim=1)])[None])
    (real, imaginary), gaussian = by_rank.mean(dim=0), (-t.square() / 2).exp()
    errors = ((real - gaussian).square() + imaginary.square()) * gaussian
    return 2 * torch.trapezoid(errors, t).mean() * len(by_rank) * embeddings.shape[1]


@in_float32
def lejepa_loss(embeddings: Tensor, whole: list[bool], directions: Tensor, weight: float) -> Tensor:
    """The distance of each view from the mean of the `whole` ones, mixed with SIGReg."""
    centres = torch.stack([view for view, counts in zip(embeddings, whole, strict=True) if counts])
    distance = (embeddings - centres.mean(dim=0)).square().mean()
    return (1 - weight) * distance + weight * sigreg_loss(embeddings, directions)


class LeJEPA(Method):
    """Pull an image's views together, while the embeddings stay an isotropic Gaussian.

    Views smaller than the largest are local crops: they follow the others, and do not lead.

    Args:
        hidden_dim: The width of the projector's two hidden layers.
        output_dim: The embeddings' width.
        sigreg_weight: The paper's λ. The statistic grows with the global batch.
        directions: How many random directions each step tests.
    """

    view_count = None

    def __init__(
        self,
        *args: Any,
        hidden_dim: int = 2048,
        output_dim: int = 128,
        sigreg_weight: float = 0.05,
        directions: int = 256,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        check_sizes(MAX_WIDTH, hidden_dim=hidden_dim, output_dim=output_dim, directions=directions)
        if not 0 < sigreg_weight < 1:
            raise BadValue(f"sigreg_weight must be between 0 and 1, got {sigreg_weight}")
        self.projector = mlp(self.width, hidden_dim, hidden_dim, output_dim)
        self.sigreg_weight, self._directions_shape = sigreg_weight, (directions, output_dim)

    def directions(self) -> Tensor:
        """Draw the directions to test, which are new at each step and the same on every rank."""
        generator = torch.Generator().manual_seed(self.global_step)
        drawn = torch.randn(self._directions_shape, generator=generator, dtype=torch.float32)
        return upload(normalize(drawn), self.device)

    def step_inputs(self, views: list[Tensor]) -> list[Tensor]:
        return [self.directions()]

    def loss(self, views: list[Tensor], labels: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        (directions,) = inputs or self.step_inputs(views)
        features = [self(view) for view in views]
        embeddings = torch.stack([self.projector(rows) for rows in features])
        sides = [view.shape[-1] for view in views]
        whole = [side == max(sides) for side in sides]
        loss = lejepa_loss(embeddings, whole, directions, self.sigreg_weight)
        return mean_across_ranks(loss), features[0]
