"""A CSV as people really save it gives the same as a clean one, or says why not."""

from pathlib import Path

import pytest

from recipes.data import ImageData
from tests.images import names, write_image
from tests.modules import trainer
from tests.recipes.method_cases import build

LABELS = {"007": "cat", "010": "café", "011": "cat", "012": "", "013": "café", "014": "cat"}


@pytest.fixture(autouse=True)
def _images():
    for name in LABELS:
        write_image(f"d/images/{name}.png")


def opened(text, root="d/images", encoding="utf-8", **settings):
    Path("d/labels.csv").write_text(text, encoding, newline="")
    settings |= {} if root == "d/labels.csv" else {"labels": "d/labels.csv"}
    (data := ImageData(root, image_size=16, batch_size=1, **settings)).setup("fit")
    return data


def labels_of(data, *sides):
    splits, classes = data.splits, [*data.splits.classes, ""]
    sides = sides or filter(None, (splits.train, splits.val))
    pairs = (pair for side in sides for pair in zip(names(side), side.labels, strict=True))
    return {Path(name).stem: classes[label] for name, label in pairs}


def table(header="path,label", row="{id}.png,{label}", end="\n", rows=LABELS):
    lines = (
        row.format(id=name, number=int(name), label=label, n=n, cwd=Path.cwd(), empty=label or "NA")
        for n, (name, label) in enumerate(rows.items(), start=10)
    )
    return end.join([header, *lines, ""])


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "form",
    [
        {},
        {"header": "id,breed", "row": "{id},{label}"},
        {"header": "\ufeffImage ID;Class", "row": "{id}.png;{label}", "end": "\r\n"},
        {"header": "sep=;\nDatei;Tierart", "row": "{id}.PNG;{label}"},
        {"header": "Survey of 2025,\nExported on,Monday\n,\nfile,label", "end": "\n,\n"},
        {"header": "My animals", "row": "{id}.png\t{label}"},
        {"header": "", "end": "\r"},
        {"header": ",id,width,target", "row": "{n},{number},20,{label}"},
        {"header": "label, file name, ", "row": ' {label} , "{id}.jpg", '},
        {"row": "images\\{id}.png,{empty}"},
        {"row": "./{id}.png,{label}"},
        {"row": "{cwd}/d/images/{id}.png,{label}"},
        {"row": "/kaggle/input/animals/{id}.png,{label}"},
        {"row": "{number}.0,{label}"},
        {"rows": dict(reversed(LABELS.items())) | {"010": "cafe\u0301"}},
    ],
    ids=str,
)
def test_forms_of_one_table(form):
    data, clean = opened(table(**form)), opened(table())
    assert labels_of(data) == LABELS and "no row" not in data.splits.note
    assert names(data.splits.train) == names(clean.splits.train)


@pytest.mark.parametrize("row", ["images/{id}.png", "{cwd}/d/images/{id}.png", "{id}"])
def test_the_table_as_the_root_lists_the_images(row):
    write_image("d/images/unlisted.png")
    assert labels_of(opened(table(row=row + ",{label}"), "d/labels.csv")) == LABELS


def test_numbers_as_labels_however_they_are_written():
    written = dict(zip(LABELS, ["0", "1.0", "0.000e+00", "-1", " 1", "0"], strict=True))
    with pytest.raises(ValueError, match=r"the label -1.*data\.negative_labels"):
        opened(table(rows=written))
    for meaning, classes in (("unlabelled", ["0", "1"]), ("classes", ["-1", "0", "1"])):
        assert opened(table(rows=written), negative_labels=meaning).splits.classes == classes


def test_missing_and_repeated_rows_are_counted_and_named():
    write_image("d/images/unlisted.png")
    text = table(header="path,label\ngone.png,dog") + "007.png,cat\n010,\nlost,cat\n"
    cause = (
        r"2 rows whose image is missing \(gone.png in line 2, lost in line 11\); "
        r"2 repeated rows \(007.png in line 9, 010 in line 10\)"
    )
    with pytest.warns(UserWarning, match=cause):
        data = opened(text)
    assert labels_of(data) == LABELS | {"unlisted": ""}
    assert "1 images without a row (d/images/unlisted.png)" in str(data.splits)


