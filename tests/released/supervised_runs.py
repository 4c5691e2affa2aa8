"""A supervised run whose hold-out has near-copies of training images, and how it was stored.

`python tests/released/supervised_runs.py FOLDER` stores one with the installed version.
"""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from recipes.data import ImageData
from recipes.export import export
from recipes.fit import fit

COMMAND = [
    *("--config=cifar10/supervised_resnet18", "--model.backbone=resnet_mini", "--run_dir=run"),
    *("--model.backbone_args={channels: [4, 4, 4, 4]}", "--data.root=images", "--data.holdout=0.3"),
    *("--data.batch_size=8", "--data.image_size=16", "--data.num_workers=0"),
    *("--model.optimization.schedule.warmup_epochs=0", "--trainer.max_epochs=1"),
    *("--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false"),
]


def write_parts():
    """The first 20 of 40 parts have two shots."""
    for number in range(60):
        part = number % 40
        pixels = np.random.default_rng(part).integers(8, 240, (4, 4, 3)).repeat(6, 0).repeat(6, 1)
        (folder := Path("images", "ab"[part % 2])).mkdir(parents=True, exist_ok=True)
        image = Image.fromarray((pixels + number // 40).astype(np.uint8))
        image.save(folder / f"part{part}_{number // 40}.png")


if __name__ == "__main__":
    (target := Path(sys.argv[1]).resolve()).mkdir()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_parts()
        fit(COMMAND)
        for name in ("last.ckpt", "best.ckpt"):
            checkpoint = torch.load(f"run/{name}", weights_only=True)
            if run := checkpoint.get("callbacks", {}).get("RunFolder"):
                run |= {"earlier": [("run", checkpoint["global_step"])], "working_dir": "."}
            torch.save(checkpoint, target / name)
        shutil.copy("run/config.yaml", target)
        export("run/last.ckpt", target / "export")
        (data := ImageData("images", holdout=0.3, image_size=16, batch_size=8)).setup("fit")
        held = [data.splits.val.name(index) for index in range(len(data.splits.val))]
        (target / "held.json").write_text(json.dumps(held, indent=0))
