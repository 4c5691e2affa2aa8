"""What the mixin adds to a step of Lightning's loop, on a model too small to matter."""

import contextlib
import io
import logging
import statistics
import time
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from toolkit import Optimization, OptimizerMixin, WarmupCosine

BATCHES, BATCH_SIZE, ROUNDS = 300, 64, 15
sgd = partial(torch.optim.SGD, lr=0.01)


class Rows(Dataset):
    def __len__(self) -> int:
        return BATCHES * BATCH_SIZE

    def __getitems__(self, indices: list[int]) -> Tensor:
        return torch.ones(2, 4)


class Endless:
    def __iter__(self) -> Iterator[int]:
        while True:
            yield from torch.randperm(len(Rows())).tolist()


class Plain(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Linear(4, 4)

    def training_step(self, batch: Tensor) -> Tensor:
        return self.net(batch).square().mean()

    def configure_optimizers(self) -> Any:
        optimizer = sgd(self.parameters())
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, BATCHES)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class WithMixin(OptimizerMixin, Plain):
    def __init__(self) -> None:
        super().__init__()
        self.optimization = Optimization(sgd, WarmupCosine())


class Clock(Callback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self.times.append(time.perf_counter())


# A loader's arguments, and the accumulation.
CASES: dict[str, tuple[dict[str, Any], int]] = {
    "shuffled": ({"shuffle": True}, 1),
    "shuffled, 4 accumulated": ({"shuffle": True}, 4),
    "an endless sampler": ({"sampler": Endless()}, 1),
}


def seconds_per_batch(model: LightningModule, order: dict[str, Any], accumulation: int) -> float:
    trainer = Trainer(
        accelerator="cpu",
        max_steps=BATCHES // accumulation,
        accumulate_grad_batches=accumulation,
        callbacks=[clock := Clock()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.fit(model, DataLoader(Rows(), BATCH_SIZE, collate_fn=lambda rows: rows, **order))
    return (clock.times[-1] - clock.times[10]) / (len(clock.times) - 11)


def main() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    torch.set_num_threads(1)
    print("| Loader | Plain Lightning, µs a batch | The mixin adds |\n|---|---|---|")
    for name, case in CASES.items():
        rounds = [
            [seconds_per_batch(kind(), *case) for kind in (Plain, WithMixin)] for _ in range(ROUNDS)
        ]
        plain = statistics.median(plain for plain, _ in rounds)
        added = statistics.median(ours - plain for plain, ours in rounds)
        print(f"| {name} | {plain * 1e6:.0f} | {added * 1e6:.0f} |")


if __name__ == "__main__":
    main()
