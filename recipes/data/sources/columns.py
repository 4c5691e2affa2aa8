"""Find the columns of labels, splits and groups, in a table, a shard or a Dataset's dicts."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from recipes.data.cache import key_of
from recipes.data.images import NO_GROUP, UNLABELLED, Indices, some_of
from recipes.data.sources.labels import (
    ClassList,
    Labels,
    class_name,
    from_names,
    from_values,
    in_order,
    plain_label,
)
from recipes.data.sources.split_names import SPLITS, TRAIN, split_named, splits_in
from recipes.support.data_options import NO_COLUMN, DataOptions, option
from toolkit.errors import BadValue

IMAGE_NAMES = ["image", "img", "path", "file", "filename", "filepath", "fname", "pixelvalues", "x"]
IMAGE_NAMES += ["imagepath", "imagename", "imagefile", "imageid", "idcode", "id", "name"]
LABEL_NAMES = ["label", "labels", "class", "cls", "classname", "classid", "labelname", "target"]
LABEL_NAMES += ["category", "species", "breed", "diagnosis", "choice", "y"]
_SPLIT_NAMES = ("split", "partition", "set", "subset")
_NOT_LABELS = re.compile("|".join([*IMAGE_NAMES[:-1], "index", r"unnamed\d*"]))
FEW_VALUES = 16  # a column with more, and no usual name, holds neither splits nor one-hot labels
_FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


@dataclass
class Columns:
    """A table's columns but for the images. One with `class_lists` holds names from them."""

    values: dict[Any, Sequence[Any]]
    count: int
    class_lists: dict[Any, list[ClassList]] = field(default_factory=dict)


class Meaning(NamedTuple):
    labels: Labels
    splits: Sequence[str | None] | None  # each row's, where a column gives one
    label_column: Any
    note: str
    groups: Indices | None


def interpret(
    columns: Columns, options: DataOptions, where: object, is_label_table: bool = False
) -> Meaning:
    """Find the labels, splits and groups. A label table's labels may be in any column."""
    values, split = columns.values, None
    group = group_column(list(values), options, where)
    if options.named_split_column:
        split = named_column(list(values), options.named_split_column, "split_column", where)
    others = [name for name in values if name not in (split, group)]
    rest = [name for name in others if not _NOT_LABELS.fullmatch(plain_name(name))]
    wants_labels = options.labelled is not False
    one_hot = _one_hot(values, rest) if wants_labels and not options.label_column else None
    label = None if one_hot else label_column(others, options, where)
    needs_label = is_label_table and wants_labels and label is None and not one_hot
    if needs_label and len(rest) == 1 and not _names_splits(rest[0], values[rest[0]]):
        label = rest[0]  # whatever its name, as no other column could hold them
    if options.split_column is None:
        candidates = [name for name in others if name != label and name not in (one_hot or ())]
        split = _split_column({name: values[name] for name in candidates}, where)
    rest = [name for name in rest if name != split and not _names_splits(name, values[name])]
    if needs_label and label is None and rest:
        if len(rest) > 1:
            raise _unclear_labels(rest, where, _why_not_one_hot({n: values[n] for n in rest}))
        label = rest[0]
    note = "" if split is None else f"; splits from the column {split}"
    if one_hot:
        labels, note = _from_one_hot(one_hot), f"; labels from one-hot columns{note}"
    elif label is None:
        labels = Labels(np.full(columns.count, UNLABELLED), [])
        if rest and options.labelled is None:
            note += f"; {option('label_column')} could be one of {some_of(rest)}"
    else:
        lists, note = columns.class_lists.get(label), f"; labels from the column {label}{note}"
        labels = (
            from_names(values[label], lists)
            if lists
            else from_values(values[label], options, where)
        )
    splits = None if split is None else _splits(split, values[split], where)
    groups = None if group is None else _group_keys(values[group], where)
    return Meaning(labels, splits, label, note, groups)


