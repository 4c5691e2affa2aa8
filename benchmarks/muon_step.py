"""One step of Muon beside torch's, timm's and pytorch_optimizer's, on all of a model's tensors.

The peers always iterate in 16 bits, which is slow on a CPU without such instructions. There they
race twice: as they are, and then changed to float32, which torch's cannot be.
"""

import argparse
import pkgutil
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import pytorch_optimizer
import timm.optim
import torch

from benchmarks.common import against, median_seconds, print_machine, print_table
from recipes.process.allocator import keep_freed_memory
from toolkit.optim import Muon
from toolkit.optim.engine.orthogonal import iteration_dtype

SETTINGS: dict[str, Any] = {"lr": 1e-3, "weight_decay": 0.1, "nesterov": True}
MODELS = {"ResNet-50": ("resnet50", 1.5), "ViT-S": ("vit_small_patch16_224", 1.5)}
PEERS_ITERATIONS = (
    "timm.optim.muon.zeropower_via_newtonschulz",
    "pytorch_optimizer.optimizer.muon.base.zero_power_via_newton_schulz_5",
    "pytorch_optimizer.optimizer.muon.base.zero_power_via_gram_newton_schulz",
)
Params = list[torch.nn.Parameter]
Contenders = dict[str, Callable[[Params], list[Any]]]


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


OURS: Contenders = {
    "ours": lambda params: [Muon(params, **SETTINGS)],
    "ours, float32": lambda params: [Muon(params, precision="float32", **SETTINGS)],
}
PEERS: Contenders = {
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


def race(ours: Contenders, peers: Contenders, device: str, rounds: int) -> None:
    rows = []
    for title, (model, target) in MODELS.items():
        jobs = {name: stepper(build, model, device) for name, build in (ours | peers).items()}
        seconds = median_seconds(jobs, rounds)
        speed_up = min(seconds[name] for name in peers) / seconds["ours"]
        times = [f"{1e3 * value:,.1f}" for value in seconds.values()]
        rows.append([title, *times, against(speed_up, at_least=target)])
    print_table(["A step, ms", *ours, *peers, "Speed-up"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--float32-only", action="store_true", help="where there are two races, skip the slow first"
    )
    args = parser.parse_args()
    keep_freed_memory()
    print_machine(args.device)
    if iteration_dtype("auto", torch.empty(0, device=args.device)) is not torch.float32:
        race(OURS, PEERS, args.device, args.rounds)
        return
    ours = {"ours": OURS["ours"]}
    if not args.float32_only:
        # The Gram iteration is in float16, for which these processors are slower still.
        peers = {name: peer for name, peer in PEERS.items() if "Gram" not in name}
        race(ours, peers, args.device, args.rounds)
    for path in PEERS_ITERATIONS:
        mock.patch(path, partial(pkgutil.resolve_name(path), dtype=torch.float32)).start()
    peers = {f"{name}, float32": peer for name, peer in PEERS.items() if name != "torch"}
    race(ours, peers, args.device, args.rounds)


if __name__ == "__main__":
    main()
