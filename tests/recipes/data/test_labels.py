"""The same labelled images have the same labels, classes and splits, whatever their source."""

import csv
import json
import tempfile
from contextlib import chdir
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, Subset
from torchvision.datasets import ImageFolder

from recipes.data import ImageData
from tests.images import splits_of, write_classes
from tests.modules import trainer
from tests.recipes.data.test_exports import png, write_tar
from tests.recipes.method_cases import build

# As people write them, and the class that each is.
CLASSES = {"cat": "cat", "golden  retriever": "golden retriever", "cafe\u0301": "café", "1.0": "1"}
CLASSES |= {"2": "2", "10": "10", "007": "007", "-1": "-1", 'a, "b"': 'a, "b"', "True": "True"}


@st.composite
def labelled_images(draw):
    """Rows of a path, a value for its pixels, a label and a split."""
    classes = draw(st.lists(st.sampled_from(list(CLASSES)), min_size=2, max_size=5, unique=True))
    val = draw(st.sampled_from([None, "val", "dev", "testing"]))
    rows = [(label, "train") for label in classes for _ in range(draw(st.integers(2, 6)))]
    rows += [(None, "train")] * draw(st.integers(0, 2))
    rows += [(label, val) for label in classes[: draw(st.integers(1, 2))] if val]
    return [
        (str(Path(side if val else "", label or "", f"{value}.png")), value, label, val and side)
        for value, (label, side) in enumerate(draw(st.permutations(rows)))
    ]


def as_every_source(rows, hugging_face):
    for path, value, _, _ in rows:
        Path("d", path).parent.mkdir(parents=True, exist_ok=True)
        Path("d", path).write_bytes(png(value))
    dicts = [{"image": path, "label": label, "part": side} for path, _, label, side in rows]
    with Path("d/t.csv").open("w", newline="", encoding="utf-8") as file:
        (table := csv.DictWriter(file, dicts[0])).writeheader()
        table.writerows(dicts)
    Path("d/t.jsonl").write_text("\n".join(map(json.dumps, dicts)))
    inside = [
        row | {"image": {"bytes": Path("d", row["image"]).read_bytes(), "path": row["image"]}}
        for row in dicts
    ]
    arrow = hugging_face.Dataset.from_list(inside)
    for number in range(2):
        arrow.shard(2, number).to_parquet(f"parquet/{number}.parquet")
    Path("tar").mkdir()
    for side in {side for *_, side in rows}:
        members = {}
        for path, value, label, _ in (row for row in rows if row[3] == side):
            members[path] = png(value)
            members |= {f"{path[:-4]}.cls": label.encode()} if label else {}
        write_tar(f"tar/{side or 'all'}-000.tar", members)
    items = [row | {"image": Path("d", row["image"])} for row in dicts]
    return [Path(name) for name in ("d", "d/t.csv", "d/t.jsonl", "tar", "parquet")] + [arrow, items]


def outcome(root):
    splits = splits_of(root, negative_labels="classes", holdout=0.3)
    images = {
        int(side.picture(index).values[0, 0, 0]): ([*splits.classes, None][label], name)
        for name, side in (("train", splits.train), ("val", splits.val))
        for index, label in enumerate(side.labels)
    }
    return splits.classes, images


@settings(max_examples=40)
@given(rows=labelled_images())
def test_every_source_gives_the_same(rows, hugging_face):
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        (classes, images), *others = map(outcome, as_every_source(rows, hugging_face))
    for other in others:
        assert other == (classes, images)
    for _, value, label, side in rows:
        assert images[value][0] == CLASSES.get(label)
        assert side is None or images[value][1] == ("train" if side == "train" else "val")


def classes_of(root, **settings):
    (data := ImageData(root, root, 16, batch_size=1, **settings)).setup("fit")
    return [[*data.splits.classes, None][label] for label in data.splits.train.labels]


def test_parts_of_a_dataset_keep_its_class_names():
    colours, pets = (
        ImageFolder(write_classes(*one)) for one in (("a", 1), ("b", 1, ["cat", "red"]))
    )
    assert classes_of(Subset(Subset(colours, [2, 1, 0]), [0, 2])) == ["red", "blue"]
    assert classes_of(ConcatDataset([colours, pets])) == ["blue", "green", "red", "cat", "red"]


def test_a_negative_label_is_no_class_of_a_list_and_otherwise_in_doubt():
    class Listed(list):
        classes = ["z", "crane", "crane"]

    items = [(png(0), label) for label in (0, 1, 2, -1)]
    assert classes_of(Listed(items)) == ["z", "crane", "crane (2)", None]
    with pytest.raises(ValueError, match="negative_labels"):
        classes_of(items)
    assert classes_of(items, negative_labels="unlabelled") == ["0", "1", "2", None]


@pytest.mark.parametrize("stored", [["10", "2", "3.0"], ["0", "1", "2"]], ids=["folder", "Subset"])
def test_a_stored_run_keeps_the_order_and_the_spelling_of_its_classes(stored):
    root = write_classes("d", 4, stored if "10" in stored else "abc")
    root = root if "10" in stored else Subset(ImageFolder(root), range(12))
    (first := trainer(max_epochs=1)).fit(build("SimCLR"), ImageData(root, None, 16, batch_size=4))
    first.save_checkpoint("a.ckpt")
    checkpoint = torch.load("a.ckpt", weights_only=True)
    checkpoint["encoder"]["classes"] = stored
    torch.save(checkpoint, "a.ckpt")
    data = ImageData(root, None, 16, batch_size=4)
    trainer(max_epochs=2).fit(model := build("SimCLR"), data, ckpt_path="a.ckpt")
    assert model.classes == stored and data.splits.val.labels.tolist() == [0, 1, 2]
