"""What the monitors add to a training step, at their default intervals, with a CSV logger."""

import contextlib
import io
import statistics
import tempfile
import time
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader
from torchvision.models import resnet18

from benchmarks.common import against, print_table, quiet_trainer
from recipes.process.allocator import keep_freed_memory
from toolkit import Optimization, OptimizerMixin
from toolkit.callbacks import NoiseScaleMonitor, TrustRatioMonitor
from toolkit.optim import LARS


class Model(OptimizerMixin, LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net, self.optimization = resnet18(), Optimization(partial(LARS, lr=0.1))

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.net(batch).logsumexp(dim=1).mean()


class Clock(Callback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self.times.append(time.perf_counter())


def step_times(monitor: Any, accumulated: int, steps: int) -> tuple[float, float]:
    """Without the monitor and with it. It acts on every other step, which interleaves the two."""
    batches: Any = [torch.randn(32, 3, 32, 32)] * accumulated * (steps + 1)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        quiet_trainer(
            max_epochs=1,
            accumulate_grad_batches=accumulated,
            callbacks=[clock := Clock(), monitor(every_n_steps=2)],
            logger=CSVLogger(folder),
        ).fit(Model(), DataLoader(batches, batch_size=None))
    seconds = [end - start for start, end in pairwise(clock.times[::accumulated])]
    even, odd = statistics.median(seconds[2::2]), statistics.median(seconds[3::2])
    return (odd, even) if monitor is TrustRatioMonitor else (even, odd)


def main() -> None:
    keep_freed_memory()
    rows = []
    for monitor, accumulated, limit in ((TrustRatioMonitor, 1, 2), (NoiseScaleMonitor, 4, 3)):
        plain, watched = step_times(monitor, accumulated, steps=42)
        share = 100 * (watched - plain) / plain / monitor().every_n_steps
        times = [f"{1e3 * seconds:.1f}" for seconds in (plain, watched)]
        rows.append([monitor.__name__, accumulated, *times, against(share, at_most=limit)])
    headings = ["Batches of 32 images of 32 px", "Step, ms", "Watched step, ms", "Added, %"]
    print_table(["On a ResNet-18", *headings], rows)


if __name__ == "__main__":
    main()
