"""Train each model under each guard, through each accident. An hour or more of one core's time."""

import argparse
import json
import os
import statistics
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.common import FIGURES, against, print_machine, print_table
from benchmarks.spikes.runs import GUARDS, NONE, OURS, Result, run_all
from benchmarks.spikes.tasks import ACCIDENTS, CHANGES, TASKS

SEEDS = (0, 1, 2)
Job = tuple[str, str, int, str]  # the task, the optimizer, the seed and the guard


def results_of(job: Job, folder: Path) -> list[Result]:
    path = folder / f"{'-'.join(map(str, job))}.json"
    if not path.exists():
        events = ("clean", *ACCIDENTS, *CHANGES) if job[-1] in (NONE, OURS) else ACCIDENTS
        path.write_text(json.dumps(run_all(*job, events)))
    return [Result(*row) for row in json.loads(path.read_text())]


class Results:
    def __init__(self, results: list[Result]) -> None:
        self.by_key: dict[tuple, Result] = {result[:5]: result for result in results}

    def runs(self, task: str, guard: str, event: str) -> list[Result]:
        return [
            self.by_key[task, *one, guard, event] for one in product(TASKS[task].choices, SEEDS)
        ]

    def harms(self, task: str, guard: str, event: str) -> list[float]:
        """What each run loses, in points or in % of the loss, against the run that has no guard.

        That run is clean for an accident, and meets the same change for a change.
        """
        references = self.runs(task, NONE, event if event in CHANGES else "clean")
        pairs = [
            (a.score, b.score)
            for a, b in zip(self.runs(task, guard, event), references, strict=True)
        ]
        if not TASKS[task].scores_a_loss:
            return [reference - score for score, reference in pairs]
        return [100 * (score / reference - 1) if score < 1e9 else 1e9 for score, reference in pairs]

    def worst_mean(self, task: str, guard: str, event: str) -> float:
        """The mean over the seeds, for the optimizer where that is worst."""
        harms, count = self.harms(task, guard, event), len(SEEDS)
        return max(statistics.fmean(harms[at : at + count]) for at in range(0, len(harms), count))

    def rows(self, events: tuple[str, ...], peers: list[str]) -> Iterator[list[str]]:
        for task, event in product(TASKS, events):
            limit = 2 if TASKS[task].scores_a_loss or event in CHANGES else 1.5
            means = [self.worst_mean(task, guard, event) for guard in peers]
            ours = against(self.worst_mean(task, OURS, event), at_most=limit)
            worst = f"{max(self.harms(task, OURS, event)):.2f}"
            yield [task, event, *("NaN" if m > 1e8 else f"{m:.1f}" for m in means), ours, worst]

    def clean_rows(self) -> Iterator[list[str]]:
        for task in TASKS:
            ours, plain = (self.runs(task, guard, "clean") for guard in (OURS, NONE))
            for optimizer in TASKS[task].choices:
                own = [run for run in ours if run.optimizer == optimizer]
                scores = (
                    [r.score for r in runs if r.optimizer == optimizer] for runs in (plain, ours)
                )
                spreads = [f"{statistics.fmean(s):.3f} ± {statistics.stdev(s):.3f}" for s in scores]
                skipped = f"{sum(r.skipped for r in own)} of {sum(len(r.losses) for r in own)}"
                yield [task, optimizer, *spreads, skipped, str(sum(r.rollbacks for r in own))]


def draw(results: Results, path: Path) -> None:
    """The language model's training loss under AdamW, in three of the accidents."""
    figure = Figure(figsize=(10, 3), layout="constrained")
    panels = figure.subplots(1, 3, sharey=True)
    titles = {"30 batches": "30 bad batches", "one weight": "One weight set to 10,000"}
    titles["lr x100"] = "The lr 100 times too high for 5 steps"
    colours = {NONE: "#b9bec7", "Clipping at 1": "#e08a1e", OURS: "#1f5fbf"}
    for axes, (event, title) in zip(panels, titles.items(), strict=True):
        for guard, colour in colours.items():
            losses = results.by_key["language model", "AdamW", SEEDS[0], guard, event].losses
            smooth = [
                statistics.median(losses[max(at - 4, 0) : at + 5]) for at in range(len(losses))
            ]
            axes.plot(smooth, color=colour, label=guard, linewidth=1.3)
        axes.set(title=title, xlabel="step", ylim=(1.2, 5))
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("training loss, median of 9 steps")
    panels[0].legend(frameon=False, loc="upper right", fontsize=9, handlelength=1)
    figure.savefig(path, dpi=110)


def main(folder: Path, guards: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    jobs = [
        (task, optimizer, seed, guard)
        for guard, task in product(guards, TASKS)
        for optimizer, seed in product(TASKS[task].choices, SEEDS)
    ]
    with ProcessPoolExecutor(os.cpu_count()) as pool:
        done = pool.map(partial(results_of, folder=folder), jobs)
        results = Results([result for some in done for result in some])
    if not {NONE, OURS} <= set(guards):
        return
    print_machine()
    print("\nPoints lost, or % added to the language model's loss: the worst optimizer's mean.")
    peers, ours = [guard for guard in guards if guard != OURS], [OURS, "Its worst run"]
    print_table(["Model", "Accident", *peers, *ours], results.rows(ACCIDENTS, peers))
    print_table(["Model", "Change", *ours], results.rows(CHANGES, []))
    headings = ["Clean runs", "Optimizer", NONE, OURS, "Steps skipped", "Rollbacks"]
    print_table(headings, results.clean_rows())
    if len(guards) == len(GUARDS):
        draw(results, FIGURES / "spikes.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="keeps the results, so that a rerun goes on")
    parser.add_argument("--guards", nargs="+", choices=GUARDS, default=list(GUARDS))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        main(arguments.folder or Path(temporary), arguments.guards)
