"""A callback that times the phases of a run of one epoch, ours or a peer's."""

import json
import os
import statistics
import tempfile
import time
from typing import Any

from lightning.pytorch import Callback, Trainer

MARK = "Seconds: "
LAUNCHED = "BENCHMARK_LAUNCHED"  # a variable with the time at which the command was given


class Stopwatch(Callback):
    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._first_step = self._last_step = 0.0

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        if not self._first_step:
            self._first_step = time.time()
            self.seconds["start"] = self._first_step - float(os.environ[LAUNCHED])

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._last_step = time.time()
        self.seconds["steps"] = self._last_step - self._first_step

    def on_validation_end(self, *_: Any, **__: Any) -> None:
        self.seconds["validation"] = time.time() - self._last_step

    def on_train_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        saves = []
        with tempfile.TemporaryDirectory() as folder:
            for number in range(3):
                start = time.time()
                trainer.save_checkpoint(f"{folder}/{number}.ckpt")
                saves.append(time.time() - start)
        print(f"\n{MARK}{json.dumps(self.seconds | {'checkpoint': statistics.median(saves)})}")
