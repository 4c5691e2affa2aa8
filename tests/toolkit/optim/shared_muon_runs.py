"""On two ranks: Muon's products are shared, and the weights are one process's."""

import copy
import json
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils.data import DataLoader, DistributedSampler

from tests.modules import SaveAt, trainer
from toolkit import Optimization, OptimizerMixin, Rule, param_groups
from toolkit.optim import Muon
from toolkit.optim.engine import owners

RULES = [Rule("qkv.weight", options={"blocks": 3}), Rule("out.*", lr_scale=0.5)]
SETTINGS = {"lr": 0.01, "weight_decay": 0.1, "precision": "float32"}
MATRICES = 3 + 3 + 1  # the blocks, the experts and `out`
TOKENS = torch.randint(11, (32, 5), generator=torch.Generator().manual_seed(0))


class Model(OptimizerMixin, LightningModule):
    def __init__(self, optimizer=Muon):
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.qkv = nn.Embedding(11, 6), nn.Linear(6, 9)
        self.experts = nn.Parameter(torch.randn(3, 9, 7) / 5)
        self.out, self.head = nn.Linear(7, 5), nn.Linear(5, 11)
        self.optimization = Optimization(partial(optimizer, **SETTINGS), rules=RULES)

    def forward(self, tokens):
        mixed = torch.einsum("btc,ecd->btd", self.qkv(self.tokens(tokens[:, :-1])), self.experts)
        return nn.functional.cross_entropy(self.head(self.out(mixed.tanh())).mT, tokens[:, 1:])

    def training_step(self, tokens):
        return self(tokens)


def fit(model, ranks=1, callbacks=(), ckpt_path=None):
    rank = dist.get_rank() if ranks > 1 else 0
    data = DataLoader(TOKENS, 8 // ranks, sampler=DistributedSampler(TOKENS, ranks, rank))
    spread = {"devices": 2, "strategy": DDPStrategy()} if ranks > 1 else {}
    trainer(max_epochs=1, callbacks=list(callbacks), **spread).fit(model, data, ckpt_path=ckpt_path)
    return model


def distance(first, second):
    whole = (getattr(p, "full_tensor", p.detach)() for p in first.parameters())
    return max((a - b).abs().max().item() for a, b in zip(whole, second.parameters(), strict=True))


def observed(step):
    """The collectives in a step, and how many matrices each rank orthogonalises."""
    with (
        mock.patch.object(owners, "orthogonalised", wraps=owners.orthogonalised) as spy,
        torch.profiler.profile() as profile,
    ):
        step()
    dist.all_gather_object(counts := [0, 0], sum(len(call.args[0]) for call in spy.call_args_list))
    return [sum(event.name.startswith("c10d::") for event in profile.events()), counts]


def by_hand(model, **settings):
    """Every rank sees the whole batch."""
    optimizer = Muon(param_groups(model, RULES, lr=0.01), **SETTINGS | settings)
    for batch in TOKENS.split(8):
        optimizer.zero_grad()
        model(batch).backward()
        seen = observed(optimizer.step)
    if settings.get("process_group"):
        assert copy.deepcopy(optimizer).process_group is None
    return seen


def on_two_dimensions(shape):
    """As with tensor parallelism beside FSDP2."""
    mesh = dist.init_device_mesh("cpu", shape)
    torch.manual_seed(0)
    whole, grad = nn.Parameter(torch.randn(5, 7)), torch.randn(5, 7)
    split = partial(
        distribute_tensor, device_mesh=mesh, placements=[Shard(1), Shard(0)][: len(shape)]
    )
    param = nn.Parameter(split(whole.detach().clone()))
    whole.grad, param.grad = grad, split(grad)
    Muon([whole], **SETTINGS).step()
    Muon([param], **SETTINGS).step()
    return (param.full_tensor() - whole).abs().max().item()


class ExtraStep(Callback):
    def on_train_end(self, trainer, module):
        self.seen = observed(trainer.optimizers[0].step)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    results, everyone = {}, dist.group.WORLD
    by_hand(alone := Model())
    results["by hand"] = [
        *by_hand(model := Model(), process_group=everyone),
        distance(model, alone),
    ]
    results["FSDP2"] = [*by_hand(model := fully_shard(Model())), distance(model, alone)]
    by_hand(half := Model().bfloat16(), precision="bfloat16")
    seen = by_hand(model := Model().bfloat16(), precision="bfloat16", process_group=everyone)
    results["bfloat16"] = [*seen, distance(model, half)]
    results["other layouts"] = max(map(on_two_dimensions, [(2,), (2, 1), (1, 2)]))
    fit(Model(), 2, [extra := ExtraStep()])
    results["mixin"] = extra.seen
    zero = fit(Model(partial(ZeroRedundancyOptimizer, optimizer_class=Muon)), 2)
    model = fit(Model(), 2, [SaveAt(2)])
    results["ZeRO"] = distance(zero, model)
    results["resumed from one rank"] = distance(fit(Model(), 2, ckpt_path="1.ckpt"), model)
    if dist.get_rank() == 0:
        torch.save(model.state_dict(), "reached.pt")
        print(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()
