"""Under torchrun: each rank has a cache of its own, and one takes longer than collectives wait."""

import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from recipes.data import ImageData
from recipes.data.loaders.cache import DiskCache
from tests.modules import trainer

RANK, fill = int(os.environ["RANK"]), DiskCache.fill


def slowly(*arguments):
    time.sleep(3 * RANK)
    fill(*arguments)


DiskCache.fill = slowly
data = ImageData(sys.argv[1], None, 16, batch_size=4, storage="stream", cache_dir=f"cache{RANK}")
data.trainer = trainer(devices=2, strategy="ddp")
data.trainer.strategy.setup_environment()
dist.barrier()  # the ranks may take long to start
dist.distributed_c10d._set_pg_timeout(timedelta(seconds=2))
data.setup("validate")
data.val_dataloader()
dist.barrier()
assert len(list(Path(f"cache{RANK}").rglob("*.npy"))) == 33
print("cached 33 images")
dist.destroy_process_group()
