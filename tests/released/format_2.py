"""How the samples in format-2/stopped were made, by commit fe1a00a.

`python -m tests.released.format_2 FOLDER` stores them with the installed version.
"""

import contextlib
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.utils.data import DataLoader

from recipes.embed import embed
from recipes.evaluate import evaluate
from recipes.fit import fit
from recipes.predict import predict
from tests.images import write_clothes
from tests.modules import SaveAt, trainer
from toolkit import Optimization, OptimizerMixin, WarmupCosine, layer_decay
from toolkit.optim import Muon

STOPPED_AT, STEPS = 4, 12
_SHORT = ["--data.root=clothes", "--data.image_size=16", "--data.num_workers=0"]
_SHORT += ["--trainer.max_epochs=2", "--trainer.accelerator=cpu"]
_SHORT += ["--trainer.enable_progress_bar=false", "--model.optimization.schedule.warmup_epochs=0.5"]
_RESNET = ["--model.backbone=resnet_mini", "--model.backbone_args={channels: [16, 16, 16, 16]}"]
_HEADS = ["--model.hidden_dim=16", "--model.output_dim=8"]
_BATCH = "--data.batch_size=16"
COMMANDS = {
    "teacher": ["--config=quickstart", "--model=MoCoV3", *_SHORT, *_RESNET, *_HEADS, _BATCH],
    "muon": ["--config=cifar10/fast", *_SHORT, *_RESNET, *_HEADS, "--data.global_batch_size=16"],
    "finetune": ["--config=cifar10/finetune", *_SHORT, _BATCH, "--model.pretrained=muon.ckpt"],
}


def write_images():
    return write_clothes("clothes", 116)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 12), nn.Linear(12, 8)

    def forward(self, rows):
        return rows + self.down(self.up(rows).relu())


class Tagger(OptimizerMixin, LightningModule):
    """Muon with layer decay, on a model with an embedding table."""

    def __init__(self):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(20, 8), nn.Sequential(Block(), Block())
        self.head = nn.Linear(8, 3)
        muon = partial(Muon, lr=0.05, weight_decay=0.1, precision="float32")
        self.optimization = Optimization(muon, WarmupCosine(), rules=layer_decay(self, 0.5))

    def training_step(self, tokens):
        return nn.functional.cross_entropy(self.head(self.blocks(self.embed(tokens))), tokens % 3)


def train_tagger(*callbacks, ckpt_path=None):
    runner, model = trainer(max_steps=STEPS, callbacks=list(callbacks)), Tagger()
    runner.fit(model, DataLoader(torch.arange(20), 5), ckpt_path=ckpt_path)
    return model


def store_run(name, folder):
    run = fit(COMMANDS[name], trainer={"callbacks": [SaveAt(STOPPED_AT)]})
    shutil.copy(run.checkpoint, f"{name}.ckpt")
    checkpoint = torch.load(f"{STOPPED_AT}.ckpt", weights_only=True)
    assert torch.load(run.checkpoint, weights_only=True)["global_step"] == STEPS
    checkpoint["callbacks"]["RunFolder"].update(
        earlier=[("runs/gone", STOPPED_AT)], working_dir=".", objects=[]
    )
    folder.mkdir(parents=True)
    torch.save(checkpoint, folder / "last.ckpt")
    config = (run.folder / "config.yaml").read_text().partition("# Given as objects")[0]
    (folder / "config.yaml").write_text(config)
    embed(folder / "last.ckpt", "clothes", f"{name}.npz")
    weights = torch.load(run.checkpoint, weights_only=True)["state_dict"]
    features = torch.from_numpy(np.load(f"{name}.npz")["features"][:8].copy())
    torch.save({"weights": weights, "features": features}, folder / "reached.pt")


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_images()
        for name in COMMANDS:
            store_run(name, target / name)
        evaluate("muon.ckpt", "clothes", save=target / "classifier")
        predict(target / "classifier", "clothes", target / "predictions.csv")
        weights = train_tagger(SaveAt(STOPPED_AT)).state_dict()
        (target / "layer_decay").mkdir()
        shutil.copy(f"{STOPPED_AT}.ckpt", target / "layer_decay/last.ckpt")
        torch.save({"weights": weights}, target / "layer_decay/reached.pt")
