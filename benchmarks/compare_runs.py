"""`layerwise compare` on 100 runs: copies of one run with other settings, without checkpoints."""

import csv
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import against, print_machine, print_table
from benchmarks.recipe_runs import run_recipe
from recipes.run.metrics import FILE
from recipes.support.yaml_text import config_text, read_config

RUNS, SEEDS, STEPS = 100, 4, 100


def write_copies(run: Path, root: Path, repeats: int) -> None:
    """Write the runs, each with the metrics of `run` so many times over."""
    settings = read_config(run / "config.yaml")
    with (run / FILE).open(newline="") as file:
        rows = list(csv.DictReader(file))
    for number in range(RUNS):
        (folder := root / str(number)).mkdir(parents=True)
        settings["seed_everything"] = number % SEEDS
        settings["model"]["init_args"]["temperature"] = (1 + number // SEEDS) / 100
        (folder / "config.yaml").write_text(config_text(settings))
        (folder / ".finished").write_bytes((run / ".finished").read_bytes())
        with (folder / FILE).open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            for first in range(0, repeats * STEPS, STEPS):
                writer.writerows(row | {"step": first + int(row["step"])} for row in rows)


def seconds(*words: str | Path) -> float:
    start = time.monotonic()
    command = [sys.executable, "-m", "recipes.cli", "compare", *words]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - start


def main() -> None:
    print_machine()
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        short = f"--trainer.max_steps={STEPS}", "--data.batch_size=16", "--data.bank_size=100"
        run_recipe(["--config=quickstart", f"--run_dir={run}", *short])
        for repeats in (10, 100):
            write_copies(run, root := Path(scratch, str(repeats)), repeats)
            table, page = seconds(root), seconds(root, "--html", root / "page.html")
            rows.append([f"{repeats * STEPS:,}", against(table, at_most=10), f"{page:.2f}"])
    print_table(["Steps of each run", "The table, s", "With the page, s"], rows)


if __name__ == "__main__":
    main()
