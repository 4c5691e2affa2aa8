"""Under torchrun: the methods' gradients, and resuming, with two processes."""

import copy
import json
import os
import sys
import traceback
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from torch.utils._python_dispatch import TorchDispatchMode

from recipes.augment import Augment
from recipes.data import ImageData
from recipes.methods.base import info_nce as contrast
from recipes.run.callbacks import record as run_module
from tests.images import run, tiny
from tests.modules import SaveAt, trainer
from tests.processes import ROOT
from tests.recipes.method_cases import METHODS, PUBLISHED, SMALL, build
from tests.recipes.methods.graphs import Losses, traced_graphs

IMAGES, RANK = sys.argv[1], int(os.environ["RANK"])
run_module.write_report = lambda *_, **__: None
results = {}
OURS = (f"{ROOT}/toolkit/", f"{ROOT}/recipes/")


class Capture(Callback):
    """The first step's batch and raw gradients."""

    def on_train_start(self, trainer, module):
        # Batch statistics are shared only on GPUs, so they are left out of this.
        module.eval()
        module.shuffled_patches = lambda images: images[:, 0, 0, :4].argsort(dim=1)
        self.initial = copy.deepcopy(module.state_dict())

    def on_train_batch_start(self, trainer, module, batch, index):
        if index == 0:
            self.batch = batch

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if trainer.global_step == 0:
            self.grads = gradients(module)


def gradients(module):
    return torch.cat([p.grad.flatten() for p in module.parameters() if p.grad is not None])


class Joined(Capture):
    def __init__(self, parts, initial):
        self.parts, self.weights = parts, initial

    def on_train_batch_start(self, trainer, module, batch, index):
        module.load_state_dict(self.weights)
        views = zip(*(part[0] for part in self.parts), strict=True)
        batch[0][:] = map(torch.cat, views)
        batch[1].copy_(torch.cat([part[1] for part in self.parts]))


def fit(name, callback, batch_size, micro_batch=None, **settings):
    model = build(name, **{"frozen_prototype_epochs": 0} if name == "DINO" else {})
    model.micro_batch_size = micro_batch
    data = ImageData(IMAGES, None, 16, [Augment(copies=model.view_count or 3)], batch_size)
    trainer(callbacks=[callback], precision="64-true", limit_val_batches=0, **settings).fit(
        model, data
    )
    return callback


captured = {}
for name in METHODS:
    # The second step would fail if a parameter went unused in the first.
    capture = fit(name, Capture(), 4, devices=2, strategy="ddp", max_steps=2)
    dist.all_gather_object(parts := [None, None], capture.batch)
    with mock.patch.object(contrast, "BLOCK", 24):
        micro_batch = fit(name, Capture(), 4, micro_batch=3, devices=2, strategy="ddp", max_steps=2)
    captured[name] = capture, micro_batch, parts


for name in ("SimCLR", "MoCoV3"):  # these gather across the ranks, and ask which one they are on
    losses = {}
    for compile in (False, True):
        model = build(name, compile=compile, backbone_args={"depth": 1})
        data = ImageData(IMAGES, None, 16, batch_size=4)
        with traced_graphs() as graphs:
            settings = {"devices": 2, "strategy": "ddp", "max_steps": 5, "limit_val_batches": 0}
            trainer(callbacks=[seen := Losses()], **settings).fit(model, data)
        losses[compile] = seen.seen
    results[f"compiled {name}"] = {
        "eager": losses[False],
        "losses": seen.seen,
        "graphs": len(graphs),
    }


class Views(Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_start(self, trainer, module, batch, index):
        self.seen += [view[0].sum().item() for view in batch[0]]


def weights(cli):
    values = cli.model.state_dict().values() if RANK == 0 else cli.model.parameters()
    return torch.cat([value.flatten().double() for value in values])


common = ["--trainer.devices=2", "--data.batch_size=4", "--trainer.max_epochs=2"]
for storage in ("device", "stream"):
    arguments = tiny(IMAGES, *common, f"--data.storage={storage}", "--data.num_workers=1")
    unbroken = run(arguments, SaveAt(2, 3, 4), views := Views())
    results[f"knn {storage}"] = unbroken.trainer.callback_metrics["val/knn_top1"].item()
    results[f"views {storage}"] = views.seen
    results[f"resumed {storage}"] = [
        torch.equal(weights(run([*arguments, f"--ckpt_path={step}.ckpt"])), weights(unbroken))
        for step in (2, 3, 4)
    ]


class Collectives(TorchDispatchMode, Callback):
    """Each step's, by our innermost file, but for DDP's own of gradients and buffers."""

    def __init__(self):
        super().__init__()
        self.steps = [[]]

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d":
            files = [Path(frame.filename) for frame in traceback.extract_stack()]
            by_ddp = any(
                file.match("nn/parallel/*") or file.match("autograd/graph.py") for file in files
            )
            ours = [file.name for file in files if str(file).startswith(OURS)]
            if not by_ddp or ours[-1] == "distributed.py":
                self.steps[-1].append(ours[-1])
        return func(*args, **kwargs or {})

    def on_train_batch_start(self, *_):
        self.steps.append([])

    def on_train_start(self, trainer, module):
        self.initial = [p.detach().clone() for p in module.backbone.parameters()]


fused = ["--model.optimization.optimizer.backend=fused", "--trainer.devices=2"]
for config, more in PUBLISHED.items():
    more = [*more, *["--model.optimization.optimizer=LaProp"] * ("vit" in config), *fused]
    with Collectives() as counted:
        cli = run([f"--config={config}", *SMALL, *more], counted)
    pairs = zip(counted.initial, cli.model.backbone.parameters(), strict=True)
    results[config] = {
        "collectives": counted.steps[1:-1],
        "batch size": cli.datamodule.batch_size,
        "moved": sum(not torch.equal(*pair) for pair in pairs) / len(counted.initial),
        "weights": sum(p.double().sum().item() for p in cli.model.parameters()),
    }

dist.all_gather_object(ranks := [None, None], results)
dist.barrier()  # exiting while gloo's thread still frees a collective's tensors aborts Python
dist.destroy_process_group()
if RANK == 0:
    for variable in ("TORCHELASTIC_RUN_ID", "RANK", "LOCAL_RANK", "WORLD_SIZE"):
        del os.environ[variable]
    errors = {}
    for name, (*captures, parts) in captured.items():
        alone = fit(name, Joined(parts, captures[0].initial), 8, max_steps=1).grads
        errors[name] = [((each.grads - alone).norm() / alone.norm()).item() for each in captures]
    print(json.dumps({"ranks": ranks, "gradient errors": errors}))
