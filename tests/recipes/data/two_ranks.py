"""Under torchrun: each kind of source with a cache, on two processes and then on one."""

import json
import os

import torch.distributed as dist

from recipes.run.callbacks import record
from tests.images import Batches, runner_for, tiny
from tests.modules import SaveAt

record.write_report = lambda *_, **__: None
ROOTS = json.loads(os.environ["ROOTS"])


def train(root, devices, *more):
    # Without learning or BatchNorm, the metrics depend on the data alone.
    fixed = "--model.backbone=vit_mini", "--model.optimization.optimizer.lr=0"
    data = f"--data.batch_size={4 // devices}", "--data.storage=stream", "--data.holdout=0.3"
    arguments = tiny("d", *fixed, *data, f"--trainer.devices={devices}", "--data.cache_dir=c")
    cli = runner_for([*arguments, "--model.probe=false", *more], data={"root": root})
    cli.trainer.callbacks += [batches := Batches(), SaveAt(1)]
    cli.fit()
    metrics = cli.trainer.callback_metrics
    return {
        "views": [view.sum().item() for views, _ in batches.seen.values() for view in views],
        "labels": [labels.tolist() for _, labels in batches.seen.values()],
        "metrics": [metrics[name].item() for name in ("val/knn_top1", "val/effective_rank")],
        "inputs": cli.model.inputs.as_stored(),
    }


ours = [[train(root, 2), train(root, 2, "--ckpt_path=1.ckpt")] for root in ROOTS]
dist.all_gather_object(ranks := [None, None], ours)
dist.barrier()
dist.destroy_process_group()
if os.environ["RANK"] == "0":
    for variable in ("TORCHELASTIC_RUN_ID", "RANK", "LOCAL_RANK", "WORLD_SIZE"):
        del os.environ[variable]
    print(json.dumps({"ranks": ranks, "alone": train(ROOTS[0], 1)}))
