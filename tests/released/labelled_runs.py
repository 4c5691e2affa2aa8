"""A run on a table with the label -1 and with numbered classes, and how it was stored.

`python tests/released/labelled_runs.py FOLDER` stores one with the installed version.
"""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path

import torch

from recipes.fit import fit
from tests.images import write_image

COMMAND = [
    *("--config=quickstart", "--model.backbone_args={channels: [8, 8, 8, 8]}", "--run_dir=run"),
    *("--model.hidden_dim=8", "--model.output_dim=4", "--data.root=images", "--data.batch_size=8"),
    *("--data.labels=labels.csv", "--trainer.accelerator=cpu", "--trainer.max_epochs=1"),
    "--trainer.enable_progress_bar=false",
]


def write_table():
    colours = {"2": (200, 40, 40), "10": (40, 40, 200), "-1": (40, 200, 40)}
    rows = [(number, label) for number, label in enumerate([*colours] * 8)]
    for number, label in rows:
        write_image(f"images/{number}.png", colours[label], seed=number)
    lines = [f"{number}.png,{label}" for number, label in rows]
    Path("labels.csv").write_text("\n".join(["path,label", *lines]))


if __name__ == "__main__":
    (target := Path(sys.argv[1]).resolve()).mkdir()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_table()
        fit(COMMAND)
        checkpoint = torch.load("run/last.ckpt", weights_only=True)
        checkpoint["callbacks"]["RunFolder"] |= {"earlier": [("run", 2)], "working_dir": "."}
        torch.save(checkpoint, target / "last.ckpt")
        for name in ("best.ckpt", "config.yaml"):
            shutil.copy(Path("run", name), target)
