"""Distillation: a student learns to give a finished model's features."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from recipes.data import ImageData
from recipes.data.images import evenly
from recipes.data.own import OwnData
from recipes.data.plan import DataNeeds
from recipes.distributed import gather
from recipes.encoder import KEY, Encoder
from recipes.encoder.options import ModelOptions
from recipes.encoder.stored import Network
from recipes.methods.base import Method
from recipes.methods.base.teacher import Teacher
from recipes.methods.parts import from_the_runs_seed, in_float32
from recipes.support.limits import MAX_SIDE, check_sizes
from toolkit.errors import BadValue
from toolkit.support import lightning_internals as internals

_MEASURED_ON = 2048  # images, for the mean and the spread of the teacher's features


@in_float32
def distillation_loss(
    predictions: Tensor, features: Tensor, mean: Tensor, spread: Tensor
) -> Tensor:
    """The squared error: 1 for a student that knows only the mean. NaN features add nothing."""
    targets = (features - mean) / spread
    return (predictions - targets.where(targets.isfinite(), predictions)).square().mean()


class Distillation(Method):
    """Predict a teacher's features from a view of an image. It needs no labels.

    Args:
        teacher: Any model: a checkpoint, an export, a weights file or a pretrained name.
        teacher_backbone: For a weights file, its backbone's name; or your own class path.
        teacher_size: The side of the teacher's input. By default its own.
        teacher_cache: The folder for its features. By default `data.cache_dir`, or else
            ~/.cache/torch. `data.cache_gb` limits it.
        online: Run the teacher on every view at every step. By default it sees each whole image
            once, which is far cheaper, but suits only views that show most of the image. On
            your own DataModule or loader it always runs online.
        teacher_backbone_args: More arguments for the constructor of `teacher_backbone`.
        teacher_network: "student" or "teacher", if `teacher` is a checkpoint with both. By default
            the one that its method's paper scores.
    """

    view_count, fewest_views = None, 1
    mean: Tensor
    spread: Tensor

    def __init__(
        self,
        *args: Any,
        teacher: str,
        teacher_backbone: str | None = None,
        teacher_size: int | None = None,
        teacher_cache: str | None = None,
        online: bool | None = None,
        teacher_backbone_args: dict[str, Any] | None = None,
        teacher_network: Network | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        if teacher_size is not None:
            check_sizes(MAX_SIDE, teacher_size=teacher_size)
        self.teacher_name, self.teacher_cache = os.fspath(teacher), teacher_cache
        # As text, or the checkpoint would not load as data.
        self.hparams.update(teacher=self.teacher_name)
        self.hparams.update(teacher_cache=teacher_cache and os.fspath(teacher_cache))
        self.teacher_options = ModelOptions(
            teacher_backbone, teacher_backbone_args, teacher_network
        )
        self.teacher_size, self.online = teacher_size, online
        self.teacher: Teacher | None = None  # only while it trains
        self._taught_by: list[int] | None = None
        self._must_measure = False
        self._build_head(1)

    def _build_head(self, width: int) -> None:
        """Build the head, once the teacher or the stored weights have shown its width."""
        with from_the_runs_seed():
            self.head = nn.Linear(self.width, width)
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("spread", torch.zeros(()))

    def setup(self, stage: str) -> None:
        if stage != "fit":
            return super().setup(stage)
        with isolate_rng(include_cuda=False):
            stored = self.teacher_options.read(self.teacher_name)
            encoder = Encoder.from_stored(stored, self.teacher_options, self.teacher_size)
        own = self.labels_learnt  # the teacher's features give away the labels that it has learnt
        self.labels_learnt = own._replace(backbone=own.backbone | encoder.trained_on)
        super().setup(stage)
        if isinstance(self.data, OwnData):
            self._check_suits_own_data()
        self.teacher = Teacher(encoder, self.data, self.teacher_cache, self.trainer)
        if self.teacher.width != len(self.mean):
            self._build_head(self.teacher.width)
        self._taught_by = self.teacher.identity

    def _check_suits_own_data(self) -> None:
        if self.online is False or self.teacher_cache:
            raise BadValue(
                "only ImageData's images can be cached: unset model.online and model.teacher_cache"
            )
        if not self.inputs.mean:
            raise BadValue(
                "the teacher has a normalisation of its own, so it must undo your loader's: give "
                "that as model.mean and model.std (0 and 1 for none)"
            )

    @property
    def _is_online(self) -> bool:
        return bool(self.online or self._own_data)

    def data_needs(self, stage: str) -> DataNeeds:
        targets_of = None if self.online else self._cached_targets
        return replace(super().data_needs(stage), targets_of=targets_of)

    def describe(self) -> dict[str, str]:
        assert self.teacher is not None
        teacher = f"{self.teacher_name} at {self.teacher.extractor.encoder.image_size} pixels"
        if isinstance(self.data, ImageData):
            teacher += f", with its features kept in {self.teacher.cache.folder}"
        return super().describe() | {"Teacher": teacher}

    def on_fit_start(self) -> None:
        assert self.teacher is not None
        self._must_measure = self.trainer.ckpt_path is None
        if not isinstance(self.data, ImageData):
            return  # the first batch is measured
        images = self.data.splits.train
        if not self.online:
            self._targets = self.teacher.cached(images)
        if self._must_measure:
            sample = images.take(evenly(np.arange(len(images)), _MEASURED_ON))
            self._measure(self.teacher.features(sample)[0])

    def _measure(self, features: Tensor) -> None:
        """Take the mean and the spread of the teacher's features."""
        variance, mean = torch.var_mean(features, dim=0, correction=0)
        if not variance.any():
            raise BadValue("the teacher gives the same features for every image")
        self.mean.copy_(mean)
        self.spread.copy_(variance.mean().sqrt())
        self._must_measure = False

    def _cached_targets(self, rows: Tensor) -> list[Tensor]:
        return [torch.from_numpy(self._targets.read(rows.numpy()))]

    def step_inputs(self, views: list[Tensor]) -> list[Tensor]:
        assert self.teacher is not None
        taught = views if self._is_online else []
        targets = [self.teacher.of_view(one, self.inputs, self.micro_batch_size) for one in taught]
        if self._must_measure:
            self._measure(gather(torch.cat(targets).float()))
        return targets

    def loss(self, views: list[Tensor], labels: Tensor, *targets: Tensor) -> tuple[Tensor, Tensor]:
        """The loss against `targets`: the teacher's features of each view, or of whole images."""
        features = [self(view) for view in views]
        targets = targets if self._is_online else targets * len(views)
        losses = [
            distillation_loss(self.head(rows), wanted, self.mean, self.spread)
            for rows, wanted in zip(features, targets, strict=True)
        ]
        return torch.stack(losses).mean(), features[0]

    def teardown(self, stage: str) -> None:
        self.teacher = None
        vars(self).pop("_targets", None)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[KEY]["taught_by"] = self._taught_by

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        trainer = internals.attached_trainer(self)
        resumes = trainer and trainer.state.fn == "fit"
        if resumes and checkpoint[KEY]["taught_by"] != self._taught_by:
            raise BadValue(
                f"cannot resume with {self.teacher_name}: the checkpoint's teacher had other "
                "weights, another size or another model.teacher_network. To go on with this one, "
                "give the checkpoint as model.pretrained in a new run"
            )

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        if "mean" in state_dict and (width := state_dict["mean"].numel()) != len(self.mean):
            self._build_head(width)
        return super().load_state_dict(state_dict, strict, assign)