@pytest.mark.parametrize("header", ["", "Bild,Tier\n", "id,name\n"])
def test_a_first_row_whose_image_is_missing_is_no_header(header):
    with pytest.warns(UserWarning, match=r"1 rows whose image is missing \(001 in line"):
        assert labels_of(opened(table(f"{header}001,cat", "{id},{label}"))) == LABELS


@pytest.mark.parametrize("header", ["image,label", "Image,kind"])
@pytest.mark.parametrize("row", ["{id}.png,{label}", "{id},{label}"])
def test_a_header_is_not_taken_for_the_file_of_its_name(header, row):
    write_image("d/images/image.png")
    assert labels_of(opened(table(header, row))) == LABELS | {"image": ""}


PLANET = ["clear primary", "haze primary", "clear primary water", "haze primary water", "cloudy"]
PLANET += ["clear water", "haze water"]


def with_labels(labels, **settings):
    for number in range(len(labels)):
        write_image(f"d/images/tile {number}.png")
    rows = (f'tile {n},"{label}"\n' for n, label in enumerate(labels))
    return opened(table(rows={}) + "".join(rows), **settings)


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (["1.0", "1.5", "2.0"] * 3, r"look like measurements \(1\.5\)"),
        (["-0,25", "-1", "3,5"], "look like measurements"),
        ([str(1900 + 3 * n) for n in range(30)], "make 30 classes, most with one image"),
        (["rust", "scab", "rust scab"], r"several tags in a cell \('rust scab'\)"),
        ([*"abcdefghijk" * 3, "a|b"], "several tags"),
        (["cat", "['cat', 'dog']"], "several tags"),
        (["cat", "Cat"], r"spelt nearly alike \(Cat and cat\)"),
        (["cat", "cat."], "spelt nearly alike"),
        (["cat", "ｃａｔ"], "spelt nearly alike"),
    ],
    ids=lambda value: value[-1],
)
def test_what_may_be_no_classes_needs_the_users_word(labels, cause):
    with pytest.raises(ValueError, match=f"{cause}.*set data.labelled to true.*without labels"):
        with_labels(labels)
    stated = with_labels(labels, labelled=True, negative_labels="classes")
    assert len(stated.splits.classes) == len(set(labels))


@pytest.mark.parametrize(
    "labels",
    [
        ["golden retriever", "labrador retriever", "pug", "german shepherd dog"],
        [f"{colour} {shape}" for colour in ("red", "green", "blue") for shape in "OXV"],
        ["tench, Tinca tinca", "goldfish, Carassius auratus", "hen"],
        [
            "joker",
            *(f"{rank} of {suit}" for rank in "2345" for suit in ("clubs", "hearts", "spades")),
        ],
        ["rain", "light rain", "heavy rain", "snow", "light snow", "heavy snow"],
        PLANET,
        ["train", "bus", "1.5 litre bottle"],
    ],
    ids=min,
)
def test_names_of_several_words_stay_classes(labels):
    assert with_labels(labels).splits.classes == sorted(set(labels))


@pytest.mark.filterwarnings("ignore:.*is missing")
def test_a_missing_file_is_not_taken_for_its_namesake():
    write_image("d/images/a/1.png")
    write_image("d/other/012.png")
    data = opened(table() + "b/1.png,cat\nother/012.png,cat\n")
    assert labels_of(data) == LABELS | {"1": ""}


