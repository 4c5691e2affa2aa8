"""Store samples of today's formats: `python -m tests.released.store`.

Run it when the format's number rises. What is stored already stays as it is.
"""

import contextlib
import copy
import shutil
import sys
import tempfile
from pathlib import Path

import torch

from recipes.export import export
from tests.images import folder_of, run
from tests.optimizer_cases import KERNEL_CASES, MUON, parameters, take_steps
from toolkit.migrate import FORMAT

# With fewer channels, torch 2.14 can hang in a channels-last convolution on CPU.
TINY_QUICKSTART = [
    *("--config=quickstart", "--model.backbone_args={channels: [16, 16, 16, 16]}"),
    *("--model.hidden_dim=8", "--model.output_dim=4", "--data.bank_size=64"),
    *("--trainer.max_epochs=2", "--trainer.limit_train_batches=3", "--trainer.max_steps=4"),
    *("--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false"),
]


def store_quickstart(folder):
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        written = folder_of(run(TINY_QUICKSTART))
        shutil.copy(written / "config.yaml", folder)
        checkpoint = torch.load(written / "last.ckpt", weights_only=True)
    checkpoint["callbacks"]["RunFolder"]["earlier"] = [("runs/gone", 4)]  # not the scratch path
    checkpoint["callbacks"]["RunFolder"]["working_dir"] = "."
    torch.save(checkpoint, folder / "last.ckpt")
    export(folder / "last.ckpt", folder / "encoder")


def store_optimizers(path, cases):
    """Each after three steps, with a fourth gradient and the weights that it leads to."""
    samples = {}
    for case in cases:
        for dtype in (torch.float32, torch.bfloat16):
            optimizer = case(params := parameters(dtype=dtype))
            take_steps(optimizer, params, range(3))
            sample = {"weights": [param.detach().clone() for param in params]}
            sample["state_dict"] = copy.deepcopy(optimizer.state_dict())
            for param in params:
                param.grad = torch.randn_like(param)
            sample["gradients"] = [param.grad.clone() for param in params]
            optimizer.step()
            samples[f"{case} {dtype}"] = sample | {"next": [param.detach() for param in params]}
    torch.save(samples, path)


if __name__ == "__main__":
    (target := Path(__file__).resolve().with_name(f"format-{FORMAT}")).mkdir()
    store_quickstart(target)
    if "--optimizers" in sys.argv:  # when their state has changed too
        store_optimizers(target / "optimizers.pt", KERNEL_CASES)
        store_optimizers(target / "muon.pt", [MUON])
