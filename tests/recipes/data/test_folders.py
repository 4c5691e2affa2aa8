"""Real folders: what is found in them, and what training makes of it."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from PIL import Image
from torchvision import datasets

from recipes.augment import Augment, to_pixels
from recipes.data import ImageData
from tests.images import (
    Batches,
    names,
    run,
    splits_of,
    tiny,
    write_classes,
    write_image,
    write_splits,
)
from tests.modules import trainer
from tests.recipes.method_cases import build

pytestmark = pytest.mark.usefixtures("no_report")
storages = pytest.mark.parametrize("storage", ["device", "stream"])


def found(root="d", val_root=None, labelled=None):
    return splits_of(root, val_root=val_root, labelled=labelled, holdout=0.25)


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("train", "val"),
        ("Train", "VALID"),
        ("TRAIN", "Validation"),
        ("train", "test"),
        ("train", "dev"),
        ("Training", "Testing"),
        ("seg_train", "seg_test"),
        ("train2017", "val2017"),
    ],
)
def test_splits_in_any_case(train, val):
    write_classes(f"d/{train}", 3)
    write_classes(f"d/{val}", 1, first_seed=100)
    kind = "test" if "test" in val.lower() else "validation"
    assert str(found()).startswith(f"9 training images, 3 {kind} images, 3 classes; splits")


def test_classes_are_matched_by_name():
    write_classes("d", 2, ["a", "b", "caf\u00e9"])
    write_classes("v", 1, ["a", "cafe\u0301"], first_seed=100)
    assert found("d", "v").val.labels.tolist() == [0, 2]
    write_classes("v", 1, ["zebra"])
    with pytest.raises(ValueError, match="lacks: zebra"):
        found("d", "v")


def test_a_class_may_be_called_train():
    write_classes("d", 4, ["bus", "car", "train"])
    assert found().classes == ["bus", "car", "train"]


def touch(paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


@pytest.mark.parametrize("pattern", ["{}.png", "IMG_{:05}.jpg", "patient {}/scan.tif"])
def test_a_files_side_follows_from_its_own_name(pattern):
    def held(root="d"):
        val = found(root, labelled=True).val
        return {Path(name).relative_to(root) for name in names(val)}, val.labels.bincount()

    touch(f"d/{name}/{pattern.format(n)}" for name in "ab" for n in range(0, 2000, 2))
    before, counts = held()
    assert counts.tolist() == pytest.approx([250, 250], abs=45)
    touch(added := {f"d/{name}/{pattern.format(n)}" for name in "ac" for n in range(1, 999, 2)})
    Path("d", gone := min(before)).unlink()
    Path("d").rename("moved")
    assert held("moved")[0] - {Path(path).relative_to("d") for path in added} == before - {gone}


def test_a_class_of_two_is_on_both_sides_and_one_of_one_trains():
    touch([*(f"d/{n // 2}/{n}.png" for n in range(81))])
    splits = found()
    assert sorted(splits.val.labels.tolist()) == list(range(40))
    assert sorted(splits.train.labels.tolist()) == list(range(41))


def test_when_most_files_are_ignored_their_extensions_and_the_way_in_are_named():
    touch([*(f"d/{n}.DCM" for n in range(5)), "d/labels.csv"])
    cause = r"5 \.dcm, 1 \.csv\. .*data\.labels.*DICOM.*Dataset"
    with pytest.raises(ValueError, match=f"found 0 images.*{cause}"):
        found()
    touch(["d/preview.png"])
    with pytest.warns(UserWarning, match=cause):
        found()


def test_clutter_is_ignored_and_links_are_followed():
    write_splits("d", 2, 1)
    for copy in (
        "d/train/.ipynb_checkpoints",
        "d/train/red/.ipynb_checkpoints",
        "d/train/__MACOSX",
    ):
        write_image(f"{copy}/0.png")
    for stray in ("red/._0.png", "red/Thumbs.db", "notes.txt", "blue/clip.mp4"):
        Path("d/train", stray).write_text("no image")
    Path("d/train/empty").mkdir()
    write_image("elsewhere/à b.JPG", size=(31, 7))
    Path("d/train/linked").symlink_to(Path("elsewhere").resolve())
    Path("d/train/red/loop").symlink_to(Path("d/train").resolve())
    splits = found()
    assert (splits.classes, len(splits.train), splits.ignored) == (
        ["blue", "green", "linked", "red"],
        7,
        7,
    )


@pytest.mark.parametrize(
    "pattern", ["{}.png", "only/{}.png", "20{0}/trip/{0}.png", ("train/{}.png", "val/{}.png")]
)
def test_unlabelled_data_trains_and_reports_no_accuracy(pattern):
    for each in [pattern] if isinstance(pattern, str) else pattern:
        for index in range(8):
            write_image(Path("d", each.format(index)), seed=index)
    cli = run(tiny("d"))
    assert "no kNN or probe" in str(cli.datamodule.splits)
    assert cli.trainer.global_step == 1 and "val/effective_rank" in cli.trainer.callback_metrics
    assert not any("top1" in name for name in cli.trainer.callback_metrics)


def test_a_few_stray_images_leave_the_classes():
    write_classes("d", 4)
    touch(["d/cover.png", "d/red/more/5.png"])
    splits = found()
    assert splits.classes == ["blue", "green", "red"] and "1 image without a label" in str(splits)


def test_each_folder_is_listed_once_and_by_its_own_path():
    for name in "abcdefghijkl":
        touch([f"d/{name}/0.png"])
        for other in set("abcdefghijkl") - {name}:
            Path(f"d/{name}/{other}").symlink_to(f"../{other}")
    touch(["beside.png"])
    Path("d/a/up").symlink_to("../..")
    assert names(found().train) == [f"d/{name}/0.png" for name in "abcdefghijkl"]


def test_nested_classes_can_be_insisted_on():
    for index in range(4):
        write_image(f"d/{index % 2}/images/{index}.png")
    assert found().classes == [] and found(labelled=True).classes == ["0", "1"]


@storages
def test_a_class_missing_from_validation_shifts_no_label(storage):
    shutil.rmtree(write_splits("d") / "val/blue")
    write_image("d/train/red/large.jpg", (200, 40, 40), size=(300, 90))
    cli = run(tiny("d", f"--data.storage={storage}"))
    assert cli.trainer.callback_metrics["val/knn_top1"] == 1


@storages
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.slow
def test_bad_files_are_named_and_skipped(storage, workers):
    sizes = []

    class Sizes(Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            sizes.append(len(batch[0][0]))

    write_splits("d", 5)
    Path("d/train/red/empty.png").touch()
    Path("d/val/red/broken.jpg").write_bytes(b"\xff\xd8\xff")
    with pytest.warns(UserWarning, match=r"empty\.png"):
        cli = run(tiny("d", f"--data.storage={storage}", f"--data.num_workers={workers}"), Sizes())
    assert set(sizes) == {8} and cli.trainer.callback_metrics["val/knn_top1"] == 1


@storages
@pytest.mark.filterwarnings("ignore:skipped")
def test_too_many_bad_files_are_an_error(storage):
    for path in (write_splits("d") / "train/red").iterdir():
        path.write_bytes(b"")
    with pytest.raises(ValueError, match=r"cannot be read.*max_bad_share"):
        run(tiny("d", f"--data.storage={storage}"))


@storages
def test_a_huge_image_is_skipped_by_name(storage):
    (write_splits("d", 5) / "train/red/huge.ppm").write_bytes(b"P6 9000 9000 255\n")
    with pytest.warns(UserWarning, match=r"huge\.ppm.*80,000,000"):
        assert run(tiny("d", f"--data.storage={storage}")).trainer.global_step >= 1


@pytest.mark.parametrize(("storage", "workers"), [("device", 0), ("stream", 0), ("stream", 2)])
@pytest.mark.filterwarnings("ignore:skipped")
def test_too_many_bad_validation_files_are_an_error(storage, workers):
    paths = sorted(write_splits("d", 3, 20).glob("val/*/*"))
    arguments = tiny("d", f"--data.storage={storage}", f"--data.num_workers={workers}")
    for path in paths[:6]:  # a tenth, and all in one batch
        path.write_bytes(b"")
    assert run(arguments).trainer.callback_metrics["val/knn_top1"] == 1
    paths[8].write_bytes(b"")
    with pytest.raises(ValueError, match=r"7 of 60 images cannot be read.*max_bad_share"):
        run(arguments)


def test_too_few_images_are_an_error_with_the_numbers():
    Path("empty").mkdir()
    with pytest.raises(ValueError, match="found 0 images in empty"):
        run(tiny("empty"))
    with pytest.raises(ValueError, match="6 training images, fewer than one global batch of 8"):
        run(tiny(write_splits("d", 2)))


def test_the_packaged_images():
    splits = splits_of("fashion-mnist-10k", near_copies=False)
    assert splits.train.pixels.shape == (8000, 3, 28, 28) and len(splits.val) == 2000
    assert splits.classes[splits.train.labels[0]] == "Ankle boot"


@pytest.mark.parametrize("name", ["cifar10", "cifar100", "stl10", "imagenette"])
def test_torchvisions_sets_by_name(name, monkeypatch):
    """Small files in each set's own format, read by torchvision with only its checksums off."""
    side = 96 if name == "stl10" else 32
    pixels = np.random.default_rng(0).integers(256, size=(2, 3, side, side), dtype=np.uint8)
    for module in (datasets.cifar, datasets.stl10):
        monkeypatch.setattr(module, "check_integrity", lambda *_: True)
    if name == "imagenette":
        for side in ("train", "val"):
            for wnid in ("n01440764", "n02102040"):
                write_image(f"imagenette2-320/{side}/{wnid}/0.jpeg")
    elif name == "stl10":
        (folder := Path(datasets.STL10.base_folder)).mkdir()
        (folder / "class_names.txt").write_text("a\nb")
        for side in ("train", "test", "unlabeled"):
            pixels.swapaxes(2, 3).tofile(folder / f"{side}_X.bin")
            np.array([1, 2], np.uint8).tofile(folder / f"{side}_y.bin")
    else:
        kind = getattr(datasets, name.upper())
        (folder := Path(kind.base_folder)).mkdir()
        content = {"data": pixels.reshape(2, -1), "labels": [0, 1], kind.meta["key"]: ["a", "b"]}
        for file, _ in [*kind.train_list, *kind.test_list, (kind.meta["filename"], "")]:
            (folder / file).write_bytes(pickle.dumps(content))
    splits = splits_of(name, download_dir=".")
    assert len(splits.classes) == 2 and splits.whole_val.labels.tolist() == [0, 1]
    assert splits.val_is_test == (name != "imagenette")
    if name != "imagenette":
        assert torch.equal(splits.train.pixels[:2], torch.from_numpy(pixels))
    assert (splits.train.labels == -1).sum() == (2 if name == "stl10" else 0)