@pytest.mark.parametrize(
    ("text", "settings", "cause"),
    [
        (table() + "007,café\n", {}, "007 is cat, and café in line 8"),
        (table() + "012.png,cat, big\n", {}, "line 8 .* more cells than its 2 columns"),
        (table().replace("007.png,", '007.png,"'), {}, "unclosed quote"),
        (table("id,kind,site", "{id},{label},A"), {}, "data.label_column to one of kind, site"),
        (table("id,class,species", "{id},{label},A"), {}, "label_column to one of class, species"),
        (table("a,b,label", "{id},{id},{label}"), {}, "data.image_column to one of a, b"),
        (table("id,label,label", "{id},{label},A"), {}, "2 columns named label"),
        (table(), {"label_column": "kind"}, "columns of d/labels.csv are label"),
        (table(row="x{id},{label}"), {}, "no column .* names an image.*'x007,cat'"),
        ("", {}, "it is empty"),
        (table(), {"encoding": "cp1252"}, "save it as CSV UTF-8"),
        (table(), {"encoding": "utf-16"}, "save it as CSV UTF-8"),
        (table(), {"labelled": False}, "unset data.labels"),
    ],
    ids=lambda value: value[-20:] if isinstance(value, str) else "",
)
def test_what_is_unclear_is_named(text, settings, cause):
    with pytest.raises(ValueError, match=cause):
        opened(text, **settings)


def test_columns_can_be_named():
    text = table("a,b,kind,label", "{id},007,{label},A")
    assert labels_of(opened(text, image_column="a", label_column="Kind")) == LABELS


def test_a_competitions_test_images_neither_train_nor_take_labels():
    Path("d/images").rename("d/train")
    write_image("d/test/007.png")
    data = opened(table("id,label", "{id},{label}"), "d")
    assert labels_of(data) == LABELS and len(data.splits.train) + len(data.splits.val) == 6
    data.setup("predict")
    assert names(data.test_images) == ["d/test/007.png"]


def test_an_id_in_two_folders_is_an_error():
    write_image("d/more/007.png")
    with pytest.raises(ValueError, match=r"line 2 .* 007 could be d/images/007.png, d/more/007"):
        opened(table("id,label", "{id},{label}"), "d")


def test_splits_from_a_column_or_from_a_second_folder():
    splits = ["train", "train", "Valid", "train", "valid", "test"]
    rows = {name: f"{LABELS[name]},{split}" for name, split in zip(LABELS, splits, strict=True)}
    data = opened(table("path,label,split", rows=rows))
    assert labels_of(data, data.splits.val) == {"011": "cat", "013": "café"}
    assert labels_of(data, data.test_images) == {"014": "cat"} and len(data.splits.train) == 3

    Path("v").mkdir()
    Path("d/images/011.png").rename("v/011.png")
    data = opened(table(), val_root="v")
    assert labels_of(data) == LABELS and names(data.splits.val) == ["v/011.png"]


def with_splits(name, train, val, **settings):
    sides = [train, train, val, train, val, train]
    rows = {key: f"{LABELS[key]},{side}" for key, side in zip(LABELS, sides, strict=True)}
    data = opened(table(f"path,kind,{name}", rows=rows), **settings)
    return set(labels_of(data, data.splits.val)), bool(data.splits.unsplit)


@pytest.mark.parametrize(
    "words", [("train", "dev"), ("TRAINING", "Testing"), ("", "eval")], ids=str
)
@pytest.mark.parametrize("name", ["split", "partition"])
def test_a_column_of_splits(name, words):
    assert with_splits(name, *words) == ({"011", "013"}, False)
    assert with_splits(name, *words, split_column="none")[1]


def test_a_column_of_any_name_gives_the_splits_if_it_holds_them():
    assert with_splits("Usage", "train", "valid") == ({"011", "013"}, False)


@pytest.mark.parametrize(
    "column", [("is_valid", "False", "True"), ("isTrain", "1", "0"), ("test", "no", "yes")], ids=min
)
def test_a_column_that_may_give_the_splits_is_named(column):
    with pytest.raises(ValueError, match=rf"column {column[0]}: set data\.split_column"):
        with_splits(*column)
    assert with_splits(*column, split_column=column[0]) == ({"011", "013"}, False)


