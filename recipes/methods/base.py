"""The LightningModule that every method builds on: it trains a backbone by a subclass's loss."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from functools import partial
from typing import Any, ClassVar

import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim import Optimizer

import toolkit
from recipes.data import ImageData
from recipes.distributed import among
from recipes.encoder.starting import starting_backbone
from recipes.encoder.stored import KEY, StoredEncoder, check_fit
from recipes.limits import MAX_SIDE, check_sizes
from recipes.memory import if_out_of_memory
from recipes.methods.clipping import clip_each_
from recipes.methods.compiling import Compiler, Mode
from recipes.methods.encoding import Encoding
from recipes.methods.matching import check_batch_norms, check_view_count
from recipes.methods.memory import check_pieces, memory_advice
from recipes.methods.opening import load_untrusted
from recipes.methods.parts import check_positive, classification_loss
from recipes.methods.probe import with_own_lr, without_gradients
from recipes.methods.short_runs import make_up_for_few_steps
from toolkit import Optimization, OptimizerMixin, Rule, micro_batched
from toolkit.errors import BadValue
from toolkit.optimization.serialization import to_plain
from toolkit.support import lightning_arguments
from toolkit.support import lightning_internals as internals


class Method(OptimizerMixin, Encoding):
    """A way to train a backbone. A subclass builds its heads and defines `loss`.

    Args:
        optimization: The optimizer, rules and schedule.
        backbone: A torchvision ResNet or ViT, a timm model ("timm/NAME" to insist), resnet_mini or
            vit_mini; or your own module from images to rows of features, or its class path. By
            default that of the `pretrained` model, or else resnet18.
        image_size: The side of the input.
        small_stem: For a ResNet on small images: a 3 x 3 first convolution and no pooling.
        patch_size: For one of timm's ViTs.
        backbone_args: More arguments for the backbone's constructor.
        pretrained: A model to start from: a checkpoint, an export, a weights file for `backbone`, a
            timm name or a Hugging Face model. True takes the published weights of `backbone`.
        probe: Train a linear probe on detached features, where there are labels.
        channels_last: Use that memory format.
        compile: Run the whole loss as one graph of torch.compile: true, or one of its modes. With
            `micro_batch_size`, only what runs on each micro-batch is compiled.
        probe_lr: The online probe's own peak lr, at any batch size. By default the backbone's.
        clip_per_tensor: `trainer.gradient_clip_val` bounds each gradient's own norm.
        micro_batch_size: Run the backbone on this many images at a time, and again in the backward
            pass, to save memory. Heads and losses still see the whole batch, but the backbone's
            BatchNorm sees each piece alone.
        freeze_batch_norm: The backbone's BatchNorm keeps its statistics, and uses them in training
            too. Small batches of new images would otherwise undo much of a pretrained backbone.
        solve_classifier: For a supervised method, start the classifier as a logistic regression on
            the backbone's features. By default this and `freeze_batch_norm` are on only where a
            supervised run has a pretrained backbone and under 1,000 steps.
        layer_decay: Multiply the lr by this for each of the backbone's blocks, from the top down.
    """

    view_count: ClassVar[int | None] = 2  # None for `fewest_views` or more
    fewest_views: ClassVar[int] = 2
    skips_unlabelled: ClassVar[bool] = False  # for a loss to which they add nothing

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
        compile: bool | Mode = False,
        probe_lr: float | None = None,
        clip_per_tensor: bool = False,
        micro_batch_size: int | None = None,
        freeze_batch_norm: bool | None = None,
        solve_classifier: bool | None = None,
        layer_decay: float | None = None,
    ) -> None:
        super().__init__()
        built = isinstance(backbone, nn.Module)
        self.save_hyperparameters(ignore=["backbone"] * built, logger=False)
        check_sizes(MAX_SIDE, image_size=image_size)
        self.optimization = optimization
        self.image_size, self.eval_crop = image_size, 1.0
        self.probe = probe and not self.supervised
        if probe_lr is not None:
            check_positive(probe_lr=probe_lr)
        self.probe_lr, self.clip_per_tensor = probe_lr, clip_per_tensor
        self.layer_decay = layer_decay
        if micro_batch_size is not None:
            check_positive(micro_batch_size=micro_batch_size)
        self.micro_batch_size = micro_batch_size
        self._compiler = Compiler(compile, micro_batch_size is not None) if compile else None
        if solve_classifier and not self.supervised:
            raise BadValue(f"solve_classifier is for supervised methods, not {type(self).__name__}")
        self.freeze_batch_norm, self.solve_classifier = freeze_batch_norm, solve_classifier
        self.layout = torch.channels_last if channels_last else torch.contiguous_format
        self.run_settings: dict[str, Any] | None = None  # for the loggers, in place of `hparams`

        self.architecture, self.backbone, self.inputs, self.hold = starting_backbone(
            backbone, pretrained, image_size, small_stem, patch_size, backbone_args
        )
        # Nobody can tell whether a user's own weights are trained, so they are never started anew.
        self.was_given_weights = bool(pretrained)
        self.pretrained = self.was_given_weights or self.architecture.is_own
        if not self.backbone.training:  # as loaders leave it; single frozen layers stay frozen
            self.backbone.train()
        self._keep_statistics(self.backbone)
        self.width = self._width_at(image_size)
        self.backbone.to(memory_format=self.layout)  # now that any lazy layers have their weights

    def forward(self, images: Tensor) -> Tensor:
        images = images.contiguous(memory_format=self.layout)
        return micro_batched(self.backbone, images, self.micro_batch_size)

    def loss(self, views: list[Tensor], labels: Tensor) -> tuple[Tensor, Tensor | None]:
        """The loss, and the backbone's features of the first view if they were computed."""
        raise NotImplementedError

    def step_inputs(self, views: list[Tensor]) -> Sequence[Tensor]:
        """More arguments for `loss`, computed outside its compiled graph.

        A graph holds a Python number fixed, so whatever changes with the step enters here.
        """
        return ()

    def micro_batched_modules(self) -> list[nn.Module]:
        return [self.backbone]

    def on_train_start(self) -> None:
        if self.global_step == 0:
            make_up_for_few_steps(self, self._data)

    def training_step(self, batch: Sequence[Any]) -> Tensor:
        views, labels, *targets = batch
        with among(self.trainer.world_size), self._advising_on_memory():
            loss_of = partial(self._compiler.loss, self) if self._compiler else self.loss
            loss, features = loss_of(views, labels, *targets, *self.step_inputs(views))
        # For the bar, Lightning reads the value at every step, which waits for a card.
        self.log("train/loss", loss, prog_bar=loss.is_cpu)
        if self.probe and self.classifier is not None:
            with torch.no_grad():
                features = self(views[0]) if features is None else features.detach()
            loss = loss + classification_loss(self.classifier(features), labels)
        return loss

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        with self._advising_on_memory():
            super().backward(loss, *args, **kwargs)

    def _advising_on_memory(self) -> AbstractContextManager[None]:
        return if_out_of_memory("a training step", memory_advice(self.micro_batch_size))

    def predict_step(self, batch: Tensor | Sequence[Tensor]) -> Tensor:
        """Each image's features. `classifier` turns them into the logits of `classes`."""
        # A copy: a ViT's features are a view that would keep all its tokens alive.
        return self(batch if isinstance(batch, Tensor) else batch[0]).clone()

    def setup(self, stage: str) -> None:
        if stage != "predict":  # which takes any loader
            self._adopt_the_datas_inputs(stage)
            self._set_up_classifier(stage)
        elif isinstance(data := internals.datamodule_of(self.trainer), ImageData):
            self._adopt_the_channels(data.inputs, stage)
        if stage == "fit":
            check_view_count(type(self).__name__, self.view_count, self.fewest_views, self._data)
            for size in {view.size for view in self._data.views} - {self.image_size}:
                self._width_at(size or self.image_size)
            check_batch_norms(self, self._data)
            check_pieces(self.backbone, self.micro_batch_size, self._data.batch_size)
            for logger in self.trainer.loggers:
                logger.log_hyperparams(self.run_settings or self._plain_settings())
            if self._compiler:
                self._compiler.set_up(self.micro_batched_modules())

    def _plain_settings(self) -> dict[str, Any]:
        settings = lightning_arguments.without_parser_marks(dict(self.hparams))
        if isinstance(settings.get("optimization"), Optimization):
            settings["optimization"] = to_plain(settings["optimization"])
        data = {key: getattr(self._data, key) for key in ("image_size", "batch_size", "eval_crop")}
        return {"model": settings, "data": data | {"root": self._data.name}}

    @property
    def probe_parameters(self) -> set[Tensor]:
        return set(self.classifier.parameters()) if self.probe and self.classifier else set()

    def rules(self) -> list[Rule]:
        """The method's own rules, which the user's come on top of."""
        rules = [Rule("classifier.*", weight_decay=0, adapt=False)] if self.probe_parameters else []
        if self.layer_decay is not None:
            rules += toolkit.layer_decay(self.backbone, self.layer_decay, prefix="backbone")
        return rules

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
        return self.optimization.optimizer(with_own_lr(groups, self.probe_parameters, unscaled))

    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        # The norm spans the whole optimizer, so the probe would change the backbone's clipping.
        with without_gradients(self.probe_parameters):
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
            "supervised": self.supervised,
            "freeze_batch_norm": self.freeze_batch_norm,
            **self.inputs.as_stored(),
        }
        if self.pretrained:  # loading this checkpoint must not need the one that it started from
            checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY].update(self.architecture.as_settings())

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        trainer = internals.attached_trainer(self)
        name = str(trainer.ckpt_path) if trainer else "the checkpoint"
        if trainer is None:
            stored = StoredEncoder.from_checkpoint(checkpoint, name)
            self.image_size, self.eval_crop = stored.image_size, stored.eval_crop
        else:
            stored = StoredEncoder.from_whole_checkpoint(checkpoint, name)
            fixed: dict[str, Any] = {"method": type(self).__name__}
            fixed |= {"classes": self.classes} if trainer.state.fn == "fit" else {}
            for key, value in fixed.items():
                if (had := checkpoint[KEY][key]) != value:
                    raise BadValue(
                        f"cannot resume with {key} {value}: the checkpoint has {had}. "
                        "To start a new run from its encoder, give it as model.pretrained"
                    )
        data = trainer and internals.datamodule_of(trainer)
        self._go_on_with(stored.inputs, data, checkpoint)
        self._set_classes(list(checkpoint[KEY]["classes"]))
        self._classifier_is_untrained = False
        if self.freeze_batch_norm is None and checkpoint[KEY].get("freeze_batch_norm"):
            self.freeze_statistics()

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        self._take_the_inputs_of(state_dict)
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
