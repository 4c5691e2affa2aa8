"""What SpikeGuard adds to a step of ResNet-50 at batch 64, in time and in host memory."""

import gc
import statistics
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.profilers import SimpleProfiler
from torch import Tensor
from torch.utils.data import DataLoader
from torchvision.models import resnet50

from benchmarks.common import against, print_machine, print_table, quiet_trainer
from recipes.process.allocator import keep_freed_memory
from toolkit.callbacks import SpikeGuard

_OURS = tuple(f"[Callback]{name}." for name in ("SpikeGuard", "GradientWatch", "StepEnd"))


class Model(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = resnet50()

    def training_step(self, batch: Tensor) -> Tensor:
        return self.net(batch).logsumexp(dim=1).mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-6)  # which has the most state to copy


def live_bytes() -> int:
    gc.collect()
    storages = (one.untyped_storage() for one in gc.get_objects() if issubclass(type(one), Tensor))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def measure(side: int, steps: int, *callbacks: SpikeGuard) -> tuple[float, float, float]:
    """The median step and the mean of the guard's hooks in ms, and the bytes held afterwards."""
    before, profiler = live_bytes(), SimpleProfiler()
    vars(profiler)["summary"] = str  # print nothing
    trainer = quiet_trainer(
        accelerator="cpu", max_epochs=1, profiler=profiler, callbacks=[*callbacks]
    )
    batches: Any = [torch.randn(64, 3, side, side)] * steps
    trainer.fit(model := Model(), DataLoader(batches, None))
    times = profiler.recorded_durations
    hooks = sum(sum(seconds) for name, seconds in times.items() if name.startswith(_OURS))
    model.zero_grad()
    held = live_bytes() - before - batches[0].nbytes
    return 1e3 * statistics.median(times["run_training_batch"]), 1e3 * hooks / steps, held


def main() -> None:
    keep_freed_memory()
    print_machine()
    # The guard's work does not depend on the images' size, so it is timed over many small steps.
    _, guard, with_guard = measure(32, 100, SpikeGuard())
    rows = []
    for side, steps in ((224, 3), (32, 9)):
        step, _, state = measure(side, steps)
        rows.append([side, f"{step:,.0f}", f"{guard:.1f}", against(100 * guard / step, at_most=2)])
    print_table(["Side, px", "Step, ms", "The guard, ms", "Added, %"], rows)
    copies = against(round(with_guard / state - 1, 2), at_most=2)
    print(f"\nCopies of the {state / 1e6:.0f} MB of state: {copies}")


if __name__ == "__main__":
    main()
