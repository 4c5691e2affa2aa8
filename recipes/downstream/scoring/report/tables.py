"""The report's tables. A row's fields are its CSV's columns, but for the image that it shows."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from recipes.data.images import NO_GROUP, Images
from recipes.data.splits.sides import Splits
from recipes.downstream.scoring.classifiers import Answers
from recipes.features.scores import interval

THRESHOLDS = [*(percent / 100 for percent in range(100)), 0.995, 0.999]
Image = tuple[Images, int]


class ClassRow(NamedTuple):
    label: str
    training_images: int
    scored_images: int
    predicted_images: int
    precision: float | None
    recall: float | None
    most_often_taken_for: str


class Confusion(NamedTuple):
    label: str
    predicted: str
    images: int


class Mistake(NamedTuple):
    path: str
    label: str
    predicted: str
    probability: float
    probability_of_label: float
    image: Image


class Coverage(NamedTuple):
    threshold: float
    images: int
    coverage: float
    accuracy: float
    interval_low: float
    interval_high: float


class Copy(NamedTuple):
    set: int
    path: str
    label: str
    split: str
    image: Image


def confusions(answers: Answers) -> list[Confusion]:
    """The cells of the matrix that are not empty, the fullest first."""
    pairs = Counter(zip(answers.labels.tolist(), answers.guesses.guess.tolist(), strict=True))
    names = answers.classes
    return [Confusion(names[own], names[guess], n) for (own, guess), n in pairs.most_common()]


def class_rows(cells: list[Confusion], training: Mapping[str, int]) -> list[ClassRow]:
    scored, predicted, right = Counter[str](), Counter[str](), Counter[str]()
    taken_for: dict[str, str] = {}
    for label, guess, count in cells:
        scored[label] += count
        predicted[guess] += count
        if label == guess:
            right[label] = count
        else:
            taken_for.setdefault(label, guess)
    return [
        ClassRow(
            name,
            count,
            scored[name],
            predicted[name],
            right[name] / predicted[name] if predicted[name] else None,
            right[name] / scored[name] if scored[name] else None,
            taken_for.get(name, ""),
        )
        for name, count in training.items()
    ]


def mistakes(answers: Answers) -> list[Mistake]:
    images = [(one, index) for one in answers.sets for index in range(len(one))]
    guesses = answers.guesses
    tensors = answers.labels, guesses.guess, guesses.probability, guesses.of_label
    columns = (values.tolist() for values in tensors)
    names = answers.classes
    return [
        Mistake(one.name(index), names[label], names[guess], probability, of_label, (one, index))
        for (one, index), label, guess, probability, of_label in zip(images, *columns, strict=True)
        if guess != label
    ]


def coverages(answers: Answers) -> list[Coverage]:
    """The coverage and accuracy of the answers with at least each probability."""
    probabilities, groups = answers.guesses.probability.numpy(), answers.groups
    is_right, rows = (answers.guesses.guess == answers.labels).numpy(), []
    for threshold in THRESHOLDS:
        if count := int((taken := probabilities >= threshold).sum()):
            accuracy = int(is_right[taken].sum()) / count
            bounds = interval(accuracy, groups[taken])
            rows.append(Coverage(threshold, count, count / len(taken), accuracy, *bounds))
    return rows


def copy_sets(splits: Splits) -> list[list[Copy]]:
    """The sets of copies: first those on both sides, then with mixed labels, then the largest."""
    sides = {"training": splits.train}
    if splits.whole_val:
        sides["test" if splits.val_is_test else "validation"] = splits.whole_val
    sets = defaultdict(list)
    for side, images in sides.items():
        assert images.copies is not None
        for index in np.flatnonzero(images.copies != NO_GROUP).tolist():
            name, label = images.name(index), splits.classes[int(images.labels[index])]
            sets[images.copies[index]].append(Copy(0, name, label, side, (images, index)))

    def urgency(copies: list[Copy]) -> tuple[int, ...]:
        return len({one.split for one in copies}), len({one.label for one in copies}), len(copies)

    in_order = enumerate(sorted(sets.values(), key=urgency, reverse=True), start=1)
    return [[one._replace(set=number) for one in copies] for number, copies in in_order]
