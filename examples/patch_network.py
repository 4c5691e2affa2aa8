"""CIFAR-10 without labels in minutes on a CPU: SimCLR with four views, on a backbone of one's own.

    python examples/patch_network.py [FOLDER]

The backbone does its costly work without gradients, in a frozen layer of whitened patches (Coates,
Lee and Ng 2011). Only three small layers on top of that are trained, by Muon.

To open its checkpoint, put this folder on PYTHONPATH and give a command
`--backbone patch_network.PatchNetwork`.
"""

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, conv2d, linear, normalize, unfold

from recipes.augment import Augment
from recipes.fit import fit
from recipes.methods import SimCLR
from toolkit import Optimization, Rule, WarmupLinear
from toolkit.optim import Muon

SIDE, PATCH, GRID = 32, 6, 3  # pixels of an image and of a patch; pooled cells along each side


def whitening(rows: Tensor, floor: float) -> Tensor:
    """The ZCA matrix of some rows. `floor` times the mean variance is added to each variance."""
    variances, axes = torch.linalg.eigh(rows.T.cov())
    return axes * (variances + floor * variances.mean()).rsqrt() @ axes.T


def typical_directions(rows: Tensor, count: int) -> Tensor:
    """Spherical k-means. Each result blends many rows, so no image's patch ends in a checkpoint."""
    directions = normalize(torch.randn(count, rows.shape[1], device=rows.device))
    for _ in range(10):
        similarities = rows @ directions.T
        nearest = similarities.abs().argmax(dim=1)
        signs = similarities.gather(1, nearest[:, None]).sign()
        directions = normalize(directions.index_add(0, nearest, signs * normalize(rows)))
    return directions


class PatchCodes(nn.Module):
    """A frozen layer: how much each part of an image is like each filter, and how much unlike."""

    filters: Tensor
    bias: Tensor
    pooling: Tensor

    def __init__(self, count: int) -> None:
        super().__init__()
        self.register_buffer("filters", torch.randn(count, 3, PATCH, PATCH) / 10)
        self.register_buffer("bias", torch.zeros(count))
        # Average pooling from 14 x 14 places to 3 x 3, as a matrix: a product is much faster.
        places = torch.eye(14 * 14).view(-1, 1, 14, 14)
        self.register_buffer("pooling", avg_pool2d(places, 6, 4).flatten(1).T, persistent=False)

    def start_from(self, images: Tensor) -> None:
        """Take typical patches as the filters, whitened so that edges count as much as colours."""
        patches = unfold(images, PATCH, stride=3).mT.flatten(0, 1)
        mean, white = patches.mean(0), whitening(patches, 0.01)
        filters = typical_directions((patches - mean) @ white, len(self.bias)) @ white
        self.filters.copy_(filters.view_as(self.filters))
        self.bias.copy_(-filters @ mean)

    def forward(self, images: Tensor) -> Tensor:
        codes = []
        for some in images.split(4):  # so that the responses stay in a CPU's cache
            some = some.contiguous(memory_format=torch.channels_last)
            responses = conv2d(some, self.filters, self.bias, stride=2).flatten(2).mT
            pooling = self.pooling.expand(len(some), -1, -1)
            like = pooling.bmm((responses - 0.25).relu_())
            unlike = -pooling.bmm(responses.add_(0.25).clamp_(max=0))
            codes.append(torch.cat([like, unlike], dim=2))
        return torch.cat(codes).sqrt_()  # images x cells x twice the filters


class PatchNetwork(nn.Module):
    """Patch codes, a 1 x 1 convolution on their grid, one wide layer and a narrow one."""

    mean: Tensor
    white: Tensor

    def __init__(
        self, filters: int = 256, mixed: int = 128, wide: int = 2048, out: int = 256
    ) -> None:
        super().__init__()
        self.codes = PatchCodes(filters)
        self.register_buffer("mean", torch.zeros(2 * filters))
        self.register_buffer("white", torch.eye(2 * filters))
        self.mix = nn.Linear(2 * filters, mixed, bias=False)
        self.mix_norm = nn.BatchNorm1d(mixed)
        self.wide = nn.Linear(GRID**2 * mixed, wide, bias=False)
        self.top = nn.Sequential(
            nn.BatchNorm1d(wide),
            nn.ReLU(inplace=True),
            nn.Linear(wide, out, bias=False),
            nn.BatchNorm1d(out, affine=False),
        )

    def start_from(self, images: Tensor) -> None:
        """Fit the frozen parts to some normalised images."""
        self.codes.start_from(images)
        codes = self.codes(images).flatten(0, 1)
        self.mean.copy_(codes.mean(0))
        self.white.copy_(whitening(codes, 0.1))

    def forward(self, images: Tensor) -> Tensor:
        codes = self.codes(images).flatten(0, 1) - self.mean
        cells = self.mix_norm(linear(codes, self.mix.weight @ self.white)).relu()
        return self.top(self.wide(cells.view(len(images), -1)))


class PatchSimCLR(SimCLR):
    """SimCLR with the loss on the features themselves, which suits so shallow a backbone."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.projector = nn.Sequential()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if batch_idx == 0 and not self.backbone.codes.bias.any():  # or they are fitted already
            views, _ = batch
            self.backbone.start_from(torch.cat(views))


OPTIMIZATION = Optimization(
    partial(Muon, lr=0.006, weight_decay=0.05, momentum=0.85, steps=3),
    WarmupLinear(warmup_steps=20),
    # Muon's cost grows with the square of a matrix's shorter side, so the wide one goes in blocks.
    rules=[Rule("backbone.wide.weight", options={"blocks": 16})],
)
VIEWS = Augment(copies=4, crop_scale=(0.5, 1), jitter=(0.4, 0.4, 0.4, 0.05), grey=0.1)
CONFIG = {
    "model": {
        "class_path": PatchSimCLR,
        "backbone": f"{__name__}.PatchNetwork",  # or the module itself
        "temperature": 0.08,
        "probe": False,
        "optimization": OPTIMIZATION,
    },
    "data": {"image_size": SIDE, "global_batch_size": 128, "views": [VIEWS]},
    "trainer": {"devices": 1, "max_epochs": 2, "check_val_every_n_epoch": 2},
}

if __name__ == "__main__":
    fit(CONFIG, data={"root": sys.argv[1] if sys.argv[1:] else "cifar10"})
