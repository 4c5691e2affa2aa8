"""Classify one model's features in three ways: by kNN, a logistic regression and its own head."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from timm.data import ImageNetInfo, infer_imagenet_subset
from torch import Tensor
from torch.nn.functional import normalize

from recipes.data.images import Images, Indices, Mask
from recipes.data.sources.labels import class_name
from recipes.data.splits.groups import group_numbers, keys_of
from recipes.encoder import Classifier
from recipes.features.extractor import Extractor
from recipes.features.logistic import Fitted, Guesses, class_weights, fit_logistic, folds
from recipes.features.scores import places, scores
from recipes.features.sharing import features_in_memory
from recipes.support.progress import slow_progress
from recipes.support.trained_on import TrainedOn
from toolkit.errors import BadValue
from toolkit.support.neighbours import tallies

_WORDNET_ID = re.compile(r"n\d{8}")


class Features(NamedTuple):
    """The features of the readable images on one side of a split."""

    images: Images
    values: Tensor

    @classmethod
    def of(cls, extractor: Extractor, images: Images, which: str) -> "Features":
        """Compute the features on all ranks. Only rank zero gets any."""
        values, readable = features_in_memory(extractor, images, f"Reading the {which} images")
        if extractor.rank.is_first and not len(readable):
            raise BadValue(f"none of the {which} images can be read")
        images = replace(images, inputs=extractor.inputs).take(readable)
        return cls(images, values.to(extractor.device))

    @property
    def labels(self) -> Tensor:
        return self.images.labels.to(self.values.device)

    def take(self, mask: Mask) -> "Features":
        rows = np.flatnonzero(mask)
        return Features(self.images.take(rows), self.values[rows])


@dataclass(frozen=True)
class Answers:
    """A classifier's answers for the images of some sets, one set after another."""

    sets: Sequence[Images]
    guesses: Guesses
    classes: Sequence[str]  # the data's, and then any that only the classifier knows

    @property
    def labels(self) -> Tensor:
        return torch.cat([images.labels for images in self.sets])

    @property
    def groups(self) -> Indices:
        return group_numbers(*self.sets)

    @classmethod
    def joined(cls, parts: Sequence["Answers"]) -> "Answers":
        guesses = Guesses.joined([part.guesses for part in parts])
        return cls([images for part in parts for images in part.sets], guesses, parts[0].classes)


Given = TypeVar("Given")
Classify = Callable[[Features, Features], Given]  # from the images to fit on, and those to score


@dataclass(frozen=True)
class Classifiers:
    classes: Sequence[str]
    ks: Sequence[int]
    temperature: float
    balanced: bool

    def scores(self, kind: str, answers: Answers) -> dict[str, Any]:
        figures = scores(kind, answers.guesses.guess, answers.labels, answers.groups, self.classes)
        return figures | {f"{kind}_top5": (answers.guesses.place < 5).double().mean().item()}

    def knn(self, train: Features, val: Features) -> list[Answers]:
        """The answers of kNN at each k. It has no probabilities."""
        count, bank = len(self.classes), normalize(train.values)
        weights = class_weights(train.labels, count) if self.balanced else 1
        is_absent = train.labels.bincount(minlength=count) == 0
        parts: list[list[Guesses]] = [[] for _ in self.ks]
        labels = val.labels
        for chunk in tallies(val.values, bank, train.labels, self.ks, self.temperature, count):
            own, labels = labels.tensor_split([len(chunk[0])])
            unknown = torch.full([len(own)], torch.nan)
            for part, tally in zip(parts, chunk, strict=True):
                tally = (tally * weights).masked_fill(is_absent, -1)
                part.append(Guesses(tally.argmax(dim=1), unknown, unknown, places(tally, own)))
        return [Answers([val.images], Guesses.joined(part), self.classes) for part in parts]

    def fit(self, train: Features) -> Fitted:
        classifier, penalty = fit_logistic(
            train.values,
            train.labels,
            self.classes,
            groups=group_numbers(train.images),
            balanced=self.balanced,
            progress=slow_progress("Fitting the logistic regression"),
        )
        trained_on = TrainedOn(keys_of("digests", [train.images]))
        return Fitted(replace(classifier, trained_on=trained_on), penalty)

    def regression(self, penalty: float) -> Classify[Answers]:
        """A function that fits a regression with this penalty to each set that it is given."""
        progress = slow_progress("Cross-validating")

        def classify(train: Features, val: Features) -> Answers:
            problem = train.values, train.labels, self.classes
            fitted = fit_logistic(*problem, penalty, balanced=self.balanced, progress=progress)
            return self.answers(fitted.classifier, [val])

        return classify

    def answers(self, classifier: Classifier, sides: Sequence[Features]) -> Answers:
        """A classifier's answers. It must know these images' classes, which are matched by name."""
        known = _names_for(classifier, self.classes)
        classes = list(dict.fromkeys([*self.classes, *known]))
        theirs, ours = ({name: n for n, name in enumerate(own)} for own in (known, classes))
        values = torch.cat([side.values for side in sides])
        labels = torch.tensor([theirs.get(name, 0) for name in self.classes], device=values.device)
        guesses = Guesses.of(classifier, values, labels[torch.cat([s.labels for s in sides])])
        guess = torch.tensor([ours[name] for name in known])[guesses.guess]
        return Answers([side.images for side in sides], guesses._replace(guess=guess), classes)


def fold_masks(images: Images, trains: Mask | None = None) -> list[tuple[Mask, Mask]]:
    """Masks of each fold's images to fit on and to score, which share no group.

    An image is not scored if it always `trains`, or if no other fold has its class.
    """
    labels = images.labels.numpy()
    held = (mask.numpy() for mask in folds(images.labels, group_numbers(images), trains))
    masks = ((~own, own & np.isin(labels, labels[~own])) for own in held)
    return [(rest, scored) for rest, scored in masks if scored.any()]


def out_of_fold(
    classify: Classify[Given], train: Features, trains: Mask | None = None
) -> list[Given]:
    """The answers for each fold, from a classifier that has seen only the other folds."""
    return [classify(*map(train.take, masks)) for masks in fold_masks(train.images, trains)]


def known_classes(classifier: Classifier, classes: Sequence[str]) -> Mask:
    """A mask of the data's classes that a classifier has.

    One that shares under half of its own classes, and of the data's, is for another task.
    """
    is_known = np.isin(classes, _names_for(classifier, classes))
    return is_known & (2 * is_known.sum() >= min(len(classes), len(classifier.classes)))


def _names_for(classifier: Classifier, classes: Sequence[str]) -> list[str]:
    """A classifier's classes as the data spells them: ImageNet's folders go by WordNet id."""
    names = list(map(class_name, classifier.classes))
    subset = infer_imagenet_subset({"num_classes": len(names)})
    if not subset or not any(_WORDNET_ID.fullmatch(name) for name in classes):
        return names
    imagenet = ImageNetInfo(subset)
    # Libraries shorten the descriptions, and reword a few.
    pairs = zip(names, imagenet.label_descriptions(), strict=True)
    alike = sum(full.lower().startswith(name.lower().partition(",")[0]) for name, full in pairs)
    return imagenet.label_names() if alike > 0.9 * len(names) else names
