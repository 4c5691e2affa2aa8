"""What every method shares: the backbone, the classifier on top, and the checkpoint."""

from collections.abc import Iterable
from dataclasses import asdict, replace
from itertools import compress
from typing import Any, ClassVar

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim import Optimizer
from torchmetrics.classification import MulticlassAccuracy

from recipes import encoder
from recipes.data.module import ImageData, data_of
from recipes.encoder.backbones import Architecture, feature_width
from recipes.methods.clipping import clip_each_
from recipes.methods.parts import check_positive, classification_loss, linear_classifier
from toolkit import Optimization, OptimizerMixin, Rule
from toolkit.support.lightning_internals import attached_trainer


class Method(OptimizerMixin, LightningModule):
    """A way to train a backbone. A subclass builds its heads and defines `loss`.

    Args:
        optimization: The optimizer, rules and schedule.
        backbone: A torchvision ResNet or ViT, a timm model ("timm/NAME" to insist), resnet_mini or
            vit_mini. By default that of the `pretrained` checkpoint, or else resnet18.
        image_size: The side of the input.
        small_stem: For a ResNet on small images: a 3 x 3 first convolution and no pooling.
        patch_size: For one of timm's ViTs.
        backbone_args: More arguments for the backbone's constructor.
        pretrained: True for the library's published weights, or the path of a recipe's checkpoint.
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
        backbone: str | None = None,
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
        self.save_hyperparameters(logger=False)
        self.optimization = optimization
        self.image_size, self.pretrained = image_size, bool(pretrained)
        self.probe, self.compiled = probe and not self.supervised, compile
        if probe_lr is not None:
            check_positive(probe_lr=probe_lr)
        self.probe_lr, self.clip_per_tensor = probe_lr, clip_per_tensor
        self.layout = torch.channels_last if channels_last else torch.contiguous_format
        self.classes: list[str] = []
        self.classifier: nn.Module | None = None

        self.architecture = Architecture.from_settings(
            backbone or "resnet18", image_size, small_stem, patch_size, backbone_args
        )
        if isinstance(pretrained, str):
            source = encoder.Encoder.load(pretrained)
            chosen = backbone or small_stem or patch_size or backbone_args
            if chosen and self.architecture != source.architecture:
                raise ValueError(
                    f"{pretrained} holds {source.architecture}, not {self.architecture}"
                )
            self.architecture, self.backbone = source.architecture, source.model
        else:
            self.backbone = self.architecture.build(pretrained)
        self.width = feature_width(self.backbone, image_size)
        self.backbone.to(memory_format=self.layout)

    def forward(self, images: Tensor) -> Tensor:
        return self.backbone(images.contiguous(memory_format=self.layout))

    def loss(self, views: list[Tensor], labels: Tensor) -> tuple[Tensor, Tensor | None]:
        """The loss, and the backbone's features of the first view if they were computed."""
        raise NotImplementedError

    def make_classifier(self, classes: int) -> nn.Module:
        return linear_classifier(self.width, classes)

    def training_step(self, batch: tuple[list[Tensor], Tensor]) -> Tensor:
        views, labels = batch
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
            self.accuracy.update(self.classifier(self(batch[0])).argmax(dim=1), batch[1])
            self.log(self.accuracy_name, self.accuracy, prog_bar=True, batch_size=len(batch[1]))

    @property
    def _data(self) -> ImageData:
        return data_of(self.trainer)

    def setup(self, stage: str) -> None:
        name, views, classes = type(self).__name__, len(self._data.views), self._data.splits.classes
        if views != self.view_count if self.view_count else views < 2:
            wanted = self.view_count or "2 or more"
            raise ValueError(f"{name} takes {wanted} views, but data.views makes {views}")
        if self.supervised and not classes:
            raise ValueError(f"{name} needs labels, and {self._data.root} has no class folders")
        if self.supervised or (self.probe and self._data.can_evaluate):
            self._set_classes(list(classes))
        if self.compiled:
            self.backbone.compile()  # in place, so the names in checkpoints stay

    def _set_classes(self, classes: list[str]) -> None:
        if classes != self.classes:
            self.classes, self.classifier = classes, self.make_classifier(len(classes))
            self.accuracy = MulticlassAccuracy(len(classes), average="micro", ignore_index=-1)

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
        probe, others, own = self._probe_parameters, [], []
        for group in groups:
            others.append(_part_of(group, set(group["params"]) - probe))
            own.append(_part_of(group, probe, lr=unscaled, name=f"probe_{group['name']}"))
        return self.optimization.optimizer([group for group in others + own if group["params"]])

    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        # The norm spans the whole optimizer, so the probe would change the backbone's clipping.
        hidden = {param: param.grad for param in self._probe_parameters}
        for param in hidden:
            param.grad = None
        if self.clip_per_tensor and gradient_clip_val and gradient_clip_algorithm != "value":
            clip_each_([p.grad for p in self.parameters() if p.grad is not None], gradient_clip_val)
        else:
            self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)
        for param, grad in hidden.items():
            param.grad = grad

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        built = self.architecture
        checkpoint[encoder.KEY] = {
            "method": type(self).__name__,
            "architecture": asdict(built),
            "image_size": self.image_size,
            "eval_crop": self._data.eval_crop,
            "classes": self.classes,
        }
        if self.pretrained:  # loading this checkpoint must not need the one that it started from
            checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY].update(built.as_settings())

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        about = checkpoint[encoder.KEY]
        if attached_trainer(self) is not None:
            now = {"method": type(self).__name__, "classes": self.classes}
            for key, value in now.items():
                if about[key] != value:
                    raise ValueError(
                        f"cannot resume with {key} {value}: the checkpoint has {about[key]}. "
                        "To start a new run from its encoder, give it as model.pretrained"
                    )
        self._set_classes(about["classes"])


def _part_of(group: dict[str, Any], members: set[Tensor], **settings: Any) -> dict[str, Any]:
    kept = [param in members for param in group["params"]]
    lists = {key: list(compress(group[key], kept)) for key in ("params", "param_names")}
    return group | lists | settings
