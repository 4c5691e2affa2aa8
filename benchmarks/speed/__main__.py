"""Time every feature beside its best peer, small and ten times as large, and print one table."""

import argparse
import re
import sys
import tempfile
import time
import traceback
import warnings
from dataclasses import replace
from itertools import chain
from pathlib import Path

import torch

from benchmarks.common import median_seconds, print_machine, print_table
from benchmarks.speed import MATERIALS, OURS, Contest, Costs, Material
from benchmarks.speed.augmentation import augmentation_contests
from benchmarks.speed.callbacks import callback_contests
from benchmarks.speed.inference import inference_contests
from benchmarks.speed.optimizers import optimizer_contests
from benchmarks.speed.rules import rule_contests
from benchmarks.speed.training import training_contests

# The optimizers come last, as they change the allocator for good.
_PARTS = (
    inference_contests,
    training_contests,
    rule_contests,
    callback_contests,
    augmentation_contests,
    optimizer_contests,
)
_USUAL_FLOPS = 140e9  # a slower processor gets fewer images
_HEADINGS = ["Feature", "Interface", "Case", "Size", "Peer", "Small", "Speed-up"]
_HEADINGS += ["10 times as large", "Speed-up", "Memory / peer's", "Growth of time, memory"]


def scaled(material: Material) -> Material:
    square = torch.rand(1024, 1024)
    seconds = median_seconds({"product": lambda: square @ square}, rounds=9)["product"]
    share = min(2 * 1024**3 / seconds / _USUAL_FLOPS, 1)
    return replace(
        material,
        photos=max(round(share * material.photos), 20),
        photos_for_ranks=max(round(share * material.photos_for_ranks), 10),
        small_images=max(round(share * material.small_images), 400),
    )


def cells(contest: Contest, by_size: dict[int, Costs]) -> list[str]:
    """A row of the table. Each size has its fastest peer, and the last one's is named."""
    times, peer, memory, growth = [], "", "", ""
    for factor in (1, 10):
        if not (costs := by_size.get(factor)):
            times += ["not run", ""]
            continue
        peer = min(costs.keys() - {OURS}, key=lambda name: costs[name].seconds)
        ours, theirs = costs[OURS], costs[peer]
        times += [_duration(ours.seconds), f"{theirs.seconds / ours.seconds:.2f}"]
        memory = _ratio(ours.peak_bytes, theirs.peak_bytes)
    if len(by_size) == 2:
        small, large = (costs[OURS] for costs in by_size.values())
        growth = f"{large.seconds / small.seconds:.1f}"
        if of_memory := _ratio(large.peak_bytes, small.peak_bytes):
            growth += f", {of_memory}"
    return [*contest[:3], f"{contest.size:,} {contest.unit}", peer, *times, memory, growth]


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{1e3 * seconds:.3g} ms"


def _ratio(ours: int | None, other: int | None) -> str:
    """The ratio of two peaks. Below 5 MB, one is lost in the allocator's noise."""
    return f"{ours / other:.1f}" if ours and other and min(ours, other) > 5e6 else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--material", choices=list(MATERIALS), default="unseen", help="the models and sizes")
    add("--only", default="", help="a regular expression for a row's first three cells")
    add("--sizes", type=int, nargs="+", choices=[1, 10], default=[1, 10])
    add("--minutes", type=float, default=28, help="after so many, no further row begins")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    deadline, rows, failures = time.monotonic() + 60 * args.minutes, [], 0
    with tempfile.TemporaryDirectory() as scratch:
        material = replace(MATERIALS[args.material], scratch=Path(scratch))
        material = scaled(material) if args.material == "unseen" else material
        for contest in chain.from_iterable(part(material) for part in _PARTS):
            if re.search(args.only, " ".join(contest[:3])):
                factors = (factor for factor in sorted(args.sizes) if time.monotonic() < deadline)
                try:
                    rows.append(cells(contest, {n: contest.run(n * contest.size) for n in factors}))
                except Exception:  # the other rows are still worth their minutes
                    traceback.print_exc()
                    rows.append(cells(contest, {}))
                    failures += 1
                print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)
    print_machine()
    print_table(_HEADINGS, rows)
    if failures:
        raise SystemExit(f"{failures} of {len(rows)} rows have failed")


if __name__ == "__main__":
    main()
