"""Score several models on the same images, none of which any of them was trained on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import or_
from typing import Any

import numpy as np

from recipes.data.images import Images, Indices, some_of
from recipes.data.splits.groups import group_numbers, have_digests, keys_of, with_their_groups
from recipes.data.splitter import Splitter
from recipes.distributed import Ranks
from recipes.downstream.scoring.classifiers import (
    Answers,
    Classifiers,
    Features,
    fold_masks,
    known_classes,
    out_of_fold,
)
from recipes.downstream.scoring.table import knn_kinds
from recipes.encoder import Classifier, Encoder
from recipes.encoder.stored import StoredEncoder
from recipes.features.extractor import Extractor
from recipes.features.logistic import Fitted
from recipes.support.data_options import option
from recipes.support.summary import counted, printable
from recipes.support.trained_on import TrainedOn
from toolkit.errors import BadValue

Result = dict[str, Any]


@dataclass
class Scored:
    """The figures of one model, and the `answers` of each of its classifiers."""

    result: Result
    classifiers: Classifiers
    train: Features
    fitted: Fitted | None
    answers: dict[str, Answers]

    @cached_property
    def training_folds(self) -> list[Answers]:
        """The regression's answers for the training images, unless those are what was scored."""
        if not self.fitted or self.result["folds"]:
            return []
        return out_of_fold(self.classifiers.regression(self.fitted.penalty), self.train)


