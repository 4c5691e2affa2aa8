"""Encoders: backbones, and their weights and preprocessing from anywhere."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from recipes.encoder import hugging_face
from recipes.encoder.backbones import Architecture
from recipes.encoder.budget import ModelBudget, limit_model_size
from recipes.encoder.classifier import Classifier
from recipes.encoder.options import ModelOptions
from recipes.encoder.preprocessing import Preprocessing
from recipes.encoder.stem import change_channels, channels_of, feature_width
from recipes.encoder.stored import (
    KEY,
    Network,
    StoredEncoder,
    check_fit,
)
from recipes.encoder.undrawn import UndrawnWeights
from recipes.encoder.vit import with_positions_for
from recipes.support.inputs import Inputs
from recipes.support.limits import MAX_SIDE, check_sizes
from recipes.support.trained_on import NOTHING, TrainedOn

__all__ = ["KEY", "Classifier", "Encoder", "Inputs"]


@dataclass
class Encoder:
    """A backbone with all that it takes to use it.

    Args:
        architecture: How to build the backbone again.
        image_size: The side of its input.
        eval_crop: The central fraction of an image's shorter side that it looks at.
        model: The module from a batch of normalised images to a row of features for each.
        inputs: How a file's values become that input.
        classifier: The layer from those features to logits, if the model came with one.
        trained_on: The images whose labels the backbone has learnt.
        network: "student" or "teacher", if it was opened from a file that holds both.
        is_ours: Whether it comes from a run or an export, which list the images in `trained_on`.
    """

    architecture: Architecture
    image_size: int
    eval_crop: float
    model: nn.Module
    inputs: Inputs = field(default_factory=Inputs)
    classifier: Classifier | None = None
    trained_on: TrainedOn = NOTHING
    network: Network | None = None
    is_ours: bool = False

    @classmethod
    def load(
        cls,
        path: str | Path,
        backbone: nn.Module | str | None = None,
        image_size: int | None = None,
        *,
        backbone_args: Mapping[str, Any] | None = None,
        network: Network | None = None,
    ) -> "Encoder":
        """Open any model, in eval mode.

        Args:
            path: A checkpoint, an export, a weights file, a timm name or a Hugging Face model.
            backbone: For a weights file, the backbone's name. For one of your own, a module to put
                the weights in, or its class path.
            image_size: Another input size than the model's. A ViT's position table is resized.
            backbone_args: More arguments for that backbone's constructor.
            network: "student" or "teacher", for a checkpoint with both. By default the one that
                its method's paper scores.
        """
        options = ModelOptions(backbone, backbone_args, network)
        return cls.from_stored(options.read(path), options, image_size)

    @classmethod
    def from_stored(
        cls, stored: StoredEncoder, options: ModelOptions, image_size: int | None = None
    ) -> "Encoder":
        architecture, weights = options.architecture_of(stored), stored.weights
        backbone = options.backbone
        if image_size is not None:
            check_sizes(MAX_SIDE, image_size=image_size)
            architecture = architecture.at_size(image_size)
        with (
            limit_model_size(ModelBudget.of_weights(weights, stored.name)),
            nullcontext() if architecture.is_own else UndrawnWeights(),
        ):
            model = backbone if isinstance(backbone, nn.Module) else architecture.build()
        size, wanted = image_size or stored.image_size, stored.inputs.channels
        if wanted != 3 or not architecture.is_own:
            built = channels_of(model, size) if architecture.is_own else architecture.channels
            if built != wanted:
                change_channels(model, size, built, wanted, is_trained=False)
        if architecture.side != stored.architecture.side:
            weights = with_positions_for(model, weights)
        if architecture.library == hugging_face.LIBRARY:
            weights = hugging_face.with_names_in_memory(model, weights)
        check_fit(model, weights, stored.name)
        model.load_state_dict(weights)
        settings = stored.eval_crop, model.eval(), stored.inputs, stored.classifier
        return cls(architecture, size, *settings, stored.trained_on, stored.network, stored.is_ours)

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing(self.image_size, self.eval_crop, self.inputs)

    def check_classifier(self) -> None:
        """Raise an error if the classifier is for another number of features."""
        if self.classifier:
            width = feature_width(self.model, self.image_size, channels=self.inputs.channels)
            self.classifier.check_width(width)

    def as_stored(self, name: str) -> StoredEncoder:
        settings = self.architecture, self.image_size, self.eval_crop, self.model.state_dict()
        return StoredEncoder(name, *settings, self.inputs, self.classifier, self.trained_on)
