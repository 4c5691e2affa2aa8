"""What TrustRatioMonitor adds to a training step, at its default interval, with a CSV logger."""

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
from recipes.run.allocator import keep_freed_memory
from toolkit import Optimization, OptimizerMixin
from toolkit.callbacks import TrustRatioMonitor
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


def main() -> None:
    keep_freed_memory()
    batches: Any = [torch.randn(32, 3, 32, 32)] * 43
    # Every other step is logged, which interleaves the two kinds; the cost is then spread out.
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        callbacks = [clock := Clock(), TrustRatioMonitor(every_n_steps=2)]
        trainer = quiet_trainer(
            max_epochs=1, accelerator="cpu", callbacks=callbacks, logger=CSVLogger(folder)
        )
        trainer.fit(Model(), DataLoader(batches, batch_size=None))
    steps = [end - start for start, end in pairwise(clock.times)]
    logged, plain = statistics.median(steps[2::2]), statistics.median(steps[3::2])
    share = 100 * (logged - plain) / plain / TrustRatioMonitor().every_n_steps
    row = ["ResNet-18, 32 images of 32 px", f"{1e3 * plain:.0f}", f"{1e3 * logged:.0f}"]
    headings = ["TrustRatioMonitor", "Step, ms", "Logged step, ms", "Added, %"]
    print_table(headings, [[*row, against(share, at_most=2)]])


if __name__ == "__main__":
    main()