@pytest.mark.parametrize("other", [(16, 48), (48, 16), (30, 30)], ids=str)
def test_both_storages_show_the_same_parts_of_each_image(other):
    """Red rises from left to right and green from top to bottom, so a view tells where it is."""
    for number in range(64):
        height, width = other if number % 2 else (16, 48)
        down, across = np.meshgrid(
            *(np.linspace(0, 255, n) for n in (height, width)), indexing="ij"
        )
        pixels = np.stack([across, down, np.full_like(down, 255 * (number % 2))], axis=2)
        Path("d").mkdir(exist_ok=True)
        Image.fromarray(pixels.round().astype(np.uint8)).save(f"d/{number}.png")
    view = Augment(copies=2, crop_scale=(0.05, 0.3), flip=0, jitter_probability=0, grey=0)
    found = {}
    for storage in ("device", "stream"):
        data = ImageData("d", None, 16, [view], 64, 0, storage, eval_crop=0.8)
        trainer(max_epochs=8, callbacks=[seen := Batches()]).fit(build("SimCLR"), data)
        views = to_pixels(torch.cat([view for views, _ in seen.seen.values() for view in views]))
        measures = torch.cat([views.amin((2, 3)), views.amax((2, 3))], dim=1)
        kinds = [measures[(measures[:, 2] > 0.5) == is_other] for is_other in (False, True)]
        quantiles = [kind.quantile(torch.tensor([0.1, 0.5, 0.9]), dim=0) for kind in kinds]
        found[storage] = quantiles, to_pixels(next(iter(data.val_dataloader()))[0])
    torch.testing.assert_close(
        found["device"], found["stream"], atol=0.1, rtol=0
    )  # a pixel is 0.07
