"""The part of a method that a checkpoint describes: its backbone, preprocessing and classifier."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, ClassVar, Literal, Self

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_warn
from torch import nn

from recipes.data import ImageData
from recipes.data.own import OwnData
from recipes.data.plan import DataNeeds, Plan
from recipes.encoder import Classifier, Encoder
from recipes.encoder.starting import Start
from recipes.encoder.stem import change_channels, feature_width
from recipes.encoder.stored import (
    KEY,
    Network,
    check_fit,
    chosen_network,
    prepare_checkpoint,
    reading,
)
from recipes.methods.base.accuracies import Accuracies
from recipes.methods.base.labels_learnt import LabelsLearnt
from recipes.methods.base.layout import obstacle_to_channels_last
from recipes.methods.base.probe import LinearProbe
from recipes.methods.base.stored_settings import load_untrusted
from recipes.methods.parts import from_the_runs_seed
from recipes.migrate.models import keep_only_digests
from recipes.support.inputs import Inputs, Numbers
from recipes.support.secrets import without_secrets
from toolkit import OptimizerMixin
from toolkit.errors import BadValue
from toolkit.support import lightning_internals as internals


class EncoderModule(OptimizerMixin, LightningModule):
    """Fits a backbone to its data, and stores and restores all that it takes to use it again."""

    # A supervised method trains `classifier` through its own loss; for the others it is the probe.
    supervised: ClassVar[bool] = False
    skips_unlabelled: ClassVar[bool] = False  # for a loss to which unlabelled images add nothing
    prefers_teacher: ClassVar[bool] = False  # the default `network`, if the paper scores that
    freeze_batch_norm: bool | None = None
    normalisation: tuple[Numbers, Numbers] | None = None  # the mean and std that the user has given
    given_eval_crop: float | None = None
    _own_data: OwnData | None = None

    def start_from(self, start: Start, was_given_weights: bool, channels_last: bool) -> None:
        """Take a backbone and its preprocessing. The constructor calls this once."""
        encoder, self._knows_inputs = start
        self.architecture, self.backbone = encoder.architecture, encoder.model
        self.inputs, self.image_size = encoder.inputs, encoder.image_size
        self.eval_crop = encoder.eval_crop
        self.labels_learnt = LabelsLearnt(encoder.trained_on)
        self.classes: list[str] = []
        self.known_classes: list[str] = []  # `classes`, or a checkpoint's before its weights come
        self.classifier: nn.Module | None = None
        # Nobody can tell whether a user's own weights are trained, so they are never started anew.
        self.was_given_weights = was_given_weights
        self.pretrained = was_given_weights or self.architecture.is_own
        self.is_trained = self.classifier_is_trained = self.resumes = False
        if not self.backbone.training:  # as loaders leave it; single frozen layers stay frozen
            self.backbone.train()
        self._freeze_statistics(self.backbone)
        self.channels_last, self.layout = channels_last, torch.contiguous_format
        self.width = self.width_at(self.image_size)
        self.lay_out_for(torch.device("cpu"))  # now that lazy layers have their weights
        self.register_state_dict_post_hook(_add_record_to_metadata)

    def make_classifier(self, classes: int) -> nn.Module:
        """Build the classifier or the probe."""
        return LinearProbe(self.width, classes)

    def adapt_to_channels(self) -> None:
        """Build the heads again that depend on `inputs.channels`, which has changed."""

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
    def data(self) -> ImageData | OwnData:
        """The data of the Trainer that has last set this module up."""
        data = self._own_data or internals.datamodule_of(self.trainer)
        assert isinstance(data, ImageData | OwnData)
        return data

    def __getstate__(self) -> dict[str, Any]:
        # A copy of the model must not hold the images, as it does not hold the Trainer.
        return super().__getstate__() | {"_own_data": None, "plan": None}

    def data_needs(self, stage: str) -> DataNeeds:
        weights: Literal["random", "pretrained", "trained", "resumed"] = "random"
        if self.resumes:
            weights = "resumed"
        elif self.is_trained and stage != "fit":
            weights = "trained"
        elif self._knows_inputs or self.is_trained:
            weights = "pretrained"
        return DataNeeds(
            image_size=self.image_size,
            eval_crop=self.given_eval_crop or self.eval_crop,
            inputs=self.inputs,
            weights=weights,
            normalisation=self.normalisation,
            classes=self.known_classes,
            trained_on=self.labels_learnt.backbone | self.labels_learnt.classifier,
            supervised=self.supervised,
            skips_unlabelled=self.skips_unlabelled,
        )

    def adapt_to_data(self, stage: str) -> Plan | None:
        """Tell the data what the model needs, and take the preprocessing that it plans."""
        is_ours = isinstance(internals.datamodule_of(self.trainer), ImageData)
        if stage == "predict" and not is_ours:
            return None  # it takes any loader of normalised images
        self._own_data = None if is_ours else OwnData(self.trainer, stage)
        self.plan = plan = self.data.plan_for(self.data_needs(stage))
        if stage == "fit" or not self.is_trained:
            self._set_inputs(plan.inputs, keeps_weights=self.pretrained or self.is_trained)
        self.set_image_size(plan.image_size)
        self.eval_crop = plan.eval_crop
        return plan

    def set_image_size(self, size: int) -> None:
        if size != self.image_size:
            self.width_at(size)
            if "img_size" in self.architecture.args:
                rank_zero_warn(
                    f"this ViT was built for {self.image_size} pixels and the data has {size}, so "
                    f"its positions are interpolated: give the method image_size={size}"
                )
        self.image_size = size

    def _set_inputs(self, inputs: Inputs, keeps_weights: bool) -> None:
        old, new = self.inputs.channels, inputs.channels
        self.inputs = inputs
        if new != old:
            with from_the_runs_seed():
                change_channels(self.backbone, self.image_size, old, new, keeps_weights)
                self.lay_out_for(torch.device("cpu"))
                self.architecture = self.architecture.with_channels(new)
                self.architecture.check_builds(self.backbone)
                self.adapt_to_channels()

    def width_at(self, size: int) -> int:
        """The width of the features, or an error if the backbone cannot take that size."""
        return feature_width(self.backbone, size, self.layout, self.inputs.channels)

    def lay_out_for(self, device: torch.device) -> str | None:
        """Take channels-last if that is wanted and safe on the device. Return any obstacle."""
        obstacle = obstacle_to_channels_last(self.backbone, device) if self.channels_last else None
        is_on = self.channels_last and not obstacle
        self.layout = torch.channels_last if is_on else torch.contiguous_format
        self.backbone.to(memory_format=self.layout)
        return obstacle

    def set_classes(self, classes: list[str]) -> None:
        """Start a classifier for these classes, unless the present one has them."""
        if classes == self.classes:
            return
        self.classes, self.known_classes, self.classifier = classes, classes, None
        self.classifier_is_trained = False
        if classes:
            self.classifier = self.make_classifier(len(classes))
            self.accuracies = Accuracies(len(classes))

    def as_encoder(self, network: Network | None = None) -> Encoder:
        """The backbone itself, or its teacher, with what `Encoder.load` gives for a checkpoint."""
        teacher, name = dict(self.named_modules()).get("teacher.0"), f"this {type(self).__name__}"
        network = chosen_network(network, teacher is not None, self.prefers_teacher, name)
        model, classifier = teacher, None
        if model is None or network == "student":
            model = self.backbone
            classifier = Classifier.of_method(self.state_dict(), self._about_the_classifier())
        settings = self.image_size, self.eval_crop, model, self.inputs, classifier
        trained_on = self.labels_learnt.backbone
        return Encoder(self.architecture, *settings, trained_on, network, is_ours=True)

    # Checkpoints

    def _about_the_classifier(self) -> dict[str, Any]:
        trained_on = self.labels_learnt.as_stored()
        return {"classes": self.classes, "supervised": self.supervised, "trained_on": trained_on}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[KEY] = {
            "method": type(self).__name__,
            "architecture": without_secrets(asdict(self.architecture), marks=False),
            "image_size": self.image_size,
            "eval_crop": self.eval_crop,
            **self._about_the_classifier(),
            "teacher_for": ["features", "export"] if self.prefers_teacher else [],
            "freeze_batch_norm": self.freeze_batch_norm,
            **self.inputs.as_stored(),
        }
        key = self.CHECKPOINT_HYPER_PARAMS_KEY
        if self.pretrained:  # loading this checkpoint must not need the one that it started from
            own = self.architecture.as_settings() | {"image_size": self.image_size}
            checkpoint[key].update(own)
            checkpoint[key].pop("network", None)
        checkpoint[key] = without_secrets(dict(checkpoint[key]), marks=False)

    def restore(self, record: Mapping[str, Any], name: str, resumes: bool) -> None:
        """Take the preprocessing from a checkpoint's record, before its weights come."""
        if resumes and record["method"] != type(self).__name__:
            raise _cannot_resume("method", type(self).__name__, record["method"])
        with reading(name):
            self._set_inputs(Inputs.from_stored(record, name), keeps_weights=False)
            self.image_size, self.eval_crop = record["image_size"], record["eval_crop"]
            self.known_classes = list(record["classes"])
            self.labels_learnt = LabelsLearnt.from_stored(record["trained_on"])
        self.is_trained, self.resumes = True, resumes

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        record, trainer = checkpoint[KEY], internals.attached_trainer(self)
        stage = trainer.state.fn if trainer else None
        if not self.resumes:  # `fit` has restored it before `setup`
            name = str(trainer.ckpt_path) if trainer else "the checkpoint"
            self.restore(record, name, resumes=stage == "fit")
            if stage:
                self.adapt_to_data(stage)
        classes = list(record["classes"])
        if stage == "fit" and classes not in ([], list(self.plan.classes)):
            raise _cannot_resume("classes", list(self.plan.classes), classes)
        self.set_classes(classes)
        self.classifier_is_trained = True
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
            keep_only_digests(stored)
            own = _beside_the_inputs(self) | {"classes": self.known_classes}
            self.restore(own | stored | stored["inputs"], "the state dict", resumes=False)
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


def _beside_the_inputs(module: EncoderModule) -> dict[str, Any]:
    sizes = {"image_size": module.image_size, "eval_crop": module.eval_crop}
    return sizes | {"trained_on": module.labels_learnt.as_stored()}


def _add_record_to_metadata(
    module: EncoderModule, weights: Any, prefix: str, metadata: Any
) -> None:
    """Put the preprocessing where torch keeps each module's version, so that no key is added."""
    if module.is_trained:
        metadata.update(_beside_the_inputs(module), inputs=module.inputs.as_stored())
