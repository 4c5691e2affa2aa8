"""Training: each family of configs, two ranks, a resume, and `compile`."""

from functools import cache, partial
from pathlib import Path

import torch
from lightning.pytorch.strategies import DDPStrategy
from torch._dynamo.utils import counters

from benchmarks.gpu_check import Checks, require
from benchmarks.gpu_check.short_runs import STEPS, Watch, train

_RESNET = "cifar10/simclr_resnet18"
# One config for each kind of network, optimizer and loader, with the setting for a trained model.
_CONFIGS = {
    _RESNET: None,
    "cifar10/mocov3_vit": None,
    "cifar10/dino_vit": None,
    "cifar10/mae_vit": None,
    "cifar10/fast": None,
    "photos": None,
    "imagenet/mocov3_resnet50": None,
    "imagenet/mocov3_vit": None,
    "imagenet/linear": "pretrained",
    "finetune": "pretrained",
    "adapt": "pretrained",
    "distil": "teacher",
}


def check_configs(device: str, folder: Path) -> Checks:
    @cache
    def run(config: str) -> tuple[str, Path]:
        more = [f"--model.{key}={run('photos')[1]}"] if (key := _CONFIGS[config]) else []
        watch, checkpoint = train(config, device, folder, *more)
        return str(watch), checkpoint

    for config in _CONFIGS:
        yield config, partial(lambda name: run(name)[0], config)


def check_two_ranks(device: str, folder: Path) -> Checks:
    """NCCL refuses two ranks on one GPU, but gloo lets them share it."""
    shared = device == "cpu" or torch.cuda.device_count() == 1

    def check() -> str:
        one = torch.empty(0, device=device).device
        sharing = DDPStrategy(parallel_devices=[one, one], process_group_backend="gloo")
        watch, _ = train(_RESNET, device, folder, devices=2, strategy=sharing if shared else "ddp")
        first, second = watch.sums_on_ranks
        require(first == second, f"the ranks' weights add up to {first} and {second}")
        return f"{watch}; equal weights"

    yield "gloo, on one device" if shared else "NCCL, on two GPUs", check


def check_resume(device: str, folder: Path) -> Checks:
    def check() -> str:
        run = partial(train, _RESNET, device, folder, deterministic="warn")
        unbroken, _ = run(watch=Watch(half_way := folder / "half-way.ckpt"))
        resumed, _ = run(f"--ckpt_path={half_way}")
        require(len(resumed.losses) == STEPS // 2, f"it took {len(resumed.losses)} more steps")
        require(resumed.precision == unbroken.precision, f"it went on in {resumed.precision}")
        error = (resumed.weights - unbroken.weights).abs().max().item()
        return require(error == 0, f"the weights differ by {error:g} from an unbroken run's")

    yield "half-way, deterministic", check


def check_compile(device: str, folder: Path) -> Checks:
    def check(mode: str, accumulation: int) -> str:
        run = partial(train, "quickstart", device, folder, accumulate_grad_batches=accumulation)
        eager, _ = run()
        torch.compiler.reset()
        counters.clear()
        compiled, _ = run(f"--model.compile={mode}")
        graphs = counters["stats"]["unique_graphs"]
        error = max(abs(a / b - 1) for a, b in zip(compiled.losses, eager.losses, strict=True))
        figures = f"{graphs} graph, losses within {error:.0e}; {compiled}; eager: {eager}"
        return require(graphs == 1 and error <= 0.05, figures)

    yield "true", partial(check, "true", 1)
    yield "reduce-overhead, with accumulation", partial(check, "reduce-overhead", 2)
