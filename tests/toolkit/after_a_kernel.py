"""Run a threaded kernel, then train with the given strategy and loader workers."""

import sys
from functools import partial

import torch

from tests.modules import Regressor, loader, trainer
from tests.optimizer_cases import parameters, take_steps
from toolkit import Optimization
from toolkit.optim import LARS

if __name__ == "__main__":
    torch.set_num_threads(2)
    params = parameters((600, 600))
    take_steps(LARS(params, lr=1, backend="fused"), params, [0])
    # torch's own threaded operations hang in a forked process.
    torch.set_num_threads(1 if sys.argv[1] == "ddp_fork" else 2)

    model = Regressor(Optimization(partial(LARS, lr=1, backend="fused")))
    # Large enough for the threaded kernel.
    model.net.extend([torch.nn.Linear(6, 20_000), torch.nn.Linear(20_000, 6)])
    before = model.net[-1].weight.clone()
    runner = trainer(devices=2, strategy=sys.argv[1], max_steps=2)
    runner.fit(model, loader(num_workers=1, multiprocessing_context="fork"))
    if runner.is_global_zero:
        print("unchanged" if torch.equal(model.net[-1].weight, before) else "trained")
