"""The LightningModule that every method builds on: it trains a backbone by a subclass's loss."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import torch
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

import toolkit
from recipes.data import ImageData
from recipes.data.own import OwnData, views_and_labels, without_repeats
from recipes.data.plan import ImagePlan
from recipes.distributed import among
from recipes.encoder.starting import starting_backbone
from recipes.encoder.stored import Network
from recipes.methods.base import classifier
from recipes.methods.base.clipping import clip_each_
from recipes.methods.base.compiling import Compiler, Mode
from recipes.methods.base.encoder_module import EncoderModule
from recipes.methods.base.start import FitStart, trains_batch_norm
from recipes.methods.base.stored_settings import settings_for_loggers
from recipes.methods.parts import check_positive, classification_loss
from recipes.support.limits import MAX_SIDE, check_settings, check_sizes
from recipes.support.out_of_memory import oom_hint
from toolkit import Optimization, Rule, micro_batched
from toolkit.errors import BadValue
from toolkit.support.loaders import stop_workers


class Method(EncoderModule):
    """A way to train a backbone. A subclass builds its heads and defines `loss`.

    Args:
        optimization: The optimizer, rules and schedule.
        backbone: A torchvision ResNet or ViT, a timm model ("timm/NAME" to insist), resnet_micro,
            resnet_mini or vit_mini; or your own module from images to rows of features, or its
            class path. By default that of the `pretrained` model, or else resnet18.
        image_size: The side of the input. By default the pretrained model's, or else 224.
        small_stem: Give a ResNet a 3 x 3 first convolution and no pooling, for small images.
        patch_size: The side of the patches, for one of timm's ViTs.
        backbone_args: More arguments for the backbone's constructor.
        pretrained: A model to start from: a checkpoint, an export, a weights file for `backbone`, a
            timm name or a Hugging Face model. True takes the pretrained weights of `backbone`.
        probe: Train a linear probe on detached features, where there are labels.
        channels_last: Use that memory format, unless torch's gradients would be wrong in it.
        compile: Run the whole loss as one graph of torch.compile: true, or one of its modes. With
            `micro_batch_size`, only what runs on each micro-batch is compiled.
        probe_lr: The online probe's own peak lr, at any batch size. By default the backbone's.
        clip_per_tensor: `trainer.gradient_clip_val` bounds each gradient's own norm.
        micro_batch_size: Run the backbone on this many images at a time, and again in the backward
            pass, to save memory. Heads and losses still see the whole batch, but the backbone's
            BatchNorm sees each micro-batch alone.
        freeze_batch_norm: The backbone's BatchNorm keeps its statistics, and uses them in training
            too. Small batches of new images would otherwise undo much of a pretrained backbone.
        solve_classifier: For a supervised method, start the classifier as a logistic regression on
            the backbone's features.
        layer_decay: Multiply the lr by this for each of the backbone's blocks, from the top down.
        balanced: Weigh rare classes up in the classifier's loss, so that each counts the same, and
            choose `best.ckpt` by balanced accuracy.
        mean: The mean with which your own DataModule or loader normalises, as a fraction of the
            pixels' range. The checkpoint records it and the next two for `embed` and `export`.
        std: The standard deviation that goes with `mean`.
        eval_crop: The central fraction of the shorter side that your validation looks at.
        network: "student" or "teacher", if `pretrained` is a checkpoint with both. By default the
            one that its method's paper scores.
    """

    view_count: ClassVar[int | None] = 2  # None for `fewest_views` or more
    fewest_views: ClassVar[int] = 2
    accuracy_name: ClassVar[str] = "val/probe_top1"
    class_weights: Tensor | None  # for the classifier's loss, if it is `balanced`

    def __init__(
        self,
        optimization: Optimization,
        backbone: str | nn.Module | None = None,
        image_size: int | None = None,
        small_stem: bool = False,
        patch_size: int | None = None,
        backbone_args: dict[str, Any] | None = None,
        pretrained: bool | str = False,
        probe: bool = True,
        channels_last: bool = False,
        compile: bool | Mode = False,
        probe_lr: float | None = None,
        clip_per_tensor: bool = False,
        micro_batch_size: int | None = None,
        freeze_batch_norm: bool | None = None,
        solve_classifier: bool | None = None,
        layer_decay: float | None = None,
        balanced: bool = False,
        mean: float | list[float] | None = None,
        std: float | list[float] | None = None,
        eval_crop: float | None = None,
        network: Network | None = None,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(
            ignore="backbone" if isinstance(backbone, nn.Module) else None, logger=False
        )
        if image_size is not None:
            check_sizes(MAX_SIDE, image_size=image_size)
        check_positive(probe_lr=probe_lr, micro_batch_size=micro_batch_size)
        is_paired, is_fraction = (mean is None) == (std is None), 0 < (eval_crop or 1) <= 1
        check_settings(
            ("model.std", std, is_paired, "given together with model.mean"),
            ("model.eval_crop", eval_crop, is_fraction and eval_crop != 0, "in (0, 1]"),
        )
        if solve_classifier and not self.supervised:
            raise BadValue(f"solve_classifier is for supervised methods, not {type(self).__name__}")
        self.optimization, self.layer_decay = optimization, layer_decay
        self.probe, self.probe_lr = probe and not self.supervised, probe_lr
        self.clip_per_tensor, self.micro_batch_size = clip_per_tensor, micro_batch_size
        self._compiler = Compiler(compile, micro_batch_size is not None) if compile else None
        self.freeze_batch_norm, self.solve_classifier = freeze_batch_norm, solve_classifier
        self.normalisation = None if mean is None or std is None else (mean, std)
        self.balanced, self.given_eval_crop = balanced, eval_crop
        self.run_settings: dict[str, Any] | None = None  # for the loggers, in place of `hparams`
        self.register_buffer("class_weights", None, persistent=False)
        shape = image_size, small_stem, patch_size, backbone_args
        start = starting_backbone(backbone, pretrained, *shape, network)
        self.start_from(start, bool(pretrained), channels_last)

    # What a subclass may define

    def forward(self, images: Tensor) -> Tensor:
        images = images.contiguous(memory_format=self.layout)
        return micro_batched(self.backbone, images, self.micro_batch_size)

    def loss(self, views: list[Tensor], labels: Tensor) -> tuple[Tensor, Tensor | None]:
        """The loss, and the backbone's features of the first view if they were computed."""
        raise NotImplementedError

    def step_inputs(self, views: list[Tensor]) -> Sequence[Tensor]:
        """Compute more arguments for `loss`, outside its compiled graph.

        A graph holds a Python number fixed, so whatever changes with the step enters here.
        """
        return ()

    def micro_batched_modules(self) -> list[nn.Module]:
        """The modules that run on micro-batches, which `compile` then compiles one by one."""
        return [self.backbone]

    def trains_backbone_on_labels(self) -> bool:
        """Whether labels reach the backbone, whose training images may then never score it."""
        return self.supervised and any(p.requires_grad for p in self.backbone.parameters())

    def check_views(self, sizes: list[int]) -> None:
        """Raise an error if the method cannot train on views of these sizes."""
        wanted, fewest = self.view_count, self.fewest_views
        if len(sizes) != wanted if wanted else len(sizes) < fewest:
            takes = f"{type(self).__name__} takes {wanted or f'{fewest} or more'} views"
            source = "data.views" if isinstance(self.data, ImageData) else self.data.name
            raise BadValue(f"{takes}, but {source} makes {len(sizes)}")
        for size in set(sizes) - {self.image_size}:
            self.width_at(size)

    def check_can_train(self) -> None:
        """Raise an error if a fit makes no sense. Any checkpoint has been loaded by now."""

    def rules(self) -> list[Rule]:
        """The method's own rules, which the user's come on top of."""
        rules = [Rule("classifier.*", weight_decay=0, adapt=False)] if self.online_probe else []
        if self.layer_decay is not None:
            rules += toolkit.layer_decay(self.backbone, self.layer_decay, prefix="backbone")
        return rules

    def describe(self) -> dict[str, str]:
        """The rows of the run's summary."""
        text = f"{type(self).__name__} on {self.architecture}"
        if self.was_given_weights:
            text += ", pretrained"
        if self.micro_batch_size and self.micro_batch_size < (self.data.batch_size or 1 << 31):
            text += f", in micro-batches of {self.micro_batch_size:,}"
            if trains_batch_norm(self.backbone):
                text += ", each of which its BatchNorm sees alone"
        return {"Method": text} | self.data.describe()

    # Steps

    def setup(self, stage: str) -> None:
        plan = self.adapt_to_data(stage)
        if plan and stage != "predict":
            classifier.set_up_classifier(self, plan, stage)
        if stage != "fit":
            return
        if isinstance(plan, ImagePlan):
            self.check_views([view.size or plan.image_size for view in plan.views])
        if why := self.lay_out_for(self.trainer.strategy.root_device):
            rank_zero_warn(
                f"channels_last is off, as torch's gradients can be wrong in it for {why}"
            )
        for logger in self.trainer.loggers:
            logger.log_hyperparams(settings_for_loggers(self))
        if self._compiler:
            self._compiler.set_up(self.micro_batched_modules())
        FitStart().install(self.trainer)

    def on_train_start(self) -> None:
        if self.global_step == 0 and self.solve_classifier:
            classifier.solve_classifier(self)
            classifier.score_the_start(self)

    def training_step(self, batch: Any) -> Tensor:
        if isinstance(self.data, OwnData):
            batch = self.data.split_training_batch(batch)
        views, labels, *targets = batch
        with among(self.trainer.world_size), self._oom_hint():
            loss_of = partial(self._compiler.loss, self) if self._compiler else self.loss
            loss, features = loss_of(views, labels, *targets, *self.step_inputs(views))
        # For the bar, Lightning reads the value at every step, which would sync with a GPU.
        self.log("train/loss", loss, prog_bar=loss.is_cpu)
        if probe := self.online_probe:
            with torch.no_grad():
                features = self(views[0]) if features is None else features.detach()
            loss = loss + classification_loss(probe(features), labels, self.class_weights)
        return loss

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        with self._oom_hint():
            super().backward(loss, *args, **kwargs)

    def _oom_hint(self) -> AbstractContextManager[None]:
        value = f"below {self.micro_batch_size}" if self.micro_batch_size else "to 64, for example"
        return oom_hint(
            "a training step",
            f"Set model.micro_batch_size {value}: the backbone then takes that many images at a "
            "time, and the loss still sees the whole batch",
        )

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        if self.classifier is not None and self.data.can_evaluate:
            views, labels = views_and_labels(batch)
            labels = without_repeats(labels, self.trainer.val_dataloaders, batch_idx)
            classifier.score_batch(self, self.accuracy_name, views[0], labels)

    def on_validation_epoch_end(self) -> None:
        loader = self.trainer.val_dataloaders
        if isinstance(self.data, ImageData) and isinstance(loader, DataLoader):
            stop_workers(loader)

    def test_step(self, batch: Any, batch_idx: int) -> None:
        if not self.plan.classes:
            raise BadValue(f"a test needs labels, and {self.data.name} has none")
        views, labels = views_and_labels(batch)
        labels = without_repeats(labels, self.trainer.test_dataloaders, batch_idx)
        classifier.score_batch(self, self.accuracy_name.replace("val/", "test/"), views[0], labels)

    def predict_step(self, batch: Any) -> Tensor:
        """The features of each image. `classifier` turns them into the logits of `classes`."""
        # A copy: a ViT's features are a view that would keep all its tokens alive.
        return self(views_and_labels(batch)[0][0]).clone()

    # Optimization

    @property
    def online_probe(self) -> Any:
        return self.classifier if self.probe else None

    def get_classifier(self) -> nn.Module | None:
        """Name the head for Muon, as timm's models do. A projector's last layer is none."""
        return self.classifier if self.supervised else None

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimization = replace(self.optimization, rules=[*self.rules(), *self.optimization.rules])
        if self.probe_lr is None or not (probe := self.online_probe):
            return optimization.configure(self)
        factor, make = self._nominal_lr_factor(), optimization.optimizer
        unscaled = self.probe_lr / factor
        optimization.optimizer = lambda groups: make(probe.with_own_lr(groups, unscaled))
        config: Any = optimization.configure(self)
        scheduler = config["lr_scheduler"]["scheduler"]
        scheduler.fixed_multipliers = dict.fromkeys(probe.parameters(), factor)
        return config

    def _nominal_lr_factor(self) -> float:
        if isinstance(self.data, ImageData):
            _ = self.data.training_images  # to which it fits its batch size
        # Without a size, `lr_scaling` is an error of its own once training starts.
        batch = self.optimization.batch_size or self.data.batch_size or 1
        batch *= self.trainer.world_size * self.trainer.accumulate_grad_batches
        return self.optimization.lr_factor(batch)

    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        with self.online_probe.gradients_hidden() if self.online_probe else nullcontext():
            if self.clip_per_tensor and gradient_clip_val and gradient_clip_algorithm != "value":
                grads = [param.grad for param in self.parameters() if param.grad is not None]
                clip_each_(grads, gradient_clip_val)
            else:
                self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)
