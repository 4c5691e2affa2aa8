"""Runs on a folder that were stopped half-way, and how they were stored.

`python tests/released/folder_runs.py KIND FOLDER` stores one with the installed version.
"""

import contextlib
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import Callback
from PIL import Image

from tests.images import runner_for

STOPPED_AT, STEPS = 2, 6
COMMAND = [
    *("--config=quickstart", "--model.backbone_args={channels: [16, 16, 16, 16]}"),
    *("--model.hidden_dim=8", "--model.output_dim=4", "--data.root=images", "--data.batch_size=8"),
    *("--data.holdout=0.25", f"--trainer.max_steps={STEPS}", "--trainer.accelerator=cpu"),
    "--trainer.enable_progress_bar=false",
]


def write_folder(kind):
    """`mixed` has what 0.1.0 read otherwise than today: 12 bits, infrared, pages and HEIC."""
    for number in range(36):
        (folder := Path("images", "abc"[number % 3])).mkdir(parents=True, exist_ok=True)
        values = (np.arange(5 * 400).reshape(5, 20, 20) * (number + 7) ** 2 % 4093).astype(
            np.uint16
        )
        grey, *others = (Image.fromarray((band >> 4).astype(np.uint8)) for band in values)
        path = folder / f"{number}.tif"
        if kind == "bands":
            first, *pages = map(Image.fromarray, values)
            first.save(path, save_all=True, append_images=pages)
        elif number % 4 == 0:
            Image.merge("RGBA", others).save(path)
        elif number % 4 == 1:
            grey.save(path, save_all=True, append_images=others)
        else:
            Image.fromarray(values[0]).save(path)
    if kind == "mixed":
        Path("images/a/phone.heic").write_bytes(Path("images/a/0.tif").read_bytes())


class Seen(Callback):
    def __init__(self):
        self.batches = {}

    def on_train_batch_start(self, trainer, module, batch, index):
        self.batches[trainer.global_step] = torch.cat([view.mean(dim=(2, 3)) for view in batch[0]])
        val = trainer.datamodule.splits.val
        self.held = [Path(val.name(index)).name for index in range(len(val))]


class _Save(Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == STOPPED_AT:
            trainer.save_checkpoint("stopped.ckpt")


if __name__ == "__main__":
    (target := Path(sys.argv[2]).resolve()).mkdir()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_folder(sys.argv[1])
        cli = runner_for(COMMAND)
        cli.trainer.callbacks += [seen := Seen(), _Save()]
        cli.fit()
        checkpoint = torch.load("stopped.ckpt", weights_only=True)
    checkpoint["callbacks"]["RunFolder"]["earlier"] = [("runs/gone", STOPPED_AT)]
    if "working_dir" in checkpoint["callbacks"]["RunFolder"]:
        checkpoint["callbacks"]["RunFolder"]["working_dir"] = "."
    torch.save(checkpoint, target / "stopped.ckpt")
    torch.save({"batches": seen.batches, "held": seen.held}, target / "seen.pt")
