"""What every method shares: the backbone, the classifier on top, and the checkpoint."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, ClassVar

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim import Optimizer
from torchmetrics.classification import MulticlassAccuracy

from recipes.data.module import ImageData, data_of
from recipes.distributed import among, spans_processes
from recipes.encoder import Encoder
from recipes.encoder.backbones import Architecture, feature_width
from recipes.encoder.stored import KEY, StoredEncoder, check_fit, check_weights
from recipes.limits import MAX_SIDE, check_sizes
from recipes.methods.clipping import clip_each_
from recipes.methods.matching import check_batch_norms, check_view_count, matched_by_name
from recipes.methods.opening import load_untrusted
from recipes.methods.parts import check_positive, classification_loss, linear_classifier
from recipes.methods.probe import with_own_lr, without_gradients
from toolkit import Optimization, OptimizerMixin, Rule
from toolkit.errors import BadValue
from toolkit.optimization.serialization import to_plain
from toolkit.support import lightning_internals as internals


class Method(OptimizerMixin, LightningModule):
    """A way to train a backbone. A subclass builds its heads and defines `loss`.

    Args:
        optimization: The optimizer, rules and schedule.
        backbone: A torchvision ResNet or ViT, a timm model ("timm/NAME" to insist), resnet_mini or
            vit_mini; or your own module from images to rows of features, or its class path. By
            default that of the `pretrained` checkpoint, or else resnet18.
        image_size: The side of the input.
        small_stem: For a ResNet on small images: a 3 x 3 first convolution and no pooling.
        patch_size: For one of timm's ViTs.
        backbone_args: More arguments for the backbone's constructor.
        pretrained: True for the library's published weights, or a recipe's checkpoint or export.
        probe: Train a linear probe on detached features, where there are labels.
        channels_last: Use that memory format.
        compile: Run the backbone through torch.compile.
        probe_lr: The online probe's own peak lr, at any batch size. By default the backbone's.
        clip_per_tensor: `trainer.gradient_clip_val` bounds each gradient's own norm.
    """

    view_count: ClassVar[int | None] = 2  # None for two or more
    accuracy_name: ClassVar[str] = "val/probe_top1"
    # A supervised method trains `classifier` through its own loss; for the others it is the probe.
    supervised: ClassVar[bool] = False

    def __init__(
        self,
        optimization: Optimization,
        backbone: str | nn.Module | None = None,
        image_size: int = 224,
        small_stem: bool = False,
        patch_size: int | None = None,
        backbone_args: dict[str, Any] | None = None,
        pretrained: bool | str = False,
        probe: bool = True,
        channels_last: bool = False,
        compile: bool = False,
        probe_lr: float | None = None,
        clip_per_tensor: bool = False,
    ) -> None:
        super().__init__()
        built = isinstance(backbone, nn.Module)
        self.save_hyperparameters(ignore=["backbone"] * built, logger=False)
        check_sizes(MAX_SIDE, image_size=image_size)
        pretrained = (
            os.fspath(pretrained) if isinstance(pretrained, str | os.PathLike) else bool(pretrained)
        )
        self.optimization = optimization
        self.image_size, self.eval_crop = image_size, 1.0
        self.probe, self.compiled = probe and not self.supervised, compile
        if probe_lr is not None:
            check_positive(probe_lr=probe_lr)
        self.probe_lr, self.clip_per_tensor = probe_lr, clip_per_tensor
        self.layout = torch.channels_last if channels_last else torch.contiguous_format
        self.classes: list[str] = []
        self.classifier: nn.Module | None = None
        self.run_settings: dict[str, Any] | None = None  # for the loggers, in place of `hparams`
        self._classifier_is_untrained = False

        self.architecture = Architecture.from_settings(
            "resnet18" if backbone is None else backbone,
            *(image_size, small_stem, patch_size, backbone_args),
        )
        if isinstance(pretrained, bool) or self.architecture.is_own:
            self.backbone = self._new_backbone(backbone, pretrained)
        else:
            source = Encoder.load(pretrained)
            chosen = backbone or small_stem or patch_size or backbone_args
            if chosen and self.architecture != source.architecture:
                raise BadValue(f"{pretrained} holds {source.architecture}, not {self.architecture}")
            self.architecture, self.backbone = source.architecture, source.model
        # Nobody can tell whether a user's own weights are trained, so they are never started anew.
        self.pretrained = bool(pretrained) or self.architecture.is_own
        if not self.backbone.training:  # as loaders leave it; single frozen layers stay frozen
            self.backbone.train()
        self.width = feature_width(self.backbone, image_size, self.layout)
        self.backbone.to(memory_format=self.layout)  # now that any lazy layers have their weights

    def _new_backbone(self, backbone: str | nn.Module | None, pretrained: bool | str) -> nn.Module:
        if pretrained is True or not isinstance(backbone, nn.Module):
            backbone = self.architecture.build(pretrained is True)
        return (
            backbone if isinstance(pretrained, bool) else Encoder.load(pretrained, backbone).model
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.backbone(images.contiguous(memory_format=self.layout))

    def loss(self, views: list[Tensor], labels: Tensor) -> tuple[Tensor, Tensor | None]:
        """The loss, and the backbone's features of the first view if they were computed."""
        raise NotImplementedError

    def make_classifier(self, classes: int) -> nn.Module:
        return linear_classifier(self.width, classes)

    def training_step(self, batch: tuple[list[Tensor], Tensor]) -> Tensor:
        views, labels = batch
        with among(self.trainer.world_size):
            loss, features = self.loss(views, labels)
        # For the bar, Lightning reads the value at every step, which waits for a card.
        self.log("train/loss", loss, prog_bar=loss.is_cpu)
        if self.probe and self.classifier is not None:
            with torch.no_grad():
                features = self(views[0]) if features is None else features.detach()
            loss = loss + classification_loss(self.classifier(features), labels)
        return loss

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        if self.classifier is not None and self._data.can_evaluate:
            self._score(self.accuracy_name, *batch)

    def test_step(self, batch: tuple[Tensor, Tensor]) -> None:
        self._score(self.accuracy_name.replace("val/", "test/"), *batch)

    def predict_step(self, batch: Tensor | Sequence[Tensor]) -> Tensor:
        """Each image's features. `classifier` turns them into the logits of `classes`."""
        # A copy: a ViT's features are a view that would keep all its tokens alive.
        return self(batch if isinstance(batch, Tensor) else batch[0]).clone()

    def _score(self, name: str, images: Tensor, labels: Tensor) -> None:
        if self.classifier is None:
            raise BadValue(
                f"this {type(self).__name__} has no classifier to test, as it trained without "
                "labels or a probe: train a LinearEvaluation on it"
            )
        if self._classifier_is_untrained:
            self._classifier_is_untrained = False
            rank_zero_warn(f"the classifier has not been trained, so {name} is at chance")
        predictions = self.classifier(self(images)).argmax(dim=1)
        self.accuracy.update(predictions, matched_by_name(labels, self._data, self.classes))
        self.log(name, self.accuracy, prog_bar=True, batch_size=len(labels))

    @property
    def _data(self) -> ImageData:
        return data_of(self.trainer)

    def setup(self, stage: str) -> None:
        if stage != "predict":  # which takes any loader
            self._adopt_the_datas_inputs()
            self._set_up_classifier(stage)
        if stage == "fit":
            check_view_count(type(self).__name__, self.view_count, self._data)
            for size in {view.size for view in self._data.views} - {self.image_size}:
                feature_width(self.backbone, size or self.image_size, self.layout)
            check_batch_norms(self, self._data)
            for logger in self.trainer.loggers:
                logger.log_hyperparams(self.run_settings or self._plain_settings())
        if self.compiled:
            self.backbone.compile()  # in place, so the names in checkpoints stay

    def _adopt_the_datas_inputs(self) -> None:
        size, self.eval_crop = self._data.image_size, self._data.eval_crop
        if size == self.image_size:
            return
        feature_width(self.backbone, size, self.layout)
        if "img_size" in self.architecture.args:
            rank_zero_warn(
                f"this ViT was built for {self.image_size} pixels and the data has {size}, so its "
                f"positions are interpolated: give the method image_size={size}"
            )
        self.image_size = size

    def _set_up_classifier(self, stage: str) -> None:
        data, classes = self._data, list(self._data.splits.classes)
        if self.supervised and not classes:
            raise BadValue(
                f"{type(self).__name__} needs labels, and {data.root} has no class folders"
            )
        wanted = self.supervised or (self.probe and (data.can_evaluate or stage == "test"))
        if stage != "fit":
            if wanted and self.classifier is None:
                self._set_classes(classes)
                self._classifier_is_untrained = True
            return
        if wanted and self.classes not in ([], classes):
            rank_zero_warn("the data has other classes than the classifier, so that starts anew")
        if wanted:
            self._set_classes(classes)
        elif self.probe:  # its labels would be another set's, or none
            self._set_classes([])
        self._classifier_is_untrained = False

    def _plain_settings(self) -> dict[str, Any]:
        settings = internals.without_parser_marks(dict(self.hparams))
        if isinstance(settings.get("optimization"), Optimization):
            settings["optimization"] = to_plain(settings["optimization"])
        data = {key: getattr(self._data, key) for key in ("image_size", "batch_size", "eval_crop")}
        return {"model": settings, "data": data | {"root": str(self._data.root)}}

    def _set_classes(self, classes: list[str]) -> None:
        if classes == self.classes:
            return
        self.classes, self.classifier = classes, None
        if classes:
            self.classifier = self.make_classifier(len(classes))
            self.accuracy = MulticlassAccuracy(
                len(classes),
                average="micro",
                ignore_index=-1,
                distributed_available_fn=spans_processes,
            )

    @property
    def _probe_parameters(self) -> set[Tensor]:
        return set(self.classifier.parameters()) if self.probe and self.classifier else set()

    def rules(self) -> list[Rule]:
        """The method's own rules, which the user's come on top of."""
        return [Rule("classifier.*", weight_decay=0, adapt=False)] if self._probe_parameters else []

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimization = replace(self.optimization, rules=[*self.rules(), *self.optimization.rules])
        if self.probe_lr is not None:
            optimization.optimizer = self._optimizer_with_probe_lr
        return optimization.configure(self)

    def _optimizer_with_probe_lr(self, groups: Iterable[dict[str, Any]]) -> Optimizer:
        assert self.probe_lr is not None
        batch = self.optimization.batch_size or self._data.batch_size
        batch *= self.trainer.world_size * self.trainer.accumulate_grad_batches
        unscaled = self.probe_lr / self.optimization.lr_factor(batch)
        return self.optimization.optimizer(with_own_lr(groups, self._probe_parameters, unscaled))

    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        # The norm spans the whole optimizer, so the probe would change the backbone's clipping.
        with without_gradients(self._probe_parameters):
            if self.clip_per_tensor and gradient_clip_val and gradient_clip_algorithm != "value":
                grads = [param.grad for param in self.parameters() if param.grad is not None]
                clip_each_(grads, gradient_clip_val)
            else:
                self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[KEY] = {
            "method": type(self).__name__,
            "architecture": asdict(self.architecture),
            "image_size": self.image_size,
            "eval_crop": self.eval_crop,
            "classes": self.classes,
        }
        if self.pretrained:  # loading this checkpoint must not need the one that it started from
            checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY].update(self.architecture.as_settings())

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        trainer = internals.attached_trainer(self)
        name = str(trainer.ckpt_path) if trainer else "the checkpoint"
        stored = StoredEncoder.from_checkpoint(checkpoint, name)
        about, weights = checkpoint[KEY], checkpoint["state_dict"]
        if trainer is None:
            self.image_size, self.eval_crop = stored.image_size, stored.eval_crop
        else:
            check_weights(weights, name)
            fixed: dict[str, Any] = {"method": type(self).__name__}
            fixed |= {"classes": self.classes} if trainer.state.fn == "fit" else {}
            for key, value in fixed.items():
                if about[key] != value:
                    raise BadValue(
                        f"cannot resume with {key} {value}: the checkpoint has {about[key]}. "
                        "To start a new run from its encoder, give it as model.pretrained"
                    )
        self._set_classes(list(about["classes"]))
        self._classifier_is_untrained = False

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        try:
            return super().load_state_dict(state_dict, strict, assign)
        except RuntimeError:
            check_fit(self, state_dict, "the checkpoint", strict)
            raise

    @classmethod
    def _load_untrusted(
        cls, checkpoint: dict[str, Any], name: str, load: Callable[..., Any], given: dict[str, Any]
    ) -> Any:
        return load_untrusted(cls, checkpoint, name, load, given)
