"""The Triton kernels on ViT-L's tensors: beside the fastest peer, and the card's copy bandwidth."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import timm.optim
import torch

from benchmarks.common import against, median_seconds, print_machine, print_table
from toolkit.optim import LAMB, LARS, Adamax, LaProp

# Ours, the peer, and the float32 words that ours moves for each weight.
CONTESTS: dict[str, tuple[Any, Any, int]] = {
    "LARS": (LARS, partial(timm.optim.Lars, momentum=0.9), 7),
    "LaProp": (LaProp, timm.optim.LaProp, 7),
    "Adamax": (Adamax, partial(torch.optim.Adamax, foreach=True), 7),
    "cautious LaProp": (partial(LaProp, caution=True), partial(timm.optim.LaProp, caution=True), 9),
    "LAMB": (LAMB, partial(timm.optim.Lamb, max_grad_norm=None), 10),
}
REPEATS = 10  # queued back to back, as in training, where the host runs ahead of the device


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="vit_large_patch16_224")
    parser.add_argument("--device", default="cuda", help="cpu only tries the script out")
    args = parser.parse_args()
    print_machine(args.device)

    def timed(step: Callable[[], Any]) -> Callable[[], None]:
        def job() -> None:
            for _ in range(REPEATS):
                step()
            torch.get_device_module(args.device).synchronize()

        return job

    with torch.device(args.device):
        params = list(timm.create_model(args.model).parameters())
        source, target = torch.zeros(2, sum(param.numel() for param in params))
    rows = []
    for name, (ours, peer, words) in CONTESTS.items():
        for param in params:
            param.grad = torch.randn_like(param)
        settings = {"lr": 1e-4, "weight_decay": 1e-4}
        steps = {
            "fused": ours(params, backend="fused", **settings).step,
            "foreach": ours(params, backend="foreach", **settings).step,
            "peer": peer(params, **settings).step,
            "copy": partial(target.copy_, source),
        }
        seconds = median_seconds({key: timed(step) for key, step in steps.items()}, rounds=3)
        bandwidth = words / seconds["fused"] / (2 / seconds["copy"])
        rows.append([
            name,
            *(f"{1e3 * seconds[key] / REPEATS:.2f}" for key in ("fused", "foreach", "peer")),
            against(seconds["peer"] / seconds["fused"], at_least=2),
            against(bandwidth, at_least=0.8),
        ])  # fmt: skip
    headings = ["Fused, ms", "Foreach, ms", "Peer, ms", "Speed-up", "Share of copy bandwidth"]
    print_table([args.model, *headings], rows)


if __name__ == "__main__":
    main()
