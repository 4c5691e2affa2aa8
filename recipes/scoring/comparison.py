"""Score several models on the same images, none of which any of them was trained on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import or_
from typing import Any

from recipes.data.images import Images
from recipes.data.splits.near_copies import are_among
from recipes.data.splitter import Splitter
from recipes.encoder import Classifier
from recipes.encoder.stored import StoredEncoder
from recipes.inference.extractor import Extractor
from recipes.inference.logistic import Fitted
from recipes.scoring.judges import Answers, Features, Judges, knows_the_classes
from recipes.support.data_options import option
from recipes.support.summary import printable
from toolkit.errors import BadValue


@dataclass
class Scored:
    """One model. Its `answers` are by judge, for those that give probabilities."""

    result: dict[str, Any]
    judges: Judges
    train: Features
    fitted: Fitted | None
    answers: dict[str, Answers]

    @cached_property
    def out_of_fold(self) -> Answers:
        assert self.fitted is not None
        return self.judges.out_of_fold(self.train, self.fitted.penalty)


class Comparison:
    def __init__(
        self,
        splitter: Splitter,
        models: Sequence[StoredEncoder],
        k: int,
        temperature: float,
        balanced: bool,
    ) -> None:
        self._near_copies, self._where = splitter.options.near_copies, splitter.where
        self._trained_on = reduce(or_, (model.trained_on for model in models))
        self.splits = splitter.split(self._trained_on)
        classes, labelled = self.splits.classes, self.splits.changed(Images.labelled)
        self.train, self.val = labelled.train, labelled.val
        self.judges = Judges(classes, k, temperature, balanced)
        heads = [model.classifier for model in models] if classes else []
        self._heads = [head for head in heads if head and knows_the_classes(head, classes)]
        # What only a classifier was trained on may still score kNN and a new regression.
        everything = reduce(or_, (head.trained_on for head in self._heads), self._trained_on)
        self._unseen = splitter.split(everything).unseen if self._heads else self.splits.unseen
        if not (self.train and (self.val or (self._heads and len(self._unseen)))):
            raise self._nothing_to_score()

    def _nothing_to_score(self) -> BadValue:
        way_out = f"Give other images to score as {option('val_root')}"
        if not self.splits.classes:
            way_out = f"Give class folders, or a CSV as {option('labels')}"
        return BadValue(
            f"evaluate needs labelled images to fit and others to score, and {self._where} has "
            f"{self.splits}. {way_out}"
        )

    def check_can_save(self, models: int) -> None:
        if not self.val:
            raise self._nothing_to_score()
        if models > 1 and self.splits.val_is_test:
            assert self.train.sketches is not None
            seen = are_among(self.train.sketches, self._trained_on.sketches, self._near_copies)
            if seen.any() or self._trained_on.unlisted:
                raise BadValue(
                    "test images may not choose the model to save, and the training images would "
                    f"favour one that was trained on them: give one model, or {option('val_root')}"
                )

    def score(self, name: str, extractor: Extractor) -> Scored:
        judges, head = self.judges, extractor.encoder.classifier
        sides = [train := Features.of(extractor, self.train, "training")]
        result: dict[str, Any] = {"model": name, "image_size": extractor.encoder.image_size}
        counts = train.labels.bincount(minlength=len(judges.classes)).tolist()
        result |= {"training_images": sum(counts), "validation_images": 0}
        result["training_counts"] = dict(zip(judges.classes, counts, strict=True))
        fitted, answers = None, {}
        if self.val:
            sides.append(val := Features.of(extractor, self.val, "validation"))
            fitted = judges.fit(train)
            result |= {"validation_images": len(val.images), "linear_penalty": fitted.penalty}
            result |= judges.knn_scores(train, val)
            answers["linear"] = judges.answers(fitted.classifier, [val])
        if head and any(head is one for one in self._heads):
            answers |= self._as_it_stands(name, head, sides)
        for judge, own in answers.items():
            result |= judges.scores(judge, own)
        return Scored(result, judges, train, fitted, answers)

    def _as_it_stands(
        self, name: str, head: Classifier, sides: Sequence[Features]
    ) -> dict[str, Answers]:
        unseen = [side.among(self._unseen) for side in sides]
        if any(side.images for side in unseen):
            return {"classifier": self.judges.answers(head, unseen)}
        print(
            f"The classifier of {printable(name)} is not scored, as any of these images may have "
            f"trained a classifier here. Give others as {option('val_root')}."
        )
        return {}

    def merit(self, scored: Scored) -> float:
        """By which the model to save is chosen. Test images have no say."""
        key = "linear_balanced" if self.judges.balanced else "linear_top1"
        if not self.splits.val_is_test:
            return scored.result[key]
        if not any(scored.out_of_fold.sets):
            raise BadValue(
                "test images may not choose the model to save, and the training images are too few "
                "to cross-validate: give one model"
            )
        return self.judges.scores("linear", scored.out_of_fold)[key]
