"""The same groups, optimizer and schedule without Lightning: fit a sine with LaProp."""

from functools import partial

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from toolkit import WarmupCosine, param_groups
from toolkit.optim import LaProp

STEPS = 500

model = nn.Sequential(nn.Linear(1, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 1))
optimizer = LaProp(param_groups(model), lr=0.02, weight_decay=0.01)
scheduler = LambdaLR(optimizer, partial(WarmupCosine(warmup_steps=50), total_steps=STEPS))

for _ in range(STEPS):
    x = 6 * torch.rand(256, 1) - 3
    loss = nn.functional.mse_loss(model(x), x.sin())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    scheduler.step()

print(f"loss {loss.item():.5f}")
