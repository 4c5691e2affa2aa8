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
def nt_xent_loss(*views: Tensor, temperature: float, rank: int | None = None) -> Tensor:
    """NT-Xent: each view must pick each other view of its image out from the other images' views.

    With more than two views, this is SimCLR's multi-crop loss of Caron et al. 2020
    (arXiv:2006.09882). With a `rank`, these are that process's images, and the other processes'
    views are negatives too.
    """
    embeddings = normalize(torch.cat(views))
    candidates = embeddings if rank is None else gather(embeddings)
    own = torch.arange(len(embeddings), device=embeddings.device) + (rank or 0) * len(embeddings)
    partners = [own.roll(shift * len(views[0])) for shift in range(1, len(views))]
    return info_nce(embeddings, candidates, temperature, torch.stack(partners, dim=1), own)


class SimCLR(Method):
    """Contrast two or more views of an image with the rest of the global batch.

    Args:
        hidden_dim: The projector's hidden width.
        output_dim: The embeddings' width.
        temperature: Divides the cosine similarities.
        batch_norm: Use BatchNorm in the projector, as the paper does and solo-learn does not.
    """

    view_count = None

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
        embeddings = map(self.projector, features)
        loss = nt_xent_loss(*embeddings, temperature=self.temperature, rank=own_rank())
        return mean_across_ranks(loss), features[0]
