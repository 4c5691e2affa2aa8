"""A Dataset that counts its reads. As a script, it trains and resumes on two ranks."""

import json
from collections import Counter

import torch.distributed as dist

from recipes.run.callbacks import record
from tests.images import blocks, names, runner_for, tiny


class Counted:
    def __init__(self, parts, shots=1):
        self.items = [(part, shot) for part in parts for shot in range(shots)]
        self.targets, self.reads = [part % 2 for part, _ in self.items], Counter()

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        self.reads[index] += 1
        return blocks(*self.items[index]), self.targets[index]


def data_sets(is_given):
    """In a given split, the first validation image is a training image too."""
    if is_given:
        return {"root": Counted(range(600)), "val_root": Counted(range(599, 700))}
    return {"root": Counted(range(350), shots=2)}


def start(is_given, steps, *more):
    """How many images a run has read after that many steps in all, and which ones it scores."""
    data = data_sets(is_given)
    words = "--data.storage=stream", "--data.num_workers=0", "--trainer.limit_val_batches=0"
    words += f"--trainer.max_steps={steps}", f"--run_dir=run{is_given}"
    (runner := runner_for(tiny("unused", *words, *more), data=data)).fit()
    read = sum(len(one.reads) for one in data.values())
    return read, names(runner.datamodule.splits.val.labelled())


if __name__ == "__main__":
    record.write_report = lambda *_, **__: None
    runs = [start(given, steps, "--trainer.devices=2") for given in (0, 1) for steps in (1, 2)]
    dist.all_gather_object(ranks := [None, None], runs)
    dist.barrier()
    dist.destroy_process_group()
    print(json.dumps(ranks))
