"""Every method on a DataModule that is not ours. As a script, it runs under torchrun."""

import json
import os

import torch
from lightning.pytorch import Callback

from recipes import methods
from recipes.fit import fit
from recipes.run.callbacks import record
from tests.pipelines import MEAN, STD, Pipeline
from tests.processes import ROOT
from tests.recipes.method_cases import METHODS

START = str(ROOT / "tests/released/format-3/encoder")
CASES = {name: {"backbone": "vit_mini", **settings} for name, settings in METHODS.items()}
CASES["LinearEvaluation"] = {"pretrained": START}
CASES["Distillation"] = {"backbone": "vit_mini", "teacher": START, "mean": MEAN, "std": STD}


class Stop(Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 5:  # in mid-epoch, on one rank and on two
            raise InterruptedError


def train_and_resume(name, devices):
    """Whether a resumed run ends on the unbroken one's weights, and the former's metrics."""
    optimization = {"optimizer": {"class_path": "AdamW", "lr": 0.01}}
    model = {"class_path": name, "image_size": 16, "optimization": optimization, **CASES[name]}
    trainer = {"max_steps": 9, "accelerator": "cpu", "devices": devices}
    settings = {"model": model, "checkpoint": {"every_n_steps": 1}}

    def train(folder, *callbacks):
        data = Pipeline(getattr(methods, name).view_count or 2, batch_size=4)
        given = trainer | {"enable_progress_bar": False, "callbacks": list(callbacks)}
        return fit(run_dir=f"{name}-{folder}", data=data, trainer=given, **settings)

    unbroken = train("unbroken")
    try:
        train("resumed", Stop())
    except InterruptedError:
        resumed = train("resumed")
    weights = (torch.load(run.checkpoint)["state_dict"].values() for run in (unbroken, resumed))
    return all(map(torch.equal, *weights)), resumed.metrics


if __name__ == "__main__":
    record.write_report = lambda *_, **__: None
    results = {name: train_and_resume(name, 2) for name in CASES}
    if os.environ["RANK"] == "0":
        print(json.dumps(results))
