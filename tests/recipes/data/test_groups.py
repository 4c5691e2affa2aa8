"""Stated groups and near-copies stay on one side of a hold-out and of a fold."""

import io
import json
import tarfile
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components as scipys_components
from torch.utils.flop_counter import FlopCounterMode

from recipes.data import ImageData
from recipes.data.splits import near_copies
from recipes.data.splits.groups import connected_components
from recipes.features.logistic import folds
from recipes.support.progress import silent
from tests.images import blocks, names, splits_of, write_classes, write_image, write_parts
from toolkit.errors import BadValue

ROWS = [
    {"image": f"{n}.png", "label": "ab"[n % 3 > 0], "patient": f"P{n // 5}"} for n in range(100)
]


def write_table(rows, path="d/labels.csv"):
    for row in rows:
        write_image(f"d/{row['image']}")
    lines = [",".join(rows[0]), *(",".join(row.values()) for row in rows)]
    Path(path).write_text("\n".join(lines))
    return path


def numbers(images):
    return {int(Path(name).stem) for name in names(images)}


def parts_in(images):
    return {Path(name).name.partition("_")[0] for name in names(images)}


@settings(max_examples=50)
@given(st.lists(st.tuples(st.integers(0, 29), st.integers(0, 29)), min_size=1, max_size=40))
def test_components_are_scipys(pairs):
    one, other = np.array(pairs).T
    _, theirs = scipys_components(coo_array((np.ones(len(one)), (one, other)), shape=(30, 30)))
    ours = connected_components(30, (one, other))
    assert np.array_equal(ours[:, None] == ours, theirs[:, None] == theirs)


def as_tar(_):
    with tarfile.open("d.tar", "w") as tar:
        for row in ROWS:
            tar.add(f"d/{row['image']}", row["image"])
            Path("row.json").write_text(json.dumps({"patient": row["patient"]}))
            Path("row.cls").write_text(row["label"])
            for kind in ("json", "cls"):
                tar.add(f"row.{kind}", row["image"].replace("png", kind))
    return "d.tar", {"group_column": "json.patient"}


def as_items(_):
    return [row | {"image": f"d/{row['image']}"} for row in ROWS], {}


def as_parquet(datasets):
    datasets.Dataset.from_list(as_items(None)[0]).to_parquet("d.parquet")
    return "d.parquet", {}


