"""A recipe as a user would write it with lightly and Lightning: SimCLR, with kNN validation.

`python -m benchmarks.speed.peers.simclr BACKBONE FOLDER SIDE BATCH PRECISION OUTPUT`
"""

import os
import sys
from typing import Any

import timm
import torch
from lightly.loss import NTXentLoss
from lightly.models.modules import SimCLRProjectionHead
from lightly.transforms import SimCLRTransform
from lightly.utils.benchmarking import knn_predict
from lightly.utils.lars import LARS
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.nn.functional import normalize
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from benchmarks.speed.peers.stopwatch import Stopwatch


class SimCLR(LightningModule):
    def __init__(self, backbone: str, bank: DataLoader) -> None:
        super().__init__()
        self.backbone: Any = timm.create_model(backbone, num_classes=0)
        self.backbone.to(memory_format=torch.channels_last)
        self.projector = SimCLRProjectionHead(self.backbone.num_features, 512, 128)
        self.loss, self.bank = NTXentLoss(0.2), bank

    def forward(self, images: Tensor) -> Tensor:
        return self.backbone(images.contiguous(memory_format=torch.channels_last))

    def training_step(self, batch: Any) -> Tensor:
        return self.loss(*(self.projector(self(view)) for view in batch[0]))

    def on_validation_start(self) -> None:
        with self.trainer.precision_plugin.forward_context():
            rows = [(normalize(self(images).float()), labels) for images, labels in self.bank]
        self.known = [torch.cat(column) for column in zip(*rows, strict=True)]

    def validation_step(self, batch: Any) -> None:
        (bank, labels), features = self.known, normalize(self(batch[0]).float())
        guesses = knn_predict(features, bank.T, labels, int(labels.max()) + 1, 20, 0.07)[:, 0]
        self.log("knn", (guesses == batch[1]).float().mean(), batch_size=len(guesses))

    def configure_optimizers(self) -> Any:
        return LARS(self.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-4)


def train(backbone: str, folder: str, side: str, batch: str, precision: Any, output: str) -> None:
    def loader(split: str, transform: Any, **settings: Any) -> DataLoader:
        images = ImageFolder(f"{folder}/{split}", transform)
        return DataLoader(images, int(batch), num_workers=os.cpu_count() or 1, **settings)

    plain = timm.data.create_transform(int(side), interpolation="bilinear")
    views = SimCLRTransform(int(side), min_scale=0.2, gaussian_blur=0.5)
    model = SimCLR(backbone, loader("train", plain))
    trainer = Trainer(
        max_epochs=1,
        accelerator="cpu",
        precision=precision,
        callbacks=[Stopwatch()],
        default_root_dir=output,
        num_sanity_val_steps=-1,  # the untrained model's score, which a recipe gives too
    )
    trainer.fit(model, loader("train", views, shuffle=True, drop_last=True), loader("val", plain))


if __name__ == "__main__":
    train(*sys.argv[1:])
