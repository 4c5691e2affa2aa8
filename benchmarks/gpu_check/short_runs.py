"""A few steps of a packaged config, on pictures that come with the package."""

import math
import time
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from PIL import Image

from benchmarks.gpu_check import require
from recipes.fit import fit

STEPS = 8
# The images in a batch, and how many there are to train on.
_SIZES = {"cuda": (64, 1280), "cpu": (4, 80)}


def pictures(device: str, folder: Path) -> Path:
    """Fashion-MNIST as JPEG files of 256 pixels, in class folders. They are written once."""
    root = folder / "pictures"
    if not root.exists():
        with np.load(str(files("recipes.data.fashion_mnist") / "images.npz")) as arrays:
            images, labels = arrays["train_images"], arrays["train_labels"]
        for number in np.random.default_rng(0).permutation(len(labels))[: _SIZES[device][1]]:
            (root / f"kind{labels[number]}").mkdir(parents=True, exist_ok=True)
            image = Image.fromarray(images[number]).convert("RGB").resize((256, 256))
            image.save(root / f"kind{labels[number]}/{number}.jpg")
    return root


class Watch(Callback):
    """Keeps what a check looks at, and saves a checkpoint half-way if given a place for it."""

    def __init__(self, half_way: Path | None = None) -> None:
        self.half_way = half_way
        self.losses: list[float] = []
        self._times: list[float] = []

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any, **__: Any
    ) -> None:
        self.losses.append(outputs["loss"].item())
        self._times.append(time.perf_counter())
        if self.half_way and trainer.global_step == STEPS // 2:
            trainer.save_checkpoint(self.half_way)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.device, self.precision = pl_module.device.type, trainer.precision
        self.weights = torch.cat([p.detach().flatten() for p in pl_module.parameters()])
        self.sums_on_ranks = trainer.strategy.all_gather(self.weights.double().sum()).tolist()

    def __str__(self) -> str:
        milliseconds = 1e3 * np.median(np.diff(self._times))
        losses = f"loss {self.losses[0]:.3g} to {self.losses[-1]:.3g}"
        return f"{self.precision}, {losses}, {milliseconds:.0f} ms a batch"


def train(
    config: str, device: str, folder: Path, *more: str, watch: Watch | None = None, **trainer: Any
) -> tuple[Watch, Path]:
    """With the machine's own precision, workers and backend. Also returns the checkpoint."""
    watch = watch or Watch()
    words = [f"--config={config}", f"--data.root={pictures(device, folder)}"]
    words += [f"--data.batch_size={_SIZES[device][0]}", "--pixel_baseline=false", *more]
    settings = {"accelerator": device, "devices": 1, "max_steps": STEPS, "callbacks": [watch]}
    settings |= {"default_root_dir": str(folder / "runs"), "enable_progress_bar": False}
    run = fit(words, trainer=settings | trainer)
    require(watch.device == device, f"it trained on {watch.device}")
    require(all(map(math.isfinite, watch.losses)), f"the losses are {watch.losses}")
    return watch, run.folder / "last.ckpt"