def group_column(columns: Sequence[Any], options: DataOptions, where: object) -> Any:
    """The column that the user has named for groups, or None."""
    name = options.group_column
    return None if name is None else named_column(columns, name, "group_column", where)


def _group_keys(cells: Sequence[Any], where: object) -> Indices:
    """Hash the groups' names, ignoring case and leading zeros, so that keys hold across tables."""
    keys = []
    for cell in cells:
        name = plain_label(cell, where)
        keys.append(NO_GROUP if name is None else key_of([str(name).casefold().lstrip("0")]))
    return np.array(keys, np.uint64).view(np.int64)


def plain_name(name: object) -> str:
    """Simplify a column's name, so that `Image ID` and `image_id` are the same."""
    return re.sub(r"[\W_]", "", str(name)).casefold()


def has_usual_name(name: object, options: DataOptions) -> bool:
    """Whether a column has a usual name for labels or splits, or one that an option gives."""
    named = options.label_column, options.split_column, options.group_column
    given = map(plain_name, filter(None, named))
    return plain_name(name) in (*LABEL_NAMES, *_SPLIT_NAMES, *given)


def may_hold_splits(name: object, some_values: Sequence[Any], options: DataOptions) -> bool:
    if plain_name(name) in (*_SPLIT_NAMES, plain_name(options.split_column)):
        return True
    are_flags = _asks_for_a_split(name) and _flags(some_values)
    return bool(are_flags) or any(isinstance(v, str) and split_named(v) for v in some_values)


def usual_image_column(columns: Sequence[Any]) -> Any:
    """The column whose name comes first among the usual ones for images."""
    names = list(map(plain_name, columns))
    return next((columns[names.index(name)] for name in IMAGE_NAMES if name in names), None)


def image_column(
    columns: Sequence[Any], options: DataOptions, where: object, typed: Sequence[Any] = ()
) -> Any:
    """The images' column: the user's, or one `typed` as images, or one with a usual name."""
    if options.image_column is not None:
        return named_column(columns, options.image_column, "image_column", where)
    if len(typed) == 1:
        return typed[0]
    if (usual := usual_image_column(typed or columns)) is None:
        raise unclear_images(typed or columns, where)
    return usual


def named_column(columns: Sequence[Any], name: str, setting: str, where: object) -> Any:
    matches = [c for c in columns if c == name] or [
        c for c in columns if plain_name(c) == plain_name(name)
    ]
    if len(matches) != 1:
        known = some_of(columns, shown=20)
        raise BadValue(f"{option(setting)} is {name}, but the columns of {where} are {known}")
    return matches[0]


def unclear_images(columns: Sequence[Any], where: object) -> BadValue:
    return BadValue(
        f"cannot tell which column of {where} holds the images: set {option('image_column')} "
        f"to one of {some_of(columns, shown=20)}"
    )


def label_column(columns: Sequence[Any], options: DataOptions, where: object) -> Any:
    """The labels' column: the user's, or one with a usual name. None if there is neither."""
    if options.labelled is False:
        return None
    if options.label_column is not None:
        return named_column(columns, options.label_column, "label_column", where)
    usual = [column for column in columns if plain_name(column) in LABEL_NAMES]
    usual = [column for column in usual if plain_name(column) == "label"] or usual
    # Label Studio's name for them counts only where there is no other.
    usual = [column for column in usual if plain_name(column) != "choice"] or usual
    if len(usual) > 1:
        raise _unclear_labels(usual, where)
    return usual[0] if usual else None


def _unclear_labels(columns: Sequence[Any], where: object, why: str = "") -> BadValue:
    return BadValue(
        f"cannot tell which column of {where} holds the labels{why}: set {option('label_column')} "
        f"to one of {some_of(columns, shown=20)}, or {option('labelled')} to false"
    )


