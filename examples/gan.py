"""A GAN under manual optimization: the critic takes five steps for each of the generator's."""

from functools import partial

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.nn.functional import softplus
from torch.utils.data import DataLoader

from toolkit import Optimization, OptimizerMixin, WarmupCosine
from toolkit.optim import LaProp

CENTRE, SPREAD = torch.tensor([2.0, -1.0]), torch.tensor([0.5, 1.0])


def mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 32), nn.LeakyReLU(0.2), nn.Linear(32, outputs))


class GAN(OptimizerMixin, LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = mlp(4, 2), mlp(2, 1)
        laprop = partial(LaProp, lr=5e-3, betas=(0.5, 0.99))
        # Each schedule follows its own optimizer, so both end with the run.
        self.optimization = [
            Optimization(laprop, WarmupCosine(warmup_steps=10), parameters="generator.*"),
            Optimization(laprop, WarmupCosine(warmup_steps=50), parameters="critic.*"),
        ]

    def forward(self, count: int) -> Tensor:
        return self.generator(torch.randn(count, 4, device=self.device))

    def training_step(self, real: Tensor) -> None:
        generator, critic = self.optimizers()
        for _ in range(5):
            with self.toggled_optimizer(critic):
                scores = torch.cat([-self.critic(real), self.critic(self(len(real)))])
                self.descend(critic, softplus(scores).mean())
        with self.toggled_optimizer(generator):
            self.descend(generator, softplus(-self.critic(self(len(real)))).mean())

    def descend(self, optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()


if __name__ == "__main__":
    torch.manual_seed(0)
    points = DataLoader(CENTRE + SPREAD * torch.randn(8192, 2), 256, shuffle=True)
    # On several devices, add strategy="ddp_find_unused_parameters_true".
    trainer = Trainer(max_epochs=8, devices=1, logger=False, enable_checkpointing=False)
    trainer.fit(model := GAN(), points)
    spread, centre = torch.std_mean(model(4096).detach(), dim=0)
    miss = torch.cat([centre - CENTRE, spread - SPREAD]).abs().max()
    print(f"the samples' centre and spread are within {miss:.2f} of the data's")
