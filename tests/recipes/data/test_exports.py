"""The exports of labelling tools and of Hugging Face, as they come."""

import csv
import io
import json
import os
import tarfile
import time
import zipfile
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image

from recipes.data import ImageData
from recipes.data.sources import every_image
from recipes.support.data_options import DataOptions
from tests.images import DAMAGE, names, packs, write_classes, write_image

pytestmark = pytest.mark.usefixtures("hugging_face")
# Uploaded in this order, so a task's id is another image's name.
LABELS = {
    "1": "cat",
    "10": "dog",
    "11": "dog",
    "2": "cat",
    "3": "dog",
    "my pet (4)": "cat",
    "5": "",
}


def ready(root, **settings):
    (data := ImageData(root, image_size=16, batch_size=1, num_workers=0, **settings)).setup("fit")
    return data


def labels_of(images, classes):
    pairs = zip(names(images), images.labels, strict=True)
    return {Path(name).stem: [*classes, ""][label] for name, label in pairs}


def all_labels(data):
    train, val, classes = data.splits.train, data.splits.val, data.splits.classes
    return labels_of(train, classes) | labels_of(val, classes)


def write_csv(path, rows):
    with Path(path).open("w", newline="") as file:
        (table := csv.DictWriter(file, rows[0])).writeheader()
        table.writerows(rows)


def tasks(address):
    for name in LABELS:
        write_image(f"photos/{name}.png")
    return [
        {"annotation_id": n, "annotator": 1, "choice": label, "id": n, "image": address(n, name)}
        | {"lead_time": n / 3}
        for n, (name, label) in enumerate(LABELS.items(), 1)
    ]


def uploaded(number, name):
    return f"/data/upload/3/{7919 * number:08x}-{name.replace(' (4)', '_4').replace(' ', '_')}.png"


def local(number, name):
    return f"/data/local-files/?d={quote(f'pets/{name}.png')}"


@pytest.mark.parametrize("address", [uploaded, local])
@pytest.mark.parametrize("form", ["CSV", "JSON-MIN", "JSON"])
def test_label_studio(form, address):
    rows, path = tasks(address), Path("export.csv" if form == "CSV" else "export.json")
    if form == "JSON":
        for row in rows:
            value = {
                "from_name": "animal",
                "type": "choices",
                "value": {"choices": [row["choice"]]},
            }
            row |= {"data": {"image": row["image"]}, "annotations": [{"result": [value]}]}
        rows[-1]["annotations"] = []
    write_csv(path, rows) if form == "CSV" else path.write_text(json.dumps(rows, indent=1))
    assert all_labels(ready("photos", labels=str(path))) == LABELS


def test_label_studio_with_several_choices():
    rows = tasks(uploaded)
    rows[0]["choice"] = json.dumps({"choices": ["cat", "dog"]})
    write_csv("export.csv", rows)
    with pytest.raises(ValueError, match="several tags"):
        ready("photos", labels="export.csv")


def write_roboflow(split, rows):
    for name in rows:
        write_image(f"export/{split}/{name}.jpg")
    lines = [f"{name}.jpg, {cells}" for name, cells in rows.items()]
    text = "\n".join(["filename, Unlabeled, train, target", *lines])
    Path(f"export/{split}/_classes.csv").write_text(text)


def test_roboflow():
    write_roboflow("train", {"a": "0, 1, 0", "b": "0, 0, 1", "c": "1, 0, 0", "d": "0, 1, 0"})
    write_roboflow("valid", {"e": "0, 0, 1"})
    write_roboflow("test", {"f": "0, 1, 0"})
    expected = {"a": "train", "b": "target", "c": "", "d": "train"}
    assert all_labels(ready("export/train/_classes.csv")) == expected
    data = ready("export")
    assert all_labels(data) == expected | {"e": "target"} and len(data.splits.val) == 1
    assert labels_of(data.test_images, data.splits.classes) == {"f": "train"}
    assert not ready("export", labelled=False).splits.classes


@pytest.mark.parametrize("root", ["d", "d/_classes.csv"])
def test_columns_that_mark_several_classes_are_an_error(root):
    for name in "ab":
        write_image(f"d/{name}.jpg")
    Path("d/_classes.csv").write_text("filename, ripe, bruised\na.jpg, 1, 1\nb.jpg, 0, 1")
    with pytest.raises(ValueError, match=r"not one-hot.*label_column to one of ripe, bruised"):
        ready(root)
    assert ready(root, label_column="ripe").splits.classes == ["0", "1"]


