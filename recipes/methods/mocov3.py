"""MoCo v3 (Chen, Xie and He 2021, arXiv:2104.02057)."""

from typing import Any, Literal, get_args

import torch
from torch import Tensor
from torch.nn.functional import normalize

from recipes.distributed import gather, own_rank
from recipes.encoder.vit import fix_positions, require_vit, xavier_
from recipes.methods.base.ema import TeacherMethod
from recipes.methods.base.info_nce import info_nce
from recipes.methods.parts import check_positive, in_float32, mlp
from recipes.support.limits import MAX_DEPTH, MAX_WIDTH, check_sizes
from toolkit.errors import BadValue

PredictorEnd = Literal["bias", "plain", "batch_norm"]


@in_float32
def contrastive_loss(queries: Tensor, keys: Tensor, temperature: float, offset: int = 0) -> Tensor:
    """InfoNCE times 2T. Query i belongs to key `offset` + i."""
    targets = torch.arange(len(queries), device=queries.device)[:, None] + offset
    return 2 * temperature * info_nce(normalize(queries), normalize(keys), temperature, targets)


class MoCoV3(TeacherMethod):
    """Match each view's query to the teacher's key of the other view, among the global batch.

    Args:
        hidden_dim: The hidden width of the projector and the predictor.
        output_dim: The embeddings' width.
        projector_layers: The paper has 2 for ResNets and 3 for ViTs.
        temperature: Divides the cosine similarities.
        stable_vit: Freeze a ViT's patch embedding, and fix its positions at sines and cosines.
        xavier: Start a backbone that is not pretrained from uniform Xavier weights. By default a
            ViT does, as the authors'.
        predictor_end: What follows the predictor's last layer. By default as the authors':
            "batch_norm" for a ViT, and otherwise "plain", without a bias.
    """

    def __init__(
        self,
        *args: Any,
        hidden_dim: int = 4096,
        output_dim: int = 256,
        projector_layers: int = 2,
        temperature: float = 0.2,
        stable_vit: bool = False,
        xavier: bool | None = None,
        predictor_end: PredictorEnd | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        check_sizes(MAX_WIDTH, hidden_dim=hidden_dim, output_dim=output_dim)
        check_sizes(MAX_DEPTH, projector_layers=projector_layers)
        check_positive(temperature=temperature)
        is_vit = type(self.backbone).__name__ == "VisionTransformer"  # timm's or torchvision's
        xavier = is_vit if xavier is None else xavier
        predictor_end = predictor_end or ("batch_norm" if is_vit else "plain")
        if predictor_end not in get_args(PredictorEnd):
            raise BadValue(f"predictor_end is bias, plain or batch_norm, got {predictor_end!r}")
        if xavier and not self.pretrained:
            xavier_(self.backbone, split_qkv=True)
        if stable_vit:
            vit = require_vit(self.backbone, "stable_vit")
            vit.patch_embed.requires_grad_(False)
            fix_positions(vit, keep_values=self.pretrained)
        hidden = [hidden_dim] * (projector_layers - 1)
        self.projector = mlp(self.width, *hidden, output_dim, last_norm=True)
        ending = {"last_norm": predictor_end == "batch_norm", "last_bias": predictor_end == "bias"}
        self.predictor = mlp(output_dim, hidden_dim, output_dim, **ending)
        self.temperature = temperature
        self.add_teacher()

    def loss(self, views: list[Tensor], labels: Tensor) -> tuple[Tensor, Tensor]:
        features = [self(view) for view in views]
        q1, q2 = (self.predictor(self.projector(rows)) for rows in features)
        k1, k2 = (gather(self.teach(view)) for view in views)
        shared = (self.temperature, own_rank() * len(q1))
        return contrastive_loss(q1, k2, *shared) + contrastive_loss(q2, k1, *shared), features[0]