def _few(values: Iterable[Any]) -> set[Any]:
    """The distinct values that are not blank, unless they are many."""
    try:
        distinct = set(values)
    except TypeError:
        return set()
    return set() if len(distinct) > FEW_VALUES else set(filter(_is_filled, distinct))


def _is_filled(value: Any) -> bool:
    return value is not None and bool(str(value).strip())


def _flags(values: Sequence[Any]) -> dict[Any, bool] | None:
    """Map each value to yes or no, or return None if any says something else."""
    words = {value: class_name(value).lower() for value in _few(values)}
    if not words or not _FLAGS.keys() >= set(words.values()):
        return None
    return {value: _FLAGS[word] for value, word in words.items()}


def _one_hot(values: Mapping[Any, Sequence[Any]], names: list[Any]) -> dict[Any, Any] | None:
    """The rows of each class, if these columns mark exactly one class in every row."""
    marked = {}
    for name in names:
        if flags := _flags(values[name]):
            marked[name] = np.fromiter(map(flags.get, values[name]), bool)
        elif not _names_splits(name, values[name]):
            return None
    return marked if len(marked) > 1 and np.all(sum(marked.values()) == 1) else None


def _why_not_one_hot(values: Mapping[Any, Sequence[Any]]) -> str:
    others = [name for name, cells in values.items() if not _flags(cells)]
    if len(values) - len(others) < 2:
        return ""
    why = f"{others[0]} holds more than 0 and 1" if others else "a row has several 1s, or none"
    return f" (they are not one-hot, as {why})"


def _from_one_hot(marked: Mapping[Any, Any]) -> Labels:
    # Roboflow has a column for the images without a class.
    rows = {class_name(name): own for name, own in marked.items() if name != "Unlabeled"}
    classes, places = in_order(rows), np.full(len(next(iter(rows.values()))), UNLABELLED)
    for place, name in enumerate(classes):
        places[rows[name]] = place
    return Labels(places, classes, are_declared=True)


def _asks_for_a_split(name: object) -> bool:
    """Whether a column's whole name is such as `test` or `is_valid`."""
    return plain_name(name).removeprefix("is") in SPLITS


def _names_splits(name: object, values: Sequence[Any]) -> bool:
    splits = set(filter(None, map(split_named, _few(values))))
    return bool(splits) if plain_name(name) in _SPLIT_NAMES else TRAIN in splits and len(splits) > 1


def _split_column(values: Mapping[Any, Sequence[Any]], where: object) -> Any:
    """The column whose cells name splits. One that only may do so is an error."""
    clear = [name for name, cells in values.items() if _names_splits(name, cells)]
    if len(clear) == 1:
        return clear[0]
    unclear = clear or [
        name
        for name, cells in values.items()
        if (_asks_for_a_split(name) and _flags(cells))
        or (plain_name(name) in _SPLIT_NAMES[:2] and len(_few(cells)) > 1)
    ]
    if unclear:
        raise BadValue(
            f"{where} may give its splits in the column {' or '.join(map(str, unclear))}: set "
            f"{option('split_column')} to the one that does, or to {NO_COLUMN}"
        )
    return None


def _splits(name: Any, values: Sequence[Any], where: object) -> list[str | None]:
    """The split of each row, from a column of names or one such as `is_valid` with yes or no."""
    table: dict[Any, str | None]
    if len(own := splits_in(str(name))) == 1 and (flags := _flags(values)):
        (split,) = own
        other = "test" if split == TRAIN else TRAIN
        table = {value: split if is_set else other for value, is_set in flags.items()}
    else:
        table = {value: split_named(value) for value in set(values) if _is_filled(value)}
    if unknown := sorted(str(value)[:40] for value, split in table.items() if split is None):
        raise BadValue(
            f"the column {name} of {where} has the split {some_of(unknown)}: write one of "
            f"{', '.join(SPLITS)}, or set {option('split_column')} to another column or {NO_COLUMN}"
        )
    return list(map(table.get, values))
