"""Runs that a release stopped half-way: their commands, and how they were stored.

`python -m tests.released.runs` stores them for the installed version.
"""

import contextlib
import shutil
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch
from lightning.pytorch import Callback
from torch import nn

from tests.images import folder_of, run
from tests.modules import Regressor, SaveAt, loader, trainer
from toolkit import Optimization, Rule, WarmupCosine, WarmupLinear
from toolkit.optim import LAMB

STOPPED_AT, STEPS = 4, 8
_SHORT = [
    *("--data.root=fashion-mnist-10k", "--data.batch_size=16", "--data.bank_size=64"),
    *("--trainer.max_epochs=2", "--trainer.limit_train_batches=6", f"--trainer.max_steps={STEPS}"),
    *("--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false"),
    "--model.optimization.schedule.warmup_epochs=0.5",
]
_VIT = ["--model.backbone=vit_mini", "--data.image_size=16"]
_VIT += ["--model.backbone_args={embed_dim: 24, depth: 1, drop_rate: 0.0}"]
_RESNET = ["--model.backbone=resnet_mini", "--model.backbone_args={channels: [16, 16, 16, 16]}"]
_HEADS = ["--model.hidden_dim=16", "--model.output_dim=8"]
_DECODER = ["--model.decoder_dim=16", "--model.decoder_depth=1", "--model.decoder_heads=2"]
_LR = "--model.optimization.optimizer.lr"
COMMANDS = {
    "mocov3": ["--config=cifar10/mocov3_vit", *_SHORT, *_VIT, *_HEADS, f"{_LR}=0.05"],
    "mae": ["--config=cifar10/mae_vit", *_SHORT, *_VIT, *_DECODER, f"{_LR}=0.05"],
    "simclr": ["--config=cifar10/simclr_resnet18", *_SHORT, *_RESNET, *_HEADS],
    "finetune": ["--config=cifar10/finetune", *_SHORT, "--model.pretrained=source.ckpt"],
}


class Inputs(Callback):
    """The mean of each view of each image, and the labels, by step."""

    def __init__(self):
        self.seen = {}

    def on_train_batch_start(self, trainer, module, batch, index):
        means = [view.mean(dim=(1, 2, 3)) for view in batch[0]]
        self.seen[trainer.global_step] = torch.stack([*means, batch[1].float()]).cpu()


def own_module():
    rules = [Rule("net.0.*", lr_scale=0.5), Rule(nn.LayerNorm, weight_decay=0.01, adapt=True)]
    return Regressor(
        Optimization(
            partial(LAMB, lr=0.4, weight_decay=0.1),
            WarmupCosine(warmup_steps=3),
            "sqrt",
            rules,
            weight_decay_schedule=WarmupLinear(end=2.0),
        )
    )


def store_recipe(name, folder, source):
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        shutil.copy(source, "source.ckpt")
        cli = run(COMMANDS[name], SaveAt(STOPPED_AT), inputs := Inputs())
        shutil.copy(folder_of(cli) / "config.yaml", folder)
        checkpoint = torch.load(f"{STOPPED_AT}.ckpt", weights_only=True)
    checkpoint["callbacks"]["RunFolder"]["earlier"] = [("runs/gone", STOPPED_AT)]
    torch.save(checkpoint, folder / "last.ckpt")
    torch.save({"weights": cli.model.state_dict(), "inputs": inputs.seen}, folder / "reached.pt")


def store_own_module(folder):
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        model = own_module()
        trainer(max_steps=STEPS, callbacks=[SaveAt(STOPPED_AT)]).fit(model, loader())
        shutil.copy(f"{STOPPED_AT}.ckpt", folder / "last.ckpt")
    torch.save({"weights": model.state_dict()}, folder / "reached.pt")


if __name__ == "__main__":
    release = Path(__file__).resolve().with_name(version("layerwise"))
    for name in COMMANDS:
        (release / name).mkdir()
        store_recipe(name, release / name, release / "last.ckpt")
    (release / "own_module").mkdir()
    store_own_module(release / "own_module")
