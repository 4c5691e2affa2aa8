"""Under torchrun: each rank has a cache of its own, and one takes longer than collectives wait."""

import os
import sys
import time
from datetime import timedelta

import torch.distributed as dist

from recipes.data import ImageData
from recipes.data.cache import DiskCache
from tests.modules import trainer
from tests.recipes.method_cases import build

RANK, fill = int(os.environ["RANK"]), DiskCache.fill


def slowly(*arguments):
    time.sleep(6 * RANK)
    fill(*arguments)


DiskCache.fill = slowly
model = build("SimCLR", backbone_args={"depth": 1})
data = ImageData(sys.argv[1], None, 16, batch_size=4, storage="stream", cache_dir=f"cache{RANK}")
dist.init_process_group("gloo")  # the ranks may take long to start
dist.barrier()
dist.distributed_c10d._set_pg_timeout(timedelta(seconds=4))
run = trainer(devices=2, strategy="ddp", max_steps=2, limit_val_batches=0)
run.fit(model, data)
print(f"trained {run.global_step} steps")
dist.barrier()
dist.destroy_process_group()
