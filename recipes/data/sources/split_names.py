"""The words that name a split, in a folder's name, a shard's, a column's or a cell."""

import re

TRAIN = "train"
VALIDATION = ("val", "valid", "validation", "dev", "eval", "evaluation", "test")  # the first wins
GIVEN = "given"  # a split that validates even without labels, so that nothing is held out
SPLITS = {name: name for name in (TRAIN, *VALIDATION)} | {"training": TRAIN, "testing": "test"}


def split_named(text: object) -> str | None:
    return SPLITS.get(str(text).strip().lower())


def splits_in(name: str) -> set[str]:
    """The splits among a name's words, as in `train-0001`, `seg_test` or `isValid`."""
    return set(filter(None, map(split_named, re.findall("[A-Z]?[a-z]+|[A-Z]+", name))))