def test_splits_that_are_unknown_or_contradict_are_errors():
    with pytest.raises(ValueError, match=r"column partition: set data\.split_column"):
        with_splits("partition", "0", "1")
    with pytest.raises(ValueError, match="has the split holdout"):
        with_splits("split", "train", "holdout")
    with pytest.raises(ValueError, match="splits val, test, and none to train on"):
        with_splits("split", "val", "test")
    with pytest.raises(ValueError, match="007 is in train, and in val in line 8"):
        opened(table("id,label,split", "{id},{label},train") + "007,cat,val")


def test_an_id_is_found_in_the_folder_of_its_rows_split():
    Path("d/images").rename("d/train_images")
    write_image("d/test_images/007.png")
    data = opened(table("id,label,split", "{id},{label},train") + "007,café,test", "d")
    assert names(data.splits.val) == ["d/test_images/007.png"] and len(data.splits.train) == 6
    assert labels_of(data, data.splits.val) == {"007": "café"}
    text = table("id,label,split", "{id},{label},train").replace("007,cat,train", "007,cat,val")
    assert names(opened(text, "d").splits.val) == ["d/train_images/007.png"]


def test_bare_numbers_name_images_only_if_no_other_column_could():
    others = iter(reversed(LABELS))
    rows = [f"{int(next(others))},{name}.png,{label}" for name, label in LABELS.items()]
    assert labels_of(opened("\n".join(["id,photo,label", *rows]))) == LABELS
    with pytest.raises(ValueError, match=r"set data\.image_column to one of id, photo"):
        opened("\n".join(["id,photo,label", *rows]).replace(".png", ""))
    text = table("id,url,label", "{id},lost/x{id}.jpg,{label}")
    with pytest.raises(ValueError, match=r"url .* names files that are not there.*image_column"):
        opened(text)
    assert labels_of(opened(text, image_column="id")) == LABELS


def test_a_resume_never_validates_on_what_it_trained_on():
    rows = {key: f"{label},{'dev' if key > '011' else 'train'}" for key, label in LABELS.items()}
    Path("d/labels.csv").write_text(table("path,label,usage", rows=rows))

    def fit(path=None, **settings):
        data = ImageData("d/labels.csv", None, 16, batch_size=2, **settings)
        (runner := trainer(max_epochs=2 if path else 1)).fit(build("SimCLR"), data, ckpt_path=path)
        runner.save_checkpoint("a.ckpt")

    fit(split_column="none")
    with pytest.raises(ValueError, match=r"has trained on would now validate.*split_column"):
        fit("a.ckpt")
    fit("a.ckpt", split_column="none")


@pytest.mark.parametrize(
    ("header", "cells", "classes"),
    [
        ("path,label,pcr_test", lambda n: f"{'ab'[n % 2]},{('yes', 'no')[n > 1]}", ["a", "b"]),
        ("path,label,is_train_station", lambda n: f"{'ab'[n % 2]},{int(n > 1)}", ["a", "b"]),
        ("path,valid", lambda n: n % 2, ["0", "1"]),
        ("path,class,choice", lambda n: f"{'ab'[n % 2]},{n % 3}", ["a", "b"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_table_with_one_plain_class_for_each_image_needs_no_option(header, cells, classes):
    rows = [f"{name}.png,{cells(number)}" for number, name in enumerate(LABELS)]
    splits = opened("\n".join([header, *rows])).splits
    assert splits.classes == classes and splits.unsplit


def test_class_folders_as_val_root_beside_a_table_are_not_called_unlabelled():
    for name in ("cat", "café"):
        write_image(f"v/{name}/new.png")
    splits = opened(table(), val_root="v").splits
    assert len(splits.val.labelled()) == 2
    assert "without a row" not in str(splits) and "not used" not in str(splits)
