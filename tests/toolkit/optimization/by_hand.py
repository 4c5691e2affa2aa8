"""Runs under the mixin, each beside a loop written by hand. For one process or two."""

import math
from functools import partial

import timm.optim
import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.optim import AdamW, Muon
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader, DistributedSampler

from tests.modules import Regressor, SaveAt, dataset, trainer
from toolkit import Delayed, Optimization, OptimizerMixin, Rule, WarmupConstant, WarmupCosine
from toolkit.optim import LAMB, LARS, LaProp

EPOCHS, STEPS, BATCH = 3, 12, 8


def cosine(step, warmup=2, total=STEPS):
    if step < warmup:
        return (step + 1) / warmup
    return (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2


def share(rank, ranks):
    sampler = DistributedSampler(dataset(), ranks, rank, shuffle=False)
    return DataLoader(dataset(), BATCH // ranks, sampler=sampler)


def batches(ranks):
    """For each step, every rank's batch."""
    return list(zip(*(share(rank, ranks) for rank in range(ranks)), strict=True)) * EPOCHS


def step_at(optimizer, lrs):
    for group, lr in zip(optimizer.param_groups, lrs, strict=True):
        group["lr"] = lr
    optimizer.step()


def backward(model, loss, shares):
    model.zero_grad()
    for batch in shares:
        (loss(batch) / len(shares)).backward()


def decayed_and_not(module):
    params = list(module.parameters())
    return [
        {"params": [param for param in params if param.ndim > 1]},
        {"params": [param for param in params if param.ndim == 1], "weight_decay": 0.0},
    ]


class Scenario:
    settings = {}
    stop = 8  # the Trainer's step after two epochs

    def first_module(self):
        """Trains up to the stop."""
        return self.module()


class MuonWithAdamW(Scenario):
    settings = {"gradient_clip_val": 0.1}

    def module(self):
        rule = Rule("net.[03].weight", optimizer=partial(Muon, lr=0.64, weight_decay=0.1))
        adamw = partial(AdamW, lr=0.32, weight_decay=0.3)
        return Regressor(Optimization(adamw, WarmupCosine(warmup_steps=2), "linear", [rule]))

    def by_hand(self, ranks):
        model = self.module()
        matrices, vectors = decayed_and_not(model)
        muon, adamw = Muon([matrices], weight_decay=0.1), AdamW([vectors])
        for step, shares in enumerate(batches(ranks)):
            backward(model, model.training_step, shares)
            nn.utils.clip_grad_norm_(vectors["params"] + matrices["params"], 0.1)
            step_at(muon, [0.02 * cosine(step)])
            step_at(adamw, [0.01 * cosine(step)])
        return model


class BetasAndSchedules(Scenario):
    def module(self):
        rules = [
            Rule("net.0.*", schedule=Delayed(WarmupCosine(warmup_steps=2), steps=3)),
            Rule("net.3.*", options={"betas": (0.5, 0.6)}, schedule=WarmupConstant(), name="head"),
        ]
        adamw = partial(AdamW, lr=0.01, weight_decay=0.1)
        return Regressor(Optimization(adamw, WarmupCosine(warmup_steps=2), rules=rules))

    def by_hand(self, ranks):
        model = self.module()
        head = [group | {"betas": (0.5, 0.6)} for group in decayed_and_not(model.net[3])]
        groups = [*decayed_and_not(model.net[0]), decayed_and_not(model.net[1])[1], *head]
        optimizer = AdamW(groups, weight_decay=0.1)
        for step, shares in enumerate(batches(ranks)):
            backward(model, model.training_step, shares)
            late = cosine(step - 3, total=STEPS - 3) if step >= 3 else 0
            step_at(optimizer, [0.01 * factor for factor in (late, late, cosine(step), 1, 1)])
        return model


class GAN(OptimizerMixin, LightningModule):
    """The critic takes five steps for each of the generator's. A batch holds samples and noise."""

    steps_its_schedulers = False

    def __init__(self, optimization):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.automatic_optimization = False
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.generator = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6))
            self.critic = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 1))
        self.optimization = optimization

    def critic_loss(self, batch):
        fake = self.generator(batch[1]).detach()
        return (self.critic(batch[0]) - 1).square().mean() + self.critic(fake).square().mean()

    def generator_loss(self, batch):
        return (self.critic(self.generator(batch[1])) - 1).square().mean()

    def turns(self, index):
        return [1] * 5 + [0]

    def training_step(self, batch, index):
        for turn in self.turns(index):
            optimizer = self.optimizers()[turn]
            with self.toggled_optimizer(optimizer):
                optimizer.zero_grad()
                self.manual_backward((self.generator_loss, self.critic_loss)[turn](batch))
                optimizer.step()
            if self.steps_its_schedulers:
                self.lr_schedulers()[turn].step()


