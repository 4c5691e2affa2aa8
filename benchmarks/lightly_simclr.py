"""cifar10/simclr_small built from lightly's transform, loss and LARS, as a peer."""

import time
from typing import Any

import torch
from lightly.loss import NTXentLoss
from lightly.transforms import SimCLRTransform
from lightly.utils.lars import LARS
from lightning.pytorch import LightningModule
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from benchmarks.common import quiet_trainer, silence_lightning
from benchmarks.recipe_runs import runner_for
from recipes.cli import RecipeCLI
from toolkit import param_groups

CONFIG = "cifar10/simclr_small"


def recipe(root: str, *arguments: str) -> RecipeCLI:
    """The config's model and data, decoded, with nothing trained."""
    silence_lightning()
    cli = runner_for(["--config", CONFIG, f"--data.root={root}", *arguments])
    cli.datamodule.trainer = quiet_trainer(accelerator="cpu")
    cli.datamodule.prepare_data()
    cli.datamodule.setup("fit")
    return cli


class LightlySimCLR(LightningModule):
    """The same networks, groups and schedule as the recipe's. The schedule lasts `minutes`."""

    def __init__(self, cli: RecipeCLI, minutes: float) -> None:
        super().__init__()
        self.backbone, self.projector = cli.model.backbone, cli.model.get_submodule("projector")
        self.loss = NTXentLoss(cli.model.hparams["temperature"])
        self.optimization, self.minutes = cli.model.optimization, minutes
        self.batch_size = cli.datamodule.batch_size
        self.steps_per_epoch = len(cli.datamodule.splits.train) // self.batch_size

    def forward(self, images: Tensor) -> Tensor:
        return self.backbone(images.contiguous(memory_format=torch.channels_last))

    def training_step(self, views: list[Tensor]) -> Tensor:
        return self.loss(*(self.projector(self(view)) for view in views))

    def configure_optimizers(self) -> Any:
        ours = self.optimization.optimizer([torch.zeros(1)]).defaults
        settings = {key: ours[key] for key in ("momentum", "weight_decay", "trust_coefficient")}
        # lightly's LARS leaves groups without decay unadapted, which is the same exclusion.
        optimizer = LARS(param_groups(self), lr=ours["lr"] * self.batch_size / 256, **settings)
        start = time.monotonic()

        def lr_factor(step: int) -> float:
            total_steps = round((step + 1) * 60 * self.minutes / (time.monotonic() - start))
            return self.optimization.schedule(step, total_steps, self.steps_per_epoch)

        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lr_factor)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }


class _Views(Dataset):
    """From memory, as torchvision's CIFAR10 serves its images."""

    def __init__(self, cli: RecipeCLI) -> None:
        view = cli.datamodule.images.plan.views[0]
        self.pixels = cli.datamodule.splits.train.pixels.permute(0, 2, 3, 1).contiguous().numpy()
        strengths = dict(
            zip(("cj_bright", "cj_contrast", "cj_sat", "cj_hue"), view.jitter, strict=True)
        )
        self.transform = SimCLRTransform(
            view.size,
            min_scale=view.crop_scale[0],
            cj_prob=view.jitter_probability,
            random_gray_scale=view.grey,
            gaussian_blur=view.blur,
            **strengths,
        )

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, index: int) -> list[Tensor]:
        return self.transform(Image.fromarray(self.pixels[index]))


def lightly_loader(cli: RecipeCLI, workers: int) -> DataLoader:
    return DataLoader(
        _Views(cli),
        cli.datamodule.batch_size,
        shuffle=True,
        drop_last=True,
        num_workers=workers,
        persistent_workers=workers > 0,
    )


def fastest_layout(cli: RecipeCLI, cores: int) -> tuple[int, int]:
    """The threads and loader workers with which lightly's parts take 35 steps soonest."""

    def seconds(layout: tuple[int, int]) -> float:
        torch.set_num_threads(layout[0])
        trainer = quiet_trainer(accelerator="cpu", max_steps=35, limit_val_batches=0)
        start = time.perf_counter()
        trainer.fit(LightlySimCLR(cli, minutes=10), lightly_loader(cli, layout[1]))
        return time.perf_counter() - start

    return min([(cores, 0), (cores, 1), (1, 1), (1, cores)], key=seconds)
