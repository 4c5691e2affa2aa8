"""A linear regression that stands still, so that its gradient noise scale is known."""

import torch
from lightning.pytorch import LightningModule

WIDTH, NOISE = 20, 1.5
# With x ~ N(0, I), y = noise and |w| = 1, a sample's gradient is (w·x − y)x. Its mean is w, and the
# trace of its covariance is (d + 1)|w|² + dσ².
TRUE_SCALE = WIDTH + 1 + WIDTH * NOISE**2


class Regression(LightningModule):
    def __init__(self, optimizer=torch.optim.SGD):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.full([WIDTH], WIDTH**-0.5))
        self.optimizer = optimizer

    def training_step(self, batch):
        return (batch[0] @ self.weight - batch[1]).float().square().mean() / 2

    def configure_optimizers(self):
        return self.optimizer(self.parameters(), lr=0.0)


def batches(sizes, seed=0):
    draw = torch.Generator().manual_seed(seed)
    return [
        (torch.randn(size, WIDTH, generator=draw), NOISE * torch.randn(size, generator=draw))
        for size in sizes
    ]


def scale_of_one_step(parts):
    """McCandlish et al.'s appendix A.1, from equal batches."""
    weight = Regression().weight.detach().double()
    grads = torch.stack([(x.double() @ weight - y) @ x.double() / len(y) for x, y in parts])
    small, big = grads.square().sum(dim=1).mean(), grads.mean(dim=0).square().sum()
    b, total = len(parts[0][1]), len(parts) * len(parts[0][1])
    signal, noise = (total * big - b * small) / (total - b), (small - big) / (1 / b - 1 / total)
    return (noise / signal).item()