def write_metadata(key="label"):
    for name in LABELS:
        write_image(f"d/{name}.png")
    rows = [{"file_name": f"{name}.png", key: label or None} for name, label in LABELS.items()]
    Path("d/metadata.jsonl").write_text("\n".join(map(json.dumps, rows)) + "\n\n")


@pytest.mark.parametrize(
    "settings",
    [{"root": "d"}, {"root": "d/metadata.jsonl"}, {"root": "d", "labels": "d/metadata.jsonl"}],
)
def test_metadata_jsonl(settings):
    write_metadata()
    assert all_labels(ready(**settings)) == LABELS


def test_a_folders_own_captions_are_no_labels():
    write_metadata("text")
    assert not ready("d").splits.classes
    assert all_labels(ready("d", label_column="text")) == LABELS


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("t.jsonl", '{"file_name": "1.png"}\n{"file_name": ', "no JSON, near line 2"),
        ("t.json", '{"images": []}', "must hold a JSON object for each image"),
        ("t.jsonl", '{"file_name": "1.png", "label": ["a", "b"]}', "one class for each image"),
    ],
)
def test_other_json_is_named(name, text, cause):
    write_metadata()
    Path(name).write_text(text)
    with pytest.raises(ValueError, match=cause):
        ready("d", labels=name)


def png(value):
    Image.new("RGB", (16, 16), (value,) * 3).save(content := io.BytesIO(), "png")
    return content.getvalue()


def values_of(data):
    """Each image's one value, with its class."""
    sides = filter(None, (data.splits.train, data.splits.val))
    return {
        int(side.read(index)[0, 0, 0]): [*data.splits.classes, None][side.labels[index]]
        for side in sides
        for index in range(len(side))
    }


@pytest.mark.parametrize("storage", ["device", "stream"])
def test_a_dataset_from_a_zip(storage, hugging_face):
    with zipfile.ZipFile("photos.zip", "w") as archive:
        for value in range(8):
            archive.writestr(f"{'ab'[value % 2]}/{value}.png", png(value))
    paths = [f"zip://{'ab'[n % 2]}/{n}.png::{Path('photos.zip').resolve()}" for n in range(8)]
    table = hugging_face.Dataset.from_dict({"image": paths, "label": list("ab" * 4)})
    table = table.cast_column("image", hugging_face.Image())
    assert table[3]["image"].getpixel((0, 0)) == (3, 3, 3)
    assert values_of(ready(table, storage=storage)) == dict(enumerate("ab" * 4))


@pytest.mark.parametrize("form", [None, "numpy", "torch", "parquet"])
def test_a_dataset_of_arrays(form, hugging_face):
    bands = np.random.default_rng(0).integers(0, 4000, (6, 5, 16, 16), dtype=np.uint16)
    table = hugging_face.Dataset.from_dict({"image": bands})
    table.to_parquet("a.parquet")
    train = ready("a.parquet" if form == "parquet" else table.with_format(form)).splits.train
    assert train.inputs.channels == 5
    assert np.array_equal(train.picture(4).values, np.moveaxis(bands[4], 0, 2))


@pytest.fixture
def shard(hugging_face):
    def write(name, values, labels, classes=None, path=None, key="label", **more):
        columns = {"image": [{"bytes": png(value), "path": path} for value in values], key: labels}
        table = hugging_face.Dataset.from_dict(columns | more).cast_column(
            "image", hugging_face.Image()
        )
        if classes:
            table = table.cast_column(key, hugging_face.ClassLabel(names=classes))
        table.to_parquet(f"s/{name}.parquet", batch_size=3)

    return write


def test_each_shards_numbers_mean_its_own_classes(shard):
    shard("train-0", range(4), [0, 1, 2, -1], ["a", "b", "c"])
    shard("train-1", range(4, 6), [0, 1], ["c", "b"])
    assert values_of(ready("s")) == {0: "a", 1: "b", 2: "c", 3: None, 4: "c", 5: "b"}
    shard("train-2", [6], [0])
    with pytest.raises(ValueError, match="only some name the classes of label"):
        ready("s")
    shard("train-2", [6], ["a"], key="class")
    with pytest.raises(ValueError, match="some have their labels in label and some in class"):
        ready("s")


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("train-0", "dev"),
        ("0", "eval-0-of-1"),
        ("training/0", "testing/0"),
        ("eval_train", "eval_val"),
    ],
)
def test_shards_of_other_splits_validate(train, val, shard):
    shard(train, range(4), list("abab"))
    shard(val, [4, 5], list("ab"))
    assert (len(ready("s").splits.train), len(ready("s").splits.val)) == (4, 2)


