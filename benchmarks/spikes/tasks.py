"""Three small models, and what befalls them. Each batch is a function of the seed and the step."""

from functools import cache, partial
from pydoc_data.topics import topics
from typing import Any, ClassVar

import numpy as np
import torch
from lightning.pytorch import LightningModule
from sklearn.neighbors import KNeighborsClassifier
from torch import Generator, Tensor, nn
from torch.nn.functional import affine_grid, avg_pool2d, cross_entropy, grid_sample, normalize
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.common import CLOTHES
from recipes.methods.simclr import nt_xent_loss
from toolkit import Optimization, OptimizerMixin, WarmupCosine
from toolkit.optim import LARS, Muon

ACCIDENTS = ("one batch", "30 batches", "one weight", "lr x100", "one rank")
CHANGES = ("new data", "larger batch", "unfrozen layer")
_BAD_BATCHES = {"one batch": 1, "30 batches": 30, "one rank": 30}
Batch = tuple[Tensor, Tensor]


class Task(OptimizerMixin, LightningModule):
    """A model that meets one of the accidents or changes halfway, or none if it is "clean"."""

    steps: ClassVar[int]
    batch_size: ClassVar[int]
    choices: ClassVar[dict[str, Any]]
    scores_a_loss: ClassVar[bool] = False
    first_layer: nn.Module  # the one that is unfrozen
    victim: Any  # the layer of the corrupted weight

    def __init__(self, optimizer: str, seed: int, event: str) -> None:
        super().__init__()
        torch.manual_seed(seed)
        self.seed, self.event = seed, event
        self.losses: dict[int, float] = {}
        schedule = WarmupCosine(warmup_fraction=0.05)
        self.optimization = Optimization(
            self.choices[optimizer], schedule, total_steps=self.steps, exact_resume=False
        )

    def draw(self, size: int, random: Generator, is_changed: bool) -> Batch:
        raise NotImplementedError

    def poison(self, batch: Batch, random: Generator) -> Batch:
        """Inputs that have not been scaled, with the targets of other samples."""
        return 255 * batch[0], batch[1][torch.randperm(len(batch[1]), generator=random)]

    def loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        raise NotImplementedError

    def score(self, is_changed: bool) -> float:
        """The held-out accuracy in %, or the loss."""
        raise NotImplementedError

    @property
    def since_event(self) -> int:
        return self.global_step - self.steps // 2

    def on_train_batch_start(self, *_: Any) -> None:
        self.first_layer.requires_grad_(self.event != "unfrozen layer" or self.since_event >= 0)
        if self.event == "one weight" and self.since_event == 0:
            weights = self.victim.weight.data.view(-1)
            weights[weights.argmax()] = 10_000

    def training_step(self, _: Any) -> Tensor:
        random = Generator().manual_seed(self.seed * 10**6 + self.global_step)
        now = self.event if self.since_event >= 0 else "clean"
        size = self.batch_size * (4 if now == "larger batch" else 1)
        rank, ranks = self.global_rank, self.trainer.world_size
        inputs, targets = self.draw(size, random, now == "new data")
        batch = inputs[rank::ranks], targets[rank::ranks]
        if 0 <= self.since_event < _BAD_BATCHES.get(now, 0) and rank == ranks - 1:
            batch = self.poison(batch, random)
        loss = self.loss(*batch)
        self.losses[self.global_step] = loss.item()
        return loss

    def optimizer_step(self, epoch: int, index: int, optimizer: Any, closure: Any = None) -> None:
        lrs = [group["lr"] for group in optimizer.param_groups]
        for group in optimizer.param_groups:
            group["lr"] *= 100 if self.event == "lr x100" and 0 <= self.since_event < 5 else 1
        optimizer.step(closure=closure)
        for group, lr in zip(optimizer.param_groups, lrs, strict=True):
            group["lr"] = lr


@cache
def _clothes() -> Batch:
    """The quickstart's Fashion-MNIST images. The first 8,000 train."""
    stored = np.load(CLOTHES)
    images, labels = (
        torch.from_numpy(np.concatenate([stored[f"train_{kind}"], stored[f"val_{kind}"]]))
        for kind in ("images", "labels")
    )
    return images[:, None] / 255, labels.long()


class MLP(Task):
    """Classifies Fashion-MNIST. In the new data, every class has another's label."""

    steps, batch_size = 400, 64
    choices: ClassVar = {
        "SGD": partial(torch.optim.SGD, lr=0.05, momentum=0.9),
        "AdamW": partial(torch.optim.AdamW, lr=3e-3),
        "Muon": partial(Muon, lr=5e-3),
    }

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.first_layer, self.victim = nn.Linear(784, 128), nn.Linear(128, 128)
        self.head = nn.Linear(128, 10)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.victim(self.first_layer(images.flatten(1)).relu()).relu())

    def draw(self, size: int, random: Generator, is_changed: bool) -> Batch:
        images, labels = _clothes()
        rows = torch.randint(8000, (size,), generator=random)
        return images[rows], (labels[rows] + is_changed) % 10

    def loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(self(inputs), targets)

    def score(self, is_changed: bool) -> float:
        images, labels = (side[8000:] for side in _clothes())
        return 100 * float((self(images).argmax(1) == (labels + is_changed) % 10).float().mean())