class Comparison:
    """Scores on the given split, on a hold-out, or else on every label out of fold."""

    def __init__(
        self,
        splitter: Splitter,
        models: Sequence[StoredEncoder | Encoder],
        ks: Sequence[int],
        temperature: float,
        balanced: bool,
        ranks: Ranks = None,
    ) -> None:
        self._splitter = splitter
        self._trained_on = reduce(or_, (model.trained_on for model in models))
        self.splits = splits = splitter.for_evaluation(self._trained_on, ranks)
        labelled = splits.changed(Images.labelled)
        self.train, self.val = labelled.train, labelled.val
        self.classifiers = Classifiers(splits.classes, ks, temperature, balanced)
        self._scored = self.val  # by kNN and the regression
        if splits.unsplit and not splitter.options.holdout:
            self._plan_folds()
        heads = [model.classifier for model in models if model.classifier]
        heads = [head for head in heads if known_classes(head, splits.classes).any()]
        # What only a classifier was trained on may still score kNN and a new regression.
        self._learnt = reduce(or_, (head.trained_on for head in heads), self._trained_on)
        if not (self.train and (self._scored or heads)):
            raise self._nothing_to_score()

    def _plan_folds(self) -> None:
        is_seen = have_digests(self._trained_on.digests, self.train)
        masks = [scored for _, scored in fold_masks(self.train, is_seen)]
        note = self._splitter.why_none_is_held_out(self.train, is_seen)
        if masks:
            self._scored = self.train.take(np.flatnonzero(np.any(masks, axis=0)))
            note = f"{len(self._scored):,} are scored out of fold"
            if is_seen.any():
                note += f", but none of the {is_seen.sum():,} that the model was trained on"
        self.splits = self.splits.noting(note)

    def class_counts(self) -> dict[str, tuple[int, int]]:
        return replace(self.splits, val=self._scored).class_counts()

    def _given_away(self, trained_on: TrainedOn, near_copies: bool) -> Indices:
        """Digests of the images that share a group with one that trained, now or earlier."""
        sides = self.splits.sides
        digests = keys_of("digests", sides)
        trained = np.isin(digests, trained_on.digests)
        trained[: len(sides[0])] |= not self.splits.unsplit
        return digests[with_their_groups(trained, group_numbers(*sides, near_copies=near_copies))]

    def _nothing_to_score(self) -> BadValue:
        way_out = f"Give other images to score as {option('val_root')}"
        if not self.splits.classes:
            way_out = f"Give class folders, or a CSV as {option('labels')}"
        found = printable(f"{self._splitter.where} has {self.splits}")
        return BadValue(
            f"evaluate needs labelled images to fit and others to score, and {found}. {way_out}"
        )

    def check_can_save(self, models: int) -> None:
        if not self._scored:
            raise self._nothing_to_score()
        is_seen = have_digests(self._trained_on.digests, self.train)
        if models > 1 and self.splits.val_is_test and is_seen.any():
            raise BadValue(
                "the test set never selects the model to save, and the training images would "
                f"favour one that was trained on them: give one model, or {option('val_root')}"
            )

    def features(self, extractor: Extractor) -> list[Features]:
        """The features of the training images, and of any validation images."""
        train = Features.of(extractor, self.train, "training")
        return [train, Features.of(extractor, self.val, "validation")] if self.val else [train]

    def score(self, name: str, encoder: Encoder, sides: Sequence[Features]) -> Scored:
        classifiers, head, train = self.classifiers, encoder.classifier, sides[0]
        counts = train.labels.bincount(minlength=len(classifiers.classes)).tolist()
        result: Result = {
            "model": name,
            "network": encoder.network,
            "image_size": encoder.image_size,
        }
        result["trained_on_known_images"] = encoder.is_ours and encoder.trained_on.is_complete
        result |= {"training_images": sum(counts), "validation_images": 0, "folds": 0}
        result["training_counts"] = dict(zip(classifiers.classes, counts, strict=True))
        answers = self._own_answers(head, sides, result) if head else {}
        fitted = classifiers.fit(train) if self._scored else None
        if fitted:
            result |= {"k": list(classifiers.ks), "linear_penalty": fitted.penalty}
            new, result["folds"] = self._new_answers(fitted, sides)
            result["validation_images"] = len(new["linear"].labels)
            images = counted(len(train.images), "training image")
            source = "the other folds" if result["folds"] else images
            result |= {f"{kind}_fitted_on": source for kind in new}
            answers |= new
        if not answers:
            raise self._nothing_to_score()
        for kind, own in answers.items():
            result |= classifiers.scores(kind, own) | self._distinct_scores(kind, own)
        return Scored(result, classifiers, train, fitted, answers)

    def _new_answers(
        self, fitted: Fitted, sides: Sequence[Features]
    ) -> tuple[dict[str, Answers], int]:
        """The answers of kNN and of the regression, and the number of folds if there are any."""
        classifiers, train = self.classifiers, sides[0]
        if self.val:
            by_k, folds = classifiers.knn(*sides), []
            linear = classifiers.answers(fitted.classifier, sides[1:])
        else:
            is_seen = have_digests(self._trained_on.digests, train.images)
            if not (folds := out_of_fold(classifiers.knn, train, is_seen)):
                raise self._nothing_to_score()
            by_k = [Answers.joined(parts) for parts in zip(*folds, strict=True)]
            regression = classifiers.regression(fitted.penalty)
            linear = Answers.joined(out_of_fold(regression, train, is_seen))
        answers = {"knn": by_k[0]} | dict(zip(knn_kinds(classifiers.ks), by_k, strict=True))
        return answers | {"linear": linear}, len(folds)

    def _own_answers(
        self, head: Classifier, sides: Sequence[Features], result: Result
    ) -> dict[str, Answers]:
        """The answers of a model's own classifier, for the images of its classes that are new."""
        classes = np.array(self.classifiers.classes)
        if not (is_known := known_classes(head, self.classifiers.classes)).any():
            return {}  # it is for another task
        trained = self._given_away(self._learnt, near_copies=False)
        new = [side.take(~have_digests(trained, side.images)) for side in sides]
        labels = np.concatenate([side.images.labels for side in new])
        names, counts = np.unique(classes[labels[~is_known[labels]]], return_counts=True)
        whose = f"The classifier of {printable(result['model'])}"
        if len(names):
            lacking = counted(counts.sum(), "image")
            print(f"{whose} lacks {some_of(names.tolist())}: {lacking} not scored.")
        if not is_known[labels].any():
            print(
                f"{whose} is not scored, as no image of its classes is new to the classifiers "
                f"here. Give others as {option('val_root')}."
            )
            return {}
        listed = counted(len(head.trained_on.digests), "earlier image")
        result["classifier_fitted_on"] = listed if head.trained_on.is_complete else "unknown images"
        result["classifier_lacks"] = dict(zip(names.tolist(), counts.tolist(), strict=True))
        known = [side.take(is_known[side.images.labels.numpy()]) for side in new]
        return {"classifier": self.classifiers.answers(head, known)}

    def _distinct_scores(self, kind: str, answers: Answers) -> Result:
        """The figures without the near-copies of any image that trained."""
        if not self._splitter.options.near_copies:
            return {}
        trained_on = self._learnt if kind == "classifier" else self._trained_on
        alike = self._given_away(trained_on, near_copies=True)
        is_right = (answers.guesses.guess == answers.labels).numpy()
        is_right = is_right[~have_digests(alike, *answers.sets)]
        top1 = float(is_right.mean()) if len(is_right) else None
        return {f"{kind}_distinct_top1": top1, f"{kind}_distinct_images": len(is_right)}

    def merit(self, scored: Scored) -> float:
        """The score that chooses the model to save. The test set is never used for it."""
        key = "linear_balanced" if self.classifiers.balanced else "linear_top1"
        if not self.splits.val_is_test:
            return scored.result[key]
        if not scored.training_folds:
            raise BadValue(
                "the test set never selects the model to save, and the training images are too few "
                "to cross-validate: give one model"
            )
        return self.classifiers.scores("linear", Answers.joined(scored.training_folds))[key]