class UnequalSteps(Scenario):
    stop = 8 * 6

    def __init__(self, warmup, total_steps):
        # Without `total_steps`, the critic's pace is not known within the first batch. A warm-up
        # that covers that batch does not depend on it.
        self.warmup, self.total_steps = warmup, total_steps

    def module(self):
        laprop, lamb = (partial(kind, lr=0.32, weight_decay=0.1) for kind in (LaProp, LAMB))
        return GAN(
            [
                Optimization(laprop, WarmupCosine(warmup_steps=2), "linear", parameters="gen*"),
                Optimization(
                    lamb,
                    WarmupCosine(warmup_steps=self.warmup),
                    "linear",
                    parameters="critic.*",
                    total_steps=self.total_steps,
                ),
            ]
        )

    def by_hand(self, ranks):
        model = self.module()
        laprop = LaProp(decayed_and_not(model.generator), weight_decay=0.1)
        lamb = LAMB(decayed_and_not(model.critic), weight_decay=0.1)
        for step, shares in enumerate(batches(ranks)):
            for turn in range(5):
                backward(model, model.critic_loss, shares)
                step_at(lamb, [0.01 * cosine(5 * step + turn, self.warmup, 5 * STEPS)] * 2)
            backward(model, model.generator_loss, shares)
            step_at(laprop, [0.01 * cosine(step)] * 2)
        return model


class Plain(LightningModule):
    """The Regressor as it was before its owner moved over."""

    forward, training_step = Regressor.forward, Regressor.training_step

    def __init__(self, configure, net=None):
        super().__init__()
        self.net = net or Regressor(Optimization(AdamW)).net
        self.configure = configure

    def configure_optimizers(self):
        return self.configure(self)


class Adopted(Scenario):
    def __init__(self, old, new):
        self.old, self.new = old, new

    def first_module(self):
        def configure(module):
            optimizer = self.old(decayed_and_not(module))
            return [optimizer], [{"scheduler": LambdaLR(optimizer, cosine), "interval": "step"}]

        return Plain(configure)

    def module(self):
        schedule = WarmupCosine(warmup_steps=2)
        return Regressor(Optimization(self.new, schedule, saved_order=decayed_and_not))

    def by_hand(self, ranks):
        model = self.module()
        optimizer = self.old(decayed_and_not(model))
        for step, shares in enumerate(batches(ranks)):
            backward(model, model.training_step, shares)
            step_at(optimizer, [optimizer.defaults["lr"] * cosine(step)] * 2)
        return model


_ADAMW = partial(AdamW, lr=0.01, weight_decay=0.1)
_LARS = {"lr": 0.3, "weight_decay": 0.05, "momentum": 0.9}
_TIMM_LARS = partial(timm.optim.Lars, **_LARS, trust_coeff=0.02)
SCENARIOS = {
    "Muon with AdamW": MuonWithAdamW(),
    "GAN": UnequalSteps(2, 5 * STEPS),
    "GAN at its own pace": UnequalSteps(5, None),
    "betas and schedules": BetasAndSchedules(),
    "adopted AdamW": Adopted(_ADAMW, _ADAMW),
    "adopted timm Lars": Adopted(_TIMM_LARS, _TIMM_LARS),
    "timm Lars to ours": Adopted(
        _TIMM_LARS, partial(LARS, **_LARS, trust_coefficient=0.02, variant="larc")
    ),
}


def errors(scenario, rank=0, ranks=1, **settings):
    """The furthest that a weight is from the loop's: unbroken, resumed, and before training."""

    def run(module, ckpt_path=None, callbacks=()):
        given = scenario.settings | settings | {"max_epochs": EPOCHS, "callbacks": list(callbacks)}
        trainer(**given).fit(module, share(rank, ranks), ckpt_path=ckpt_path, weights_only=True)
        return module

    run(scenario.first_module(), callbacks=[SaveAt(scenario.stop)])
    runs = run(scenario.module()), run(scenario.module(), f"{scenario.stop}.ckpt")
    expected = nn.utils.parameters_to_vector(scenario.by_hand(ranks).parameters())
    return [
        (nn.utils.parameters_to_vector(model.parameters()) - expected).abs().max().item()
        for model in (*runs, scenario.module())
    ]
