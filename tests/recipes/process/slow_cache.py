"""Under torchrun: each rank has a cache of its own, and one takes longer than collectives wait."""

import os
import sys
import time
from datetime import timedelta

import torch.distributed as dist

from recipes.data import ImageData
from recipes.data.loaders.reduced import ReducedImages
from tests.images import cached_count
from tests.modules import trainer

RANK, fill = int(os.environ["RANK"]), ReducedImages.fill


def slowly(*arguments):
    time.sleep(3 * RANK)
    fill(*arguments)


ReducedImages.fill = slowly
data = ImageData(sys.argv[1], None, 16, batch_size=4, storage="stream", cache_dir=f"cache{RANK}")
data.trainer = trainer(devices=2, strategy="ddp")
data.trainer.strategy.setup_environment()
dist.barrier()  # the ranks may take long to start
dist.distributed_c10d._set_pg_timeout(timedelta(seconds=2))
data.setup("validate")
data.val_dataloader()
dist.barrier()
assert cached_count(f"cache{RANK}") == 33
print("cached 33 images")
dist.destroy_process_group()
