"""The LightningModule that every method builds on: it trains a backbone by a subclass's loss."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from functools import partial
from typing import Any, ClassVar, Self

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim import Optimizer

import toolkit
from recipes.data.module import ImageData, data_of
from recipes.data.preprocess.resolve import Resolved, for_new_run, for_trained_model
from recipes.data.preprocess.sample import Sample
from recipes.distributed import among
from recipes.encoder.starting import starting_backbone
from recipes.encoder.stem import change_channels, feature_width
from recipes.encoder.stored import KEY, check_fit, prepare_checkpoint, reading
from recipes.inference.logistic import class_weights
from recipes.methods.base import checks
from recipes.methods.base.accuracies import Accuracies, score_the_start
from recipes.methods.base.clipping import clip_each_
from recipes.methods.base.compiling import Compiler, Mode
from recipes.methods.base.labels_learnt import LabelsLearnt
from recipes.methods.base.layout import lay_out
from recipes.methods.base.probe import LinearProbe
from recipes.methods.base.solve import solve_classifier
from recipes.methods.base.stored_settings import load_untrusted
from recipes.methods.parts import check_positive, classification_loss, from_the_runs_seed
from recipes.migrate.models import keep_only_digests
from recipes.support.data_options import DataOptions
from recipes.support.inputs import Inputs
from recipes.support.limits import MAX_SIDE, check_sizes
from recipes.support.out_of_memory import oom_hint
from recipes.support.secrets import without_secrets
from recipes.support.summary import format_summary
from recipes.support.trained_on import TrainedOn
from toolkit import Optimization, OptimizerMixin, Rule, micro_batched
from toolkit.checkpoint.serialization import to_plain
from toolkit.errors import BadValue
from toolkit.support import lightning_arguments
from toolkit.support import lightning_internals as internals


class Method(OptimizerMixin, LightningModule):
    """A way to train a backbone. A subclass builds its heads and defines `loss`.

    Args:
        optimization: The optimizer, rules and schedule.
        backbone: A torchvision ResNet or ViT, a timm model ("timm/NAME" to insist), resnet_mini or
            vit_mini; or your own module from images to rows of features, or its class path. By
            default that of the `pretrained` model, or else resnet18.
        image_size: The side of the input. By default the pretrained model's, or else 224.
        small_stem: For a ResNet on small images: a 3 x 3 first convolution and no pooling.
        patch_size: For one of timm's ViTs.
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
    """

    view_count: ClassVar[int | None] = 2  # None for `fewest_views` or more
    fewest_views: ClassVar[int] = 2
    accuracy_name: ClassVar[str] = "val/probe_top1"
    # A supervised method trains `classifier` through its own loss; for the others it is the probe.
    supervised: ClassVar[bool] = False
    skips_unlabelled: ClassVar[bool] = False  # for a loss to which they add nothing
    prefers_teacher: ClassVar[bool] = False  # `export` then takes the EMA, as the paper scores that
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
    ) -> None:
        super().__init__()
        self.save_hyperparameters(
            ignore="backbone" if isinstance(backbone, nn.Module) else None, logger=False
        )
        if image_size is not None:
            check_sizes(MAX_SIDE, image_size=image_size)
        check_positive(probe_lr=probe_lr, micro_batch_size=micro_batch_size)
        if solve_classifier and not self.supervised:
            raise BadValue(f"solve_classifier is for supervised methods, not {type(self).__name__}")
        self.optimization, self.layer_decay = optimization, layer_decay
        self.probe, self.probe_lr = probe and not self.supervised, probe_lr
        self.clip_per_tensor, self.micro_batch_size = clip_per_tensor, micro_batch_size
        self._compiler = Compiler(compile, micro_batch_size is not None) if compile else None
        self.freeze_batch_norm, self.solve_classifier = freeze_batch_norm, solve_classifier
        self.layout = torch.channels_last if channels_last else torch.contiguous_format
        self.run_settings: dict[str, Any] | None = None  # for the loggers, in place of `hparams`
        self.classes: list[str] = []
        self.known_classes: list[str] = []  # those, or a checkpoint's before its weights come
        self.classifier: nn.Module | None = None
        self._classifier_is_trained = False
        self.balanced = balanced
        self.register_buffer("class_weights", None, persistent=False)

        start, self._knows_inputs = starting_backbone(
            backbone, pretrained, image_size, small_stem, patch_size, backbone_args
        )
        self.architecture, self.backbone = start.architecture, start.model
        self.inputs, self.image_size = start.inputs, start.image_size
        self.eval_crop = start.eval_crop
        self.labels_learnt = LabelsLearnt(start.trained_on)
        # Nobody can tell whether a user's own weights are trained, so they are never started anew.
        self.was_given_weights = bool(pretrained)
        self.pretrained = self.was_given_weights or self.architecture.is_own
        self.is_trained = False  # by a fit, or loaded from a checkpoint
        self._resumes = False
        if not self.backbone.training:  # as loaders leave it; single frozen layers stay frozen
            self.backbone.train()
        self._freeze_statistics(self.backbone)
        self.width = self._width_at(self.image_size)
        self.layout = lay_out(self.backbone, self.layout)  # now that lazy layers have their weights
        self.register_state_dict_post_hook(_add_inputs_to_metadata)

    # What a subclass may define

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

    def make_classifier(self, classes: int) -> nn.Module:
        return LinearProbe(self.width, classes)

    def adapt_to_channels(self) -> None:
        """For heads that depend on `inputs.channels`: called when that has changed."""

    def trains_backbone_on_labels(self) -> bool:
        """If so, no image that it trains on will score its features."""
        return self.supervised and any(p.requires_grad for p in self.backbone.parameters())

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
        if self.micro_batch_size and self.micro_batch_size < self._data.batch_size:
            text += f", in micro-batches of {self.micro_batch_size:,}"
            if checks.trains_batch_norm(self.backbone):
                text += ", each of which its BatchNorm sees alone"
        return {"Method": text} | self._data.describe()

    # Steps

    def training_step(self, batch: Sequence[Any]) -> Tensor:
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

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        if self.classifier is not None and self._data.can_evaluate:
            self._score(self.accuracy_name, *batch)

    def test_step(self, batch: tuple[Tensor, Tensor]) -> None:
        self._score(self.accuracy_name.replace("val/", "test/"), *batch)

    def _score(self, name: str, images: Tensor, labels: Tensor) -> None:
        if self.classifier is None:
            raise BadValue(
                f"this {type(self).__name__} has no classifier to test, as it trained without "
                "labels or a probe: train a LinearEvaluation on it"
            )
        if not self._classifier_is_trained:
            rank_zero_warn(f"the classifier has not been trained, so {name} is at chance")
        labels = checks.matched_by_name(labels, self._data, self.classes)
        self.accuracies.update(self.classifier(self(images)), labels)
        for own, metric in self.accuracies.named(name).items():
            self.log(own, metric, prog_bar=own == name, batch_size=len(labels))

    def predict_step(self, batch: Tensor | Sequence[Tensor]) -> Tensor:
        """Each image's features. `classifier` turns them into the logits of `classes`."""
        # A copy: a ViT's features are a view that would keep all its tokens alive.
        return self(batch if isinstance(batch, Tensor) else batch[0]).clone()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self._freeze_statistics(self.backbone)
        return self

    def _freeze_statistics(self, backbone: nn.Module) -> None:
        if self.freeze_batch_norm:
            for layer in backbone.modules():
                if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                    layer.training = False

    # Fitting the model to its data

    @property
    def _data(self) -> ImageData:
        return data_of(self.trainer)

    @property
    def trained_on(self) -> TrainedOn:
        """The data module keeps these images out of every score."""
        return self.labels_learnt.backbone | self.labels_learnt.classifier

    def resolve_inputs(self, options: DataOptions, sample: Sample, stage: str) -> Resolved:
        """The data module calls this as it is set up, and `setup` then takes the result."""
        if self._resumes or (self.is_trained and stage != "fit"):
            return for_trained_model(options, sample, self.inputs, self._resumes)
        if self._knows_inputs or self.is_trained:
            return for_new_run(options, sample, self.inputs)
        if options.channels is None and self.inputs.channels != 3:  # built so on purpose
            options = replace(options, channels=self.inputs.channels)
        return for_new_run(options, sample, None)

    def setup(self, stage: str) -> None:
        if stage == "predict" and not isinstance(internals.datamodule_of(self.trainer), ImageData):
            return  # it takes any loader
        data = self._data
        self._take_preprocessing(data, stage)
        if stage != "predict":
            self._set_up_classifier(data, stage)
        if stage == "fit":
            checks.check_view_count(self, data)
            for size in {view.size for view in data.views} - {self.image_size}:
                self._width_at(size or self.image_size)
            for logger in self.trainer.loggers:
                logger.log_hyperparams(without_secrets(self.run_settings or self._plain_settings()))
            if self._compiler:
                self._compiler.set_up(self.micro_batched_modules())

    def _take_preprocessing(self, data: ImageData, stage: str) -> None:
        if stage == "fit" or not self.is_trained:
            self._set_inputs(data.inputs, keeps_weights=self.pretrained or self.is_trained)
        if (size := data.image_size) != self.image_size:
            self._width_at(size)
            if "img_size" in self.architecture.args:
                rank_zero_warn(
                    f"this ViT was built for {self.image_size} pixels and the data has {size}, so "
                    f"its positions are interpolated: give the method image_size={size}"
                )
        self.image_size, self.eval_crop = size, data.eval_crop

    def _set_inputs(self, inputs: Inputs, keeps_weights: bool) -> None:
        old, new = self.inputs.channels, inputs.channels
        self.inputs = inputs
        if new != old:
            with from_the_runs_seed():
                change_channels(self.backbone, self.image_size, old, new, keeps_weights)
                self.layout = lay_out(self.backbone, self.layout)
                self.architecture = self.architecture.with_channels(new)
                self.architecture.check_builds(self.backbone)
                self.adapt_to_channels()

    def _width_at(self, size: int) -> int:
        return feature_width(self.backbone, size, self.layout, self.inputs.channels)

    def _set_up_classifier(self, data: ImageData, stage: str) -> None:
        classes = list(data.listed.classes)
        if self.supervised and not classes:
            raise BadValue(f"{type(self).__name__} needs labels, and {data.name} has no classes")
        if self.balanced and stage == "fit" and not classes:
            raise BadValue(f"balanced needs labels, and {data.name} has no classes")
        is_scored = data.listed.unsplit or any(data.listed.labelled_sides[1:]) or stage == "test"
        wanted = self.supervised or (self.probe and is_scored)
        if stage == "fit" and (wanted or self.probe):
            if wanted and self.classes not in ([], classes):
                rank_zero_warn(
                    "the data has other classes than the classifier, so that starts anew"
                )
                self.labels_learnt = LabelsLearnt(self.labels_learnt.backbone)
            self._set_classes(classes if wanted else [])
        elif wanted and self.classifier is None:
            self._set_classes(classes)

    def _set_classes(self, classes: list[str]) -> None:
        if classes == self.classes:
            return
        self.classes, self.known_classes, self.classifier = classes, classes, None
        self._classifier_is_trained = False
        if classes:
            self.classifier = self.make_classifier(len(classes))
            self.accuracies = Accuracies(len(classes))

    def _plain_settings(self) -> dict[str, Any]:
        settings = lightning_arguments.without_parser_marks(dict(self.hparams))
        if isinstance(settings.get("optimization"), Optimization):
            settings["optimization"] = to_plain(settings["optimization"])
        data = {key: getattr(self._data, key) for key in ("image_size", "batch_size", "eval_crop")}
        return {"model": settings, "data": data | {"root": self._data.name}}

    # Optimization

    @property
    def online_probe(self) -> Any:
        return self.classifier if self.probe else None

    def configure_optimizers(self) -> OptimizerLRScheduler:
        # The first hook after any checkpoint is read, so only now are the images loaded.
        self._data.fit_batch_to_images()
        checks.check_batch_norms(self, self._data)
        if self.run_settings is None:  # `fit` prints a fuller one
            rank_zero_info(format_summary(self.describe()))
        self.is_trained = self._classifier_is_trained = True
        self._resumes = False
        images = self._data.splits.train.labelled()
        learners = self.trains_backbone_on_labels(), self.classifier is not None
        self.labels_learnt = self.labels_learnt.adding(images, *learners)
        if self.balanced:
            weights = class_weights(images.labels, len(self._data.found.classes))
            self.class_weights = weights.to(self.device)
        optimization = replace(self.optimization, rules=[*self.rules(), *self.optimization.rules])
        if self.probe_lr is not None and self.online_probe:
            optimization.optimizer = self._optimizer_with_probe_lr
        return optimization.configure(self)

    def _optimizer_with_probe_lr(self, groups: Iterable[dict[str, Any]]) -> Optimizer:
        assert self.probe_lr is not None
        batch = self.optimization.batch_size or self._data.batch_size
        batch *= self.trainer.world_size * self.trainer.accumulate_grad_batches
        unscaled = self.probe_lr / self.optimization.lr_factor(batch)
        return self.optimization.optimizer(self.online_probe.with_own_lr(groups, unscaled))

    def on_train_start(self) -> None:
        if self.global_step == 0:
            checks.warn_of_few_steps(self, self._data)
            if self.solve_classifier:
                solve_classifier(self, self.classifier, self._data, self.balanced)
                score_the_start(self, self._data)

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

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[KEY] = {
            "method": type(self).__name__,
            "architecture": without_secrets(asdict(self.architecture), marks=False),
            "image_size": self.image_size,
            "eval_crop": self.eval_crop,
            "classes": self.classes,
            "supervised": self.supervised,
            "prefers_teacher": self.prefers_teacher,
            "freeze_batch_norm": self.freeze_batch_norm,
            "trained_on": self.labels_learnt.as_stored(),
            **self.inputs.as_stored(),
        }
        key = self.CHECKPOINT_HYPER_PARAMS_KEY
        if self.pretrained:  # loading this checkpoint must not need the one that it started from
            own = self.architecture.as_settings() | {"image_size": self.image_size}
            checkpoint[key].update(own)
        checkpoint[key] = without_secrets(dict(checkpoint[key]), marks=False)

    def restore_preprocessing(self, record: dict[str, Any], name: str, resumes: bool) -> None:
        """From a checkpoint's record of its encoder, before its weights come."""
        if resumes and record["method"] != type(self).__name__:
            raise _cannot_resume("method", type(self).__name__, record["method"])
        with reading(name):
            self._set_inputs(Inputs.from_stored(record, name), keeps_weights=False)
            self.image_size, self.eval_crop = record["image_size"], record["eval_crop"]
            self.known_classes = list(record["classes"])
            self.labels_learnt = LabelsLearnt.from_stored(record["trained_on"])
        self.is_trained, self._resumes = True, resumes

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        record, trainer = checkpoint[KEY], internals.attached_trainer(self)
        stage = trainer.state.fn if trainer else None
        data = trainer and internals.datamodule_of(trainer)
        if not self._resumes:  # as `fit` has done before `setup`
            name = str(trainer.ckpt_path) if trainer else "the checkpoint"
            self.restore_preprocessing(record, name, resumes=stage == "fit")
            if stage and isinstance(data, ImageData):
                data.resolve(self, stage)
                self._take_preprocessing(data, stage)
        classes = list(record["classes"])
        if stage == "fit" and classes not in ([], now := list(self._data.listed.classes)):
            raise _cannot_resume("classes", now, classes)
        self._set_classes(classes)
        self._classifier_is_trained = True
        if self.freeze_batch_norm is None:
            self.freeze_batch_norm = record["freeze_batch_norm"]
            self._freeze_statistics(self.backbone)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        # Under ddp_spawn, only a state dict comes back from the process that has met the data.
        trainer = internals.attached_trainer(self)
        stored = getattr(state_dict, "_metadata", {}).get("", {})
        is_restoring = trainer and internals.loaded_checkpoint(trainer)
        if "intensity" in stored.get("inputs", ()) and not is_restoring:
            inputs = Inputs.from_stored(stored["inputs"], "the state dict")
            self._set_inputs(inputs, keeps_weights=False)
            if "trained_on" in stored:
                keep_only_digests(stored)
                self.labels_learnt = LabelsLearnt.from_stored(stored["trained_on"])
            self.is_trained, self._resumes = True, False
        try:
            return super().load_state_dict(state_dict, strict, assign)
        except RuntimeError:
            check_fit(self, state_dict, "the checkpoint", strict)
            raise

    _prepare_checkpoint = staticmethod(prepare_checkpoint)
    _load_untrusted = classmethod(load_untrusted)  # type: ignore[var-annotated]


def _cannot_resume(setting: str, now: object, stored: object) -> BadValue:
    return BadValue(
        f"cannot resume with {setting} {now}: the checkpoint has {stored}. "
        "To start a new run from its encoder, give it as model.pretrained"
    )


def _add_inputs_to_metadata(method: Method, weights: Any, prefix: str, metadata: Any) -> None:
    """Beside the weights, where torch keeps each module's version, so that no key is added."""
    if method.is_trained:
        metadata["inputs"] = method.inputs.as_stored()
        metadata["trained_on"] = method.labels_learnt.as_stored()
