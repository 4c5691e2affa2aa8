"""One step of Muon beside torch's, timm's and pytorch_optimizer's, on all of a model's tensors."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import pytorch_optimizer
import timm.optim
import torch

from benchmarks.common import against, median_seconds, print_machine, print_table
from recipes.run.allocator import keep_freed_memory
from toolkit.optim import Muon

SETTINGS: dict[str, Any] = {"lr": 1e-3, "weight_decay": 0.1, "nesterov": True}
MODELS = {"ResNet-50": ("resnet50", 1.5), "ViT-S": ("vit_small_patch16_224", 1.0)}
Params = list[torch.nn.Parameter]


def torchs(params: Params) -> list[Any]:
    """It takes nothing but matrices, so convolutions come to it flattened."""
    matrices = [torch.nn.Parameter(p.detach().flatten(1).clone()) for p in params if p.ndim > 1]
    for matrix in matrices:
        matrix.grad = torch.randn_like(matrix)
    rest = torch.optim.AdamW([p for p in params if p.ndim < 2], fused=True)
    return [torch.optim.Muon(matrices, **SETTINGS), rest]


def pytorch_optimizers(params: Params, **more: Any) -> list[Any]:
    groups = [
        {"params": [p for p in params if (p.ndim > 1) == muon], "use_muon": muon}
        for muon in (True, False)
    ]
    return [pytorch_optimizer.Muon(groups, **SETTINGS, **more)]


OURS: dict[str, Callable[[Params], list[Any]]] = {
    "ours": lambda params: [Muon(params, **SETTINGS)],
    "ours, float32": lambda params: [Muon(params, precision="float32", **SETTINGS)],
}
PEERS: dict[str, Callable[[Params], list[Any]]] = {
    "torch": torchs,
    "timm": lambda params: [timm.optim.Muon(params, **SETTINGS)],
    "pytorch_optimizer": pytorch_optimizers,
    "pytorch_optimizer, Gram": partial(pytorch_optimizers, ns_method="gram_newton_schulz"),
}


def stepper(build: Callable[[Params], list[Any]], model: str, device: str) -> Callable[[], None]:
    with torch.device(device):
        params = list(timm.create_model(model).parameters())
    optimizers = build(params)

    def step() -> None:
        for optimizer in optimizers:
            optimizer.step()
        torch.get_device_module(device).synchronize()

    def new_gradients() -> None:  # some peers write to them
        for param in params:
            param.grad = torch.randn_like(param)
        torch.get_device_module(device).synchronize()

    step.prepare = new_gradients  # type: ignore[attr-defined]
    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    keep_freed_memory()
    print_machine(args.device)
    rows = []
    for title, (model, target) in MODELS.items():
        jobs = {name: stepper(build, model, args.device) for name, build in (OURS | PEERS).items()}
        seconds = median_seconds(jobs, args.rounds)
        speed_up = min(seconds[name] for name in PEERS) / seconds["ours"]
        times = [f"{1e3 * value:,.1f}" for value in seconds.values()]
        rows.append([title, *times, against(speed_up, at_least=target)])
    print_table(["A step, ms", *OURS, *PEERS, "Speed-up"], rows)


if __name__ == "__main__":
    main()