def test_a_shard_of_no_known_split_is_an_error(shard):
    shard("train-0", range(4), list("abab"))
    shard("holdout-0", [4, 5], list("ab"), usage=["val", "train"])
    with pytest.raises(ValueError, match=r"split of s/holdout-0\.parquet.*split_column to none"):
        ready("s")
    assert len(values_of(ready("s", split_column="none"))) == 6
    assert ready("s", split_column="usage").splits.val.read(0)[0, 0, 0] == 4


@pytest.mark.parametrize("path", [None, "image.png"])
def test_each_row_has_a_name_and_a_side_of_its_own(path, shard):
    shard("train-0", range(100), list("ab" * 50), path=path)
    shard("train-1", range(100, 200), list("ab" * 50), path=path)
    assert 10 <= len(ready("s").splits.val) <= 30
    shard("test-0", range(4), list("abab"), path=path)
    found = names(every_image(Path("s"), DataOptions()))
    assert len(set(found)) == 204 and found[5].startswith("s/train-0.parquet row 1")


def test_a_shard_that_is_replaced_is_read_anew(shard):
    for values in ([1, 2], [3, 4]):
        shard("0", values, list("ab"))
        os.utime("s/0.parquet", (0, 0))
        assert values_of(ready("s", storage="stream")) == dict(zip(values, "ab", strict=True))
        time.sleep(0.02)  # the clock that stamps files is coarse


def write_tar(path, members):
    with tarfile.open(path, "w") as tar:
        for name, content in members.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            tar.addfile(member, io.BytesIO(content))


def test_a_tars_samples_may_differ():
    members = {f"{n}.{'png' if n < 7 else 'JPG'}": png(n) for n in range(9)}
    members |= {"6.cls": b"10\n", "7.cls": b"2", "8.json": b'{"meta": {"kind": "x"}}'}
    write_tar("a.tar", members | {"._0.png": b"clutter", "5.json": b'{"meta": {"kind": "y"}}'})
    blank = dict.fromkeys(range(9))
    assert values_of(ready("a.tar")) == blank | {6: "10", 7: "2"}
    assert values_of(ready("a.tar", label_column="json.meta.kind")) == blank | {8: "x", 5: "y"}
    write_tar("a.tar", members | {"0.mask.png": png(50)})
    with pytest.raises(ValueError, match=r"image_column to one of png, mask\.png"):
        ready("a.tar")
    os.truncate("a.tar", 1700)
    with pytest.raises(ValueError, match=r"cannot read a\.tar"):
        ready("a.tar")


@pytest.mark.parametrize("damage", DAMAGE)
def test_what_is_cached_of_shards_may_be_damaged(damage, shard):
    shard("0", range(8), list("ab" * 4))
    members = {f"{n}.png": png(n) for n in range(8)}
    write_tar("a.tar", members | {f"{n}.cls": b"ab"[n % 2 :][:1] for n in range(8)})
    for _ in range(2):
        for root in ("s", "a.tar"):
            assert values_of(ready(root, storage="stream")) == dict(enumerate("ab" * 4))
        assert list(map(DAMAGE[damage], packs(os.environ["TORCH_HOME"])))


def test_rows_that_a_named_column_leaves_blank_keep_their_shards_split(shard):
    shard("train-0", range(6), list("ababab"), usage=["train"] * 4 + ["val"] * 2)
    shard("test-0", [6, 7], list("ab"))
    data = ready("s", split_column="usage")
    assert [len(data.splits.train), len(data.splits.val), len(data.test_images)] == [4, 2, 2]


def test_a_split_column_for_a_folder_is_an_error_beside_any_validation_images(shard):
    shard("0", range(2), ["red", "blue"])
    with pytest.raises(ValueError, match=r"split_column.*need a table"):
        ready(write_classes("d", 2), val_root="s", split_column="usage")
