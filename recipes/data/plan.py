"""A model's needs of its data, and the plan with which the data answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from torch import Tensor

from recipes.augment import Augment
from recipes.data.loaders.storage import Sizes
from recipes.data.preprocess.resolve import Resolved, for_new_run, for_trained_model
from recipes.data.preprocess.sample import Sample
from recipes.data.splits.sides import Splits
from recipes.support.data_options import DataOptions, option
from recipes.support.inputs import USUAL_SIDE, Inputs, Numbers
from recipes.support.trained_on import NOTHING, TrainedOn
from toolkit.errors import BadValue


@dataclass(frozen=True, kw_only=True)
class DataNeeds:
    """A description of a model for its data. The defaults describe one with random weights.

    Args:
        image_size: The side of the input, unless the data sets another.
        eval_crop: The central fraction that evaluation looks at, unless the data sets another.
        inputs: The model's present input settings.
        weights: How far `inputs` bind. "pretrained" weights keep them where the images allow,
            "trained" ones that are being scored keep their channels, and "resumed" ones keep all.
        normalisation: The `mean` and `std` that the user has given the method.
        classes: The classifier's classes, whose order the data takes over if it has the same.
        trained_on: The images whose labels the model has learnt, which may not be scored.
        supervised: Whether the loss needs labels.
        skips_unlabelled: Whether training leaves out the images without a label.
        targets_of: Maps training images' indices to more tensors for their batch.
    """

    image_size: int = USUAL_SIDE
    eval_crop: float = 1.0
    inputs: Inputs = field(default_factory=Inputs)
    weights: Literal["random", "pretrained", "trained", "resumed"] = "random"
    normalisation: tuple[Numbers, Numbers] | None = None
    classes: Sequence[str] = ()
    trained_on: TrainedOn = NOTHING
    supervised: bool = False
    skips_unlabelled: bool = False
    targets_of: Callable[[Tensor], list[Tensor]] | None = None


@dataclass(frozen=True)
class Plan:
    """The inputs and classes that a model will get."""

    image_size: int
    eval_crop: float
    inputs: Inputs
    classes: Sequence[str]
    is_scored: bool  # whether there will be labelled images to validate on


@dataclass(frozen=True)
class ImagePlan(Plan):
    """The plan of an ImageData. Its images are listed and sampled, but not split or loaded."""

    views: list[Augment]
    listed: Splits
    sample: Sample
    resolved: Resolved

    @property
    def sizes(self) -> Sizes:
        return Sizes(self.views, self.image_size, self.eval_crop)


def plan_images(
    options: DataOptions, views: Sequence[Augment], listed: Splits, needs: DataNeeds
) -> ImagePlan:
    """Decide the preprocessing: the user's options, else the model's, else measured on a sample."""
    size = options.image_size or needs.image_size
    crop = options.eval_crop_for(needs.eval_crop, needs.inputs)
    sized = [replace(view, size=view.size or size) for view in views]
    sample = Sample.of(listed.train, 2 * Sizes(sized, size, crop).side)
    if needs.normalisation and (options.mean, options.std) == (None, None):
        options = replace(options, mean=needs.normalisation[0], std=needs.normalisation[1])
    resolved = _resolve(options, sample, needs)
    inputs = resolved.inputs
    if needs.normalisation and inputs != inputs.with_normalisation(*needs.normalisation, "model."):
        raise BadValue(f"model.mean and model.std differ from {option('mean')} and its std")
    is_scored = bool(listed.unsplit or any(listed.labelled_sides[1:]))
    return ImagePlan(size, crop, inputs, listed.classes, is_scored, sized, listed, sample, resolved)


def _resolve(options: DataOptions, sample: Sample, needs: DataNeeds) -> Resolved:
    if needs.weights in ("trained", "resumed"):
        return for_trained_model(options, sample, needs.inputs, needs.weights == "resumed")
    if needs.weights == "pretrained":
        return for_new_run(options, sample, needs.inputs)
    if options.channels is None and needs.inputs.channels != 3:  # built so on purpose
        options = replace(options, channels=needs.inputs.channels)
    return for_new_run(options, sample, None)
