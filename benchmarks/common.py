"""What the benchmarks share: fair timing, Markdown tables and a quiet Trainer."""

import logging
import platform
import statistics
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from matplotlib.cbook import get_sample_data
from PIL import Image

FIGURES = Path(__file__).parents[1] / "docs/figures"
CLOTHES = Path(__file__).parents[1] / "recipes/data/fashion_mnist/images.npz"


def photo() -> Image.Image:
    """A real photograph that comes with Matplotlib."""
    return Image.open(str(get_sample_data("grace_hopper.jpg", asfileobj=False))).convert("RGB")


def median_seconds(jobs: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """Time the jobs in turn, so that a slow moment of the machine hits them all alike.

    A job's `prepare`, if it has one, runs before it and is not timed.
    """
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds + 2):
        for name, job in jobs.items():
            getattr(job, "prepare", lambda: None)()
            start = time.perf_counter()
            job()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds[2:]) for name, seconds in times.items()}


def print_table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    print()
    for row in (headings, ["---"] * len(headings), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def against(value: float, *, at_least: float | None = None, at_most: float | None = None) -> str:
    """A figure beside its target."""
    met = value >= at_least if at_least is not None else value <= (at_most or 0)
    target = f"≥ {at_least:g}" if at_least is not None else f"≤ {at_most:g}"
    return f"{value:.2f} ({target}{'' if met else ', missed'})"


def print_machine(device: str = "cpu") -> None:
    name = torch.cuda.get_device_name() if device == "cuda" else platform.machine()
    capability = torch.backends.cpu.get_cpu_capability()
    print(f"{name}, {capability}, {torch.get_num_threads()} threads, torch {torch.__version__}")


def silence_lightning() -> None:
    for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    warnings.filterwarnings("ignore", "the warm-up")  # a test of speed ends before it does


def quiet_trainer(**settings: Any) -> Trainer:
    silence_lightning()
    off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    defaults: dict[str, Any] = dict.fromkeys(off, False) | {"devices": 1}
    return Trainer(**defaults | settings)


def packaged_clothes() -> Any:
    """The splits of the quickstart's images."""
    from recipes.data import ImageData

    (data := ImageData("fashion-mnist-10k")).setup("fit")
    return data.splits
