"""SimCLR (Chen et al. 2020, arXiv:2002.05709)."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from recipes.distributed import gather, mean_across_ranks, own_rank
from recipes.methods.base import Method
from recipes.methods.base.info_nce import info_nce
from recipes.methods.parts import check_positive, in_float32, mlp
from recipes.support.limits import MAX_WIDTH, check_sizes


@in_float32
def nt_xent_loss(
    first: Tensor, second: Tensor, temperature: float, *, rank: int | None = None
) -> Tensor:
    """NT-Xent: each view must pick its partner out from all the other views of the batch.

    With a `rank`, these are that process's images, and the others' views are candidates too.
    """
    embeddings = normalize(torch.cat([first, second]))
    candidates = embeddings if rank is None else gather(embeddings)
    own = torch.arange(len(embeddings), device=first.device) + (rank or 0) * len(embeddings)
    return info_nce(embeddings, candidates, temperature, own.roll(len(first)), own)


class SimCLR(Method):
    """Contrast two views of an image with the rest of the global batch.

    Args:
        hidden_dim: The projector's hidden width.
        output_dim: The embeddings' width.
        temperature: Divides the cosine similarities.
        batch_norm: Use BatchNorm in the projector, as the paper does and solo-learn does not.
    """

    def __init__(
        self,
        *args: Any,
        hidden_dim: int = 2048,
        output_dim: int = 256,
        temperature: float = 0.2,
        batch_norm: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        check_sizes(MAX_WIDTH, hidden_dim=hidden_dim, output_dim=output_dim)
        check_positive(temperature=temperature)
        if batch_norm:
            self.projector = mlp(self.width, hidden_dim, output_dim)
        else:
            self.projector = nn.Sequential(
                nn.Linear(self.width, hidden_dim), nn.ReLU(), nn.Linear(hidden_dim, output_dim)
            )
        self.temperature = temperature

    def loss(self, views: list[Tensor], labels: Tensor) -> tuple[Tensor, Tensor]:
        features = [self(view) for view in views]
        first, second = map(self.projector, features)
        loss = nt_xent_loss(first, second, self.temperature, rank=own_rank())
        return mean_across_ranks(loss), features[0]
