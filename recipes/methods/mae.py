"""MAE (He et al. 2022, arXiv:2111.06377)."""

import math
from typing import Any

import torch
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torch.nn.functional import pixel_unshuffle

from recipes.encoder.vit import fix_positions, require_vit, sincos_positions, xavier_
from recipes.methods.base import Method
from recipes.methods.parts import in_float32
from recipes.support.limits import MAX_DEPTH, MAX_WIDTH, check_sizes
from toolkit import micro_batched
from toolkit.errors import BadValue


@in_float32
def reconstruction_loss(predicted: Tensor, patches: Tensor, normalise_pixels: bool) -> Tensor:
    """Mean squared error over the hidden patches; images x patches x values."""
    if normalise_pixels:
        variance, mean = torch.var_mean(patches, dim=-1, keepdim=True)
        patches = (patches - mean) / (variance + 1e-6).sqrt()
    return (predicted - patches).square().mean()


def _pick(tokens: Tensor, indices: Tensor) -> Tensor:
    return tokens.take_along_dim(indices[..., None], dim=1)


class MAE(Method):
    """Hide most patches, encode the rest, and paint the hidden ones with a small decoder.

    Args:
        mask_ratio: The fraction of patches to hide.
        decoder_dim: The decoder's width.
        decoder_depth: The number of the decoder's blocks.
        decoder_heads: The number of the decoder's attention heads.
        normalise_pixels: Standardise each target patch.
        xavier: Start the decoder, and a ViT that is not pretrained, from uniform Xavier weights, as
            the authors do.
    """

    view_count = 1
    decoder_positions: Tensor

    def __init__(
        self,
        *args: Any,
        mask_ratio: float = 0.75,
        decoder_dim: int = 512,
        decoder_depth: int = 8,
        decoder_heads: int = 16,
        normalise_pixels: bool = True,
        xavier: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        check_sizes(MAX_WIDTH, decoder_dim=decoder_dim, decoder_heads=decoder_heads)
        check_sizes(MAX_DEPTH, decoder_depth=decoder_depth)
        if decoder_dim % decoder_heads or decoder_dim % 4:
            raise BadValue(f"decoder_dim must be a multiple of 4 and of {decoder_heads} heads")
        vit = require_vit(self.backbone, "MAE")
        fix_positions(vit, keep_values=self.pretrained)
        # Reconstruction does not reach the layers after pooling, which DDP would wait for.
        vit.fc_norm.requires_grad_(False)
        patches, self.patch_size = vit.patch_embed.num_patches, vit.patch_embed.patch_size[0]
        self.visible = int(patches * (1 - mask_ratio))
        if not 0 < self.visible < patches:
            raise BadValue(f"mask_ratio {mask_ratio} leaves {self.visible} of {patches} patches")
        self.normalise_pixels, self.xavier = normalise_pixels, xavier

        self.to_decoder = nn.Linear(self.width, decoder_dim)
        self.mask_token = nn.Parameter(0.02 * torch.randn(1, 1, decoder_dim))
        positions = sincos_positions(vit.patch_embed.grid_size, decoder_dim, prefix_tokens=0)
        self.register_buffer("decoder_positions", positions, persistent=False)
        blocks = (Block(decoder_dim, decoder_heads, qkv_bias=True) for _ in range(decoder_depth))
        self.decoder = nn.Sequential(*blocks, nn.LayerNorm(decoder_dim))
        self.to_pixels = nn.Linear(decoder_dim, self.inputs.channels * self.patch_size**2)
        if xavier:
            xavier_(nn.ModuleList([self.to_decoder, self.decoder, self.to_pixels]))
        if xavier and not self.pretrained:
            xavier_(vit)
            if vit.cls_token is not None:
                nn.init.normal_(vit.cls_token, std=0.02)

    def adapt_to_channels(self) -> None:
        values = self.inputs.channels * self.patch_size**2
        self.to_pixels = nn.Linear(self.to_pixels.in_features, values).to(self.to_pixels.weight)
        if self.xavier:
            xavier_(self.to_pixels)

    def check_views(self, sizes: list[int]) -> None:
        super().check_views(sizes)
        side = self.patch_size * math.isqrt(self.decoder_positions.shape[1])
        if sizes[0] != side:
            raise BadValue(
                f"this MAE paints {side}-pixel images, but its view has {sizes[0]} pixels: "
                "give image_size the view's size"
            )

    def micro_batched_modules(self) -> list[nn.Module]:
        return [self.backbone.get_submodule("blocks"), self.decoder]

    def shuffled_patches(self, images: Tensor) -> Tensor:
        """An order of each image's patches; the first ones stay visible."""
        shape = (len(images), self.decoder_positions.shape[1])
        return torch.rand(shape, device=images.device).argsort(dim=1)

    def step_inputs(self, views: list[Tensor]) -> list[Tensor]:
        return [self.shuffled_patches(views[0])]  # a compiled graph would draw other numbers

    def loss(self, views: list[Tensor], labels: Tensor, *inputs: Tensor) -> tuple[Tensor, None]:
        (images,) = views
        (order,) = inputs or self.step_inputs(views)
        # The decoder works on each image alone, and holds more than the backbone.
        predicted = micro_batched(self.paint, (images, order), self.micro_batch_size)
        patches = pixel_unshuffle(images, self.patch_size).flatten(2).mT
        targets = _pick(patches, order[:, self.visible :])
        return reconstruction_loss(predicted, targets, self.normalise_pixels), None

    def paint(self, images: Tensor, order: Tensor) -> Tensor:
        """The pixels of the patches that `order` hides."""
        vit: Any = self.backbone
        prefix = vit.num_prefix_tokens
        shown, hidden = order[:, : self.visible], order[:, self.visible :]

        tokens = vit._pos_embed(vit.patch_embed(images))
        tokens = torch.cat([tokens[:, :prefix], _pick(tokens[:, prefix:], shown)], dim=1)
        encoded = self.to_decoder(vit.norm(vit.blocks(vit.norm_pre(tokens))))

        # Attention ignores order, so the patches stay shuffled and only their positions tell.
        blanks = self.mask_token.expand(*hidden.shape, -1)
        patches = torch.cat([encoded[:, prefix:], blanks], dim=1) + self.decoder_positions[0, order]
        decoded = self.decoder(torch.cat([encoded[:, :prefix], patches], dim=1))
        return self.to_pixels(decoded[:, prefix + self.visible :])