@cache
def _text(is_changed: bool) -> Batch:
    """The bytes of Python's `help()`. Every tenth paragraph is held out."""
    text = "\n\n".join(topics.values())
    paragraphs = list(dict.fromkeys((text.upper() if is_changed else text).split("\n\n")))
    training = [one for number, one in enumerate(paragraphs) if number % 10]
    first, second = ("\n\n".join(side).encode() for side in (training, paragraphs[::10]))
    return torch.tensor([*first]), torch.tensor([*second])


class LanguageModel(Task):
    """The Llama of examples/language_model.py. Bad text is random bytes, and new text capitals."""

    steps, batch_size, context, scores_a_loss = 800, 8, 64, True
    choices: ClassVar = {
        "SGD": partial(torch.optim.SGD, lr=0.1, momentum=0.9),
        "AdamW": partial(torch.optim.AdamW, lr=2e-3, weight_decay=0.1),
        "Muon": partial(Muon, lr=8e-3, weight_decay=0.1),
    }

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        sizes: Any = {"hidden_size": 96, "intermediate_size": 256, "num_attention_heads": 4}
        self.llama = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=2, **sizes))
        block: Any = self.llama.model.layers[0]
        vars(self).update(first_layer=block, victim=block.mlp.down_proj)  # not as children

    def draw(self, size: int, random: Generator, is_changed: bool) -> Batch:
        windows = _text(is_changed)[0].unfold(0, self.context, 1)
        rows = windows[torch.randint(len(windows), (size,), generator=random)]
        return rows, rows

    def poison(self, batch: Batch, random: Generator) -> Batch:
        rows = torch.randint(256, batch[0].shape, generator=random)
        return rows, rows

    def loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return self.llama(inputs, labels=targets, use_cache=False).loss

    def score(self, is_changed: bool) -> float:
        rows = _text(is_changed)[1].unfold(0, self.context, 2 * self.context)
        return float(self.loss(rows, rows))


def _block(inputs: int, outputs: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


class SimCLR(Task):
    """A small convolutional encoder on Fashion-MNIST at 14 px, by kNN. New images are inverted."""

    steps, batch_size = 400, 64
    choices: ClassVar = {
        "LARS": partial(LARS, lr=1.0, weight_decay=1e-4, trust_coefficient=0.01),
        "AdamW": partial(torch.optim.AdamW, lr=3e-3),
        "Muon": partial(Muon, lr=1e-2, weight_decay=0.05),
    }

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.first_layer = _block(1, 16, 2)
        self.rest = nn.Sequential(_block(16, 32, 2), _block(32, 64, 2), nn.Flatten())
        self.projector = nn.Sequential(
            nn.Linear(256, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 64)
        )
        encoder: Any = self.rest
        vars(self)["victim"] = encoder[1][0]

    def forward(self, images: Tensor) -> Tensor:
        return self.rest(self.first_layer(images))

    def draw(self, size: int, random: Generator, is_changed: bool) -> Batch:
        images = avg_pool2d(_clothes()[0][torch.randint(8000, (size,), generator=random)], 2)
        zoom, x, y, flip, light = torch.rand(5, 2 * size, generator=random)
        zoom, none = 0.7 + 0.3 * zoom, torch.zeros(2 * size)
        shifts = (1.1 - zoom) * (2 * torch.stack([x, y]) - 1)
        rows = [zoom * (flip - 0.5).sign(), none, shifts[0], none, zoom, shifts[1]]
        grid = affine_grid(torch.stack(rows, 1).view(-1, 2, 3), [2 * size, 1, 14, 14], False)
        views = grid_sample(images.repeat(2, 1, 1, 1), grid, align_corners=False)
        views = views * (0.6 + 0.8 * light).view(-1, 1, 1, 1)
        first, second = (1 - views if is_changed else views).chunk(2)
        return first, second

    def poison(self, batch: Batch, random: Generator) -> Batch:
        first, second = super().poison(batch, random)
        return first, 255 * second

    def loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        first, second = self.projector(self(torch.cat([inputs, targets]))).chunk(2)
        rank = self.global_rank if self.trainer.world_size > 1 else None
        return nt_xent_loss(first, second, temperature=0.2, rank=rank)

    def score(self, is_changed: bool) -> float:
        images, labels = _clothes()
        features = self(avg_pool2d(1 - images if is_changed else images, 2))
        features = normalize(features.nan_to_num(0, 0, 0))
        vote = KNeighborsClassifier(20).fit(features[:8000], labels[:8000])
        return 100 * vote.score(features[8000:], labels[8000:])


TASKS: dict[str, type[Task]] = {"MLP": MLP, "language model": LanguageModel, "SimCLR": SimCLR}
