"""How the samples in format-3/stopped were made, by commit b40dd07.

`python -m tests.released.format_3 FOLDER` stores them with the installed version.
"""

import contextlib
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from lightning.pytorch import seed_everything
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

from recipes.encoder import Encoder
from recipes.evaluate import evaluate
from recipes.export import export
from recipes.predict import predict
from tests.images import names, run, write_parts
from tests.modules import Regressor, SaveAt, dataset, loader, trainer
from tests.recipes.run.test_resume import TerminateAt
from toolkit import Optimization, WarmupCosine, param_groups
from toolkit.optim import LAMB, Muon

STOPPED_AT, STEPS = 8, 15
IMAGES = torch.linspace(-2, 2, 2 * 3 * 16 * 16).view(2, 3, 16, 16)
START = Path(__file__).resolve().parent / "format-2/encoder"
FINETUNE = [
    *("--config=finetune", "--model.pretrained=start", "--data.root=parts", "--data.holdout=0.3"),
    *("--data.batch_size=8", "--data.num_workers=0", "--data.image_size=16"),
    *("--model.optimization.schedule.warmup_epochs=0.5", f"--trainer.max_steps={STEPS}"),
    *("--trainer.max_epochs=3", "--trainer.check_val_every_n_epoch=1"),
    *("--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false"),
]
OPTIMIZERS = {"adamw": torch.optim.AdamW, "muon": partial(Muon, precision="float32")}


def write_images():
    """The first 20 of 44 parts have two shots."""
    write_parts("parts", range(20), 2)
    return write_parts("parts", range(20, 44))


def train_mixin(*callbacks, ckpt_path=None):
    """Five shuffled batches make an epoch."""
    seed_everything(0, verbose=False)
    model = Regressor(Optimization(partial(LAMB, lr=0.1), WarmupCosine(warmup_steps=3)))
    runner = trainer(max_steps=STEPS, callbacks=list(callbacks))
    runner.fit(model, loader(size=40, shuffle=True), ckpt_path=ckpt_path)
    return model


def plain_loop(name):
    """A model, its optimizer, and a function that takes some steps."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.Linear(8, 6))
    optimizer = OPTIMIZERS[name](param_groups(model), lr=0.02, weight_decay=0.1)
    inputs, targets = dataset().tensors

    def train(steps):
        for _ in range(steps):
            nn.functional.mse_loss(model(inputs), targets).backward()
            optimizer.step()
            optimizer.zero_grad()

    return model, optimizer, train


def loop_state(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def store_finetune(target):
    shutil.copytree(START, "start")
    whole = run([*FINETUNE, "--run_dir=whole"])
    with contextlib.suppress(SystemExit):
        run([*FINETUNE, "--run_dir=run"], TerminateAt(STOPPED_AT))
    (folder := target / "finetune").mkdir(parents=True)
    checkpoint = torch.load("run/last.ckpt", weights_only=True)
    step = checkpoint["global_step"]
    checkpoint["callbacks"]["RunFolder"].update(earlier=[("run", step)], working_dir=".")
    torch.save(checkpoint, folder / "last.ckpt")
    for name in ("best.ckpt", "config.yaml"):
        shutil.copy(Path("run", name), folder)
    held = names(whole.datamodule.splits.val)
    torch.save({"weights": whole.model.state_dict(), "held": held}, folder / "reached.pt")

    export("whole/last.ckpt", target / "export")
    evaluate("start", "parts", holdout=0.3, save=target / "classifier")
    logits = {}
    for name in ("export", "classifier"):
        encoder = Encoder.load(target / name)
        logits[name] = encoder.classifier(encoder.model(IMAGES)).detach()
        predict(target / name, "parts", target / f"{name}.csv")
    torch.save(logits, target / "logits.pt")


def store_loops(target):
    weights = train_mixin(SaveAt(STOPPED_AT)).state_dict()
    (target / "mixin").mkdir()
    shutil.copy(f"{STOPPED_AT}.ckpt", target / "mixin/last.ckpt")
    torch.save({"weights": weights}, target / "mixin/reached.pt")
    for name in OPTIMIZERS:
        model, optimizer, train = plain_loop(name)
        train(STOPPED_AT)
        dcp.save(loop_state(model, optimizer), checkpoint_id=name)
        train(STEPS - STOPPED_AT)
        torch.save(model.state_dict(), Path(name, "reached.pt"))
        shutil.copytree(name, target / "distributed" / name)


if __name__ == "__main__":
    destination = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_images()
        store_finetune(destination)
        store_loops(destination)
