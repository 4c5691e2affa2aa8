"""The mixin and each callback in a fit of an MLP, beside plain Lightning that does the like."""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from timm.optim import param_groups_weight_decay
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.common import quiet_trainer
from benchmarks.speed import OURS, Contest, Contests, Cost, Costs, Material
from benchmarks.speed.peers import callbacks as peers
from benchmarks.speed.timing import race
from toolkit import Optimization, OptimizerMixin, WarmupCosine
from toolkit import callbacks as ours

_BATCHES, _BATCH_SIZE, _CLASSES, _BLOCKS = 100, 64, 10, 4
_ADAMW = partial(torch.optim.AdamW, lr=1e-4, fused=True)
Settings = Callable[[], dict[str, Any]]  # of a Trainer


class Plain(LightningModule):
    def __init__(self, width: int, blocks: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU())
            for _ in range(blocks)
        )

    def forward(self, rows: Tensor) -> Tensor:
        for block in self.blocks:
            rows = rows + block(rows)
        return rows

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self(batch[0])[:, :_CLASSES], batch[1])

    def configure_optimizers(self) -> Any:
        optimizer = _ADAMW(param_groups_weight_decay(self, 0.01))
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _BATCHES)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Configured(Plain):
    def configure_optimizers(self) -> Any:
        return Optimization(_ADAMW, WarmupCosine()).configure(self)


class WithMixin(OptimizerMixin, Plain):
    def __init__(self, width: int, blocks: int) -> None:
        super().__init__(width, blocks)
        self.optimization = Optimization(_ADAMW, WarmupCosine())


class Weighted(WithMixin):
    def training_step(self, batch: list[Tensor]) -> Tensor:
        return self.weighted(super().training_step(batch), len(batch[1]))


def callback_contests(material: Material) -> Contests:
    def fit(
        feature: str,
        kind: type[Plain] = Plain,
        own: Settings = dict,
        peer: tuple[str, Settings] = ("plain Lightning", dict),
        accumulation: int = 1,
    ) -> Contest:
        def run(blocks: int) -> Costs:
            timed = partial(_fit, material, blocks, accumulation)
            return race({OURS: partial(timed, kind, own), peer[0]: partial(timed, Plain, peer[1])})

        case = f"{_BATCHES} batches" + (f", {accumulation} in a step" if accumulation > 1 else "")
        return Contest(feature, "Trainer", case, _BLOCKS, "blocks", run)

    def using(callback: Callable[..., Any], **arguments: Any) -> Settings:
        return lambda: {"callbacks": [callback(**arguments)]}

    def saving(callback: Callable[..., Any], **arguments: Any) -> Settings:
        return lambda: using(callback, **arguments)() | {"enable_checkpointing": True}

    yield fit("OptimizerMixin", WithMixin)
    yield fit("Optimization.configure", Configured)
    yield fit("weighted", Weighted, accumulation=4)
    own, peer = using(ours.NonFiniteGuard), ("a check of the norm", using(peers.StopAtNaN))
    yield fit("NonFiniteGuard", own=own, peer=peer)
    own, peer = using(ours.SpikeGuard), ("clipping", partial(dict, gradient_clip_val=1.0))
    yield fit("SpikeGuard", own=own, peer=peer)
    own, peer = using(ours.TrustRatioMonitor), ("logged norms", using(peers.LayerNorms))
    yield fit("TrustRatioMonitor", own=own, peer=peer)
    own, peer = using(ours.NoiseScaleMonitor), ("two norms", using(peers.NoiseScale))
    yield fit("NoiseScaleMonitor", own=own, peer=peer, accumulation=4)
    peer = "ModelCheckpoint", saving(ModelCheckpoint, every_n_train_steps=20)
    yield fit("SafeCheckpoint", own=saving(ours.SafeCheckpoint, every_n_steps=20), peer=peer)
    for feature, run in (("KNNMonitor", _knn), ("CollapseMonitor", _collapse)):
        yield Contest(feature, "Trainer", "one measurement", 2000, "rows", partial(run, material))


def _loader(material: Material, rows: int, batch_size: int = 256, **settings: Any) -> DataLoader:
    data = TensorDataset(torch.randn(rows, material.width), torch.randint(_CLASSES, [rows]))
    return DataLoader(data, batch_size, **settings)


def _fit(
    material: Material, blocks: int, accumulation: int, kind: type, settings: Settings
) -> Cost:
    torch.manual_seed(0)
    model = kind(material.width, blocks)
    loader = _loader(material, _BATCHES * _BATCH_SIZE, _BATCH_SIZE, shuffle=True)
    with tempfile.TemporaryDirectory(dir=material.scratch) as folder:
        start = time.perf_counter()
        quiet_trainer(
            accelerator="cpu",
            max_epochs=1,
            accumulate_grad_batches=accumulation,
            logger=CSVLogger(folder),
            default_root_dir=folder,
            **settings(),
        ).fit(model, loader)
        return Cost(time.perf_counter() - start)


def _in_a_trainer(material: Material) -> tuple[Any, Plain]:
    trainer, model = quiet_trainer(accelerator="cpu", max_steps=1), Plain(material.width, _BLOCKS)
    trainer.fit(model, _loader(material, 2))
    return trainer, model


def _knn(material: Material, rows: int) -> Costs:
    (trainer, model), data = (
        _in_a_trainer(material),
        (_loader(material, rows), _loader(material, 2000)),
    )
    own = partial(ours.KNNMonitor(*data).measure, trainer, model)
    return race({OURS: own, "lightly": partial(peers.knn_accuracy, model, *data)})


def _collapse(material: Material, rows: int) -> Costs:
    (trainer, model), data = _in_a_trainer(material), _loader(material, rows)
    own = partial(ours.CollapseMonitor(data, max_images=rows).measure, trainer, model)
    return race({OURS: own, "lightly": partial(peers.spread_and_rank, model, data)})