@pytest.mark.parametrize(
    "source", [lambda _: ("d", {"labels": "d/labels.csv"}), as_tar, as_items, as_parquet]
)
def test_no_patient_is_on_both_sides_and_every_source_agrees(source, hugging_face):
    settings = {"holdout": 0.3, "group_column": "patient"}
    expected = numbers(splits_of(write_table(ROWS), **settings).val)
    root, more = source(hugging_face)
    splits = splits_of(root, **settings | more)
    assert numbers(splits.val) == expected and 10 <= len(expected) <= 50
    assert not {n // 5 for n in numbers(splits.train)} & {n // 5 for n in expected}
    assert "20 groups from the column" in splits.note


def test_a_patient_keeps_its_side_when_images_come_and_go():
    before = splits_of(write_table(ROWS), group_column="patient", holdout=0.3)
    rows = [row | {"patient": f" 0{row['patient'].lower()}"} for row in ROWS[1::2]]
    after = splits_of(write_table(rows), group_column="Patient", holdout=0.3)
    assert numbers(after.val) == {n for n in numbers(before.val) if n % 2}


def test_unlabelled_images_go_with_their_patient_and_a_blank_group_is_counted():
    rows = [row | {"label": ""} if n % 5 == 0 else row for n, row in enumerate(ROWS)]
    rows.append({"image": "500.png", "label": "a", "patient": ""})
    splits = splits_of(write_table(rows), group_column="patient", holdout=0.3)
    assert not {n // 5 for n in numbers(splits.train)} & {n // 5 for n in numbers(splits.val)}
    assert "1 image without one" in splits.note


def test_a_patient_on_both_sides_of_a_given_split_is_not_scored():
    rows = [row | {"split": "val" if n > 87 else "train"} for n, row in enumerate(ROWS)]
    splits = splits_of(write_table(rows), group_column="patient")
    assert numbers(splits.val.labelled()) == set(range(90, 100)) and len(splits.train) == 88
    assert "leaves out 2 images" in splits.note


def test_a_column_that_cannot_give_groups_is_an_error():
    with pytest.raises(BadValue, match="group_column is ward, but the columns"):
        splits_of(write_table(ROWS), group_column="ward")
    with pytest.raises(BadValue, match=r"line 102 .* second group"):
        splits_of(write_table([*ROWS, ROWS[0] | {"patient": "P9"}]), group_column="patient")
    with pytest.raises(BadValue, match=r"group_column.* a table"):
        splits_of(write_classes("folders", 3), group_column="patient")
    Path("folders/metadata.csv").write_text("file_name,patient\nred/0.png,1\nred/1.png,1")
    with pytest.raises(BadValue, match=r"group_column.* a table"):
        splits_of("folders", group_column="patient")
    with pytest.raises(BadValue, match="gives no dicts"):
        splits_of([(blocks(n), n % 2) for n in range(4)], group_column="patient")


@pytest.mark.parametrize(("parts", "shots"), [(60, 4), (6, 4), (8, 30), (6, 60), (4, 300)])
def test_the_shots_of_a_part_are_found_and_stay_together(parts, shots):
    splits = splits_of(write_parts("d", range(parts), shots), holdout=0.3)
    assert f"{parts * shots:,} images in {parts} sets" in splits.note
    assert not parts_in(splits.train) & parts_in(splits.val)
    assert all(min(counts) > 0 for counts in splits.class_counts().values())


def test_without_the_search_only_equal_images_are_grouped():
    write_parts("d", range(30), 2)
    blocks(0).save("d/a/again.bmp")
    assert "2 images in 1 set" in splits_of("d", near_copies=False).note


def shifted_and_relit(image, random):
    x, y = 2 + random.uniform(-0.02, 0.02, 2) * len(image)
    padded = Image.fromarray(np.pad(image, 2, "edge") * np.float32(random.uniform(0.93, 1.07)))
    moved = padded.transform(image.shape, Image.AFFINE, (1, 0, x, 0, 1, y), Image.BILINEAR)
    moved.convert("L").save(file := io.BytesIO(), "jpeg")
    return file.getvalue()


def copies_of(images):
    splits = splits_of(items := [(image, n % 2) for n, image in enumerate(images)])
    keys = np.zeros(len(items), int)
    for side in (splits.train, splits.val):
        keys[side.numbers] = side.copies
    return keys


@pytest.mark.parametrize(("count", "leaf"), [(60, 1024), (1000, 1024), (1000, 100)])
def test_real_copies_are_found_and_look_alikes_are_not(count, leaf, monkeypatch):
    monkeypatch.setattr("recipes.data.splits.near_copies._LEAF", leaf)  # 100 makes it a large set
    random = np.random.default_rng(0)
    with np.load(files("recipes.data.fashion_mnist") / "images.npz") as arrays:
        plain = list(random.permutation(arrays["train_images"])[:count])
    assert np.count_nonzero(copies_of(plain)) <= max(0.015 * count, 2)
    keys = copies_of(plain + [shifted_and_relit(image, random) for image in plain[:50]])
    assert np.mean((keys[:50] == keys[count:]) & (keys[:50] != 0)) >= 0.7


@pytest.mark.parametrize("frames", [12, 70, 250])
def test_a_burst_among_single_images_is_one_set_even_in_parts(frames):
    """Each burst has two poses, a pixel apart, whose frames are far closer among themselves."""
    random = np.random.default_rng(0)
    scenes = [np.asarray(blocks(n).resize((64, 64), Image.BICUBIC)) for n in range(104)]
    bursts = [
        (np.roll(scene, n % 2, axis=1) + random.normal(0, 1, scene.shape)).clip(0, 255)
        for scene in scenes[:4]
        for n in range(frames)
    ]
    keys = copies_of([frame.astype(np.uint8) for frame in bursts] + scenes[4:])
    by_burst = keys[: 4 * frames].reshape(4, frames)
    assert (by_burst == by_burst[:, :1]).all() and len(set(by_burst[:, 0]) - {0}) == 4
    assert not keys[4 * frames :].any()


def test_the_noisier_frames_of_a_long_burst_stay_with_it():
    random = np.random.default_rng(0)
    frames = [
        np.asarray(blocks(scene)) + random.normal(0, random.uniform(1, 15), (24, 24, 3))
        for scene in range(4)
        for _ in range(400)
    ]
    keys = copies_of([frame.clip(0, 255).astype(np.uint8) for frame in frames]).reshape(4, -1)
    assert (keys == keys[:, :1]).all() and len(set(keys[:, 0]) - {0}) == 4


def test_a_fixed_cameras_images_are_no_burst_beside_a_few_others():
    assert not copies_of(
        [blocks(0, shot) for shot in range(300)] + [*map(blocks, range(1, 21))]
    ).any()


@pytest.mark.parametrize("noise", [1e-3, 1])
def test_the_search_compares_each_image_with_a_bounded_number(noise, monkeypatch):
    """Of one scene and of many: so its time grows as the images do."""
    monkeypatch.setattr(near_copies, "_LEAF", 64)
    count, thumbnails = 10_000, np.zeros(10_000, near_copies.THUMBNAIL)
    shapes = torch.randn(256) + noise * torch.randn(count, 256) * 10 * torch.rand(count, 1)
    thumbnails["shape"] = torch.nn.functional.normalize(shapes)
    thumbnails["digest"], thumbnails["colour"] = np.arange(count) + 1, 3**-0.5
    with FlopCounterMode(display=False) as counter:
        near_copies.copy_keys(thumbnails, np.arange(count) % 2, silent)
    comparisons = counter.get_total_flops() / (2 * 256)
    assert 64 < comparisons / count < 2000


def test_neither_a_class_of_look_alikes_nor_other_colours_nor_blank_images_are_copies():
    alike = [blocks(n % 2, shot=n) for n in range(40)]
    grey = np.asarray(blocks(5).convert("L"))[..., None]
    coloured = [(grey * tint).astype(np.uint8) for tint in ([1, 0.2, 0.2], [0.2, 1, 0.2])]
    blank = [np.full((24, 24), level, np.uint8) for level in range(20)]
    assert not copies_of(alike).any()
    assert not copies_of([*coloured, *blank, *map(blocks, range(10, 30))]).any()


def test_a_16_bit_copy_and_a_resized_one_are_found():
    images = [np.asarray(blocks(n).convert("L")) for n in range(30)]
    copies = [images[0].astype(np.uint16) * 16, Image.fromarray(images[1]).resize((100, 100))]
    keys = copies_of(images + copies)
    assert np.flatnonzero(keys).tolist() == [0, 1, 30, 31] and keys[0] == keys[30] != keys[1]


def test_with_a_cache_no_file_is_decoded_again_to_find_copies(monkeypatch):
    write_parts("d", range(10), 2)
    ImageData("d", image_size=16, cache_dir="c", num_workers=0).setup("fit")
    monkeypatch.setattr("recipes.data.loaders.thumbnails.thumbnail", None)
    (data := ImageData("d", image_size=16, cache_dir="c", num_workers=0)).setup("fit")
    assert "20 images in 10 sets" in data.splits.note


@settings(max_examples=50)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 14)), min_size=2, max_size=60))
def test_a_fold_divides_no_group(rows):
    labels, groups = np.array(rows).T
    masks = [mask.numpy() for mask in folds(torch.tensor(labels), groups)]
    assert all(not set(groups[mask]) & set(groups[~mask]) for mask in masks)
    assert not masks or sum(masks).max() == 1
