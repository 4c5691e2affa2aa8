"""The same images give the same batches, wherever they come from."""

import io
import json
import os
import random
import socket
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from torch import nn
from torch.utils.data import ChainDataset, Dataset, Subset, TensorDataset
from torchvision.datasets import ImageFolder

from recipes.augment import Augment
from recipes.data import ImageData
from recipes.embed import embed
from recipes.fit import fit
from tests.images import (
    COLOURS,
    Batches,
    names,
    run,
    tiny,
    write_bands,
    write_classes,
    write_splits,
)
from tests.modules import SaveAt, trainer
from tests.processes import last_json, on_two_ranks
from tests.recipes.method_cases import build

pytestmark = pytest.mark.usefixtures("no_report", "hugging_face")
SHORT = {"max_epochs": 2, "accelerator": "cpu", "enable_progress_bar": False}


def listed(folder):
    paths = sorted(Path(folder).glob("*/*"))
    classes = sorted({path.parent.name for path in paths})
    return paths, [classes.index(path.parent.name) for path in paths], classes


def as_table(folder):
    rows = [f"{path};{path.parent.name}" for path in listed(folder)[0]]
    Path(name := f"{Path(folder).name}.csv").write_text("\n".join(["file;class", *rows[::-1]]))
    return name


def as_arrow(folder):
    import datasets

    paths, labels, classes = listed(folder)
    kinds = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=classes))
    images = [{"bytes": path.read_bytes(), "path": path.name} for path in paths]
    return datasets.Dataset.from_dict({"image": images, "label": labels}, kinds)


def as_parquet(folder):
    (target := Path(f"{Path(folder).name} [parquet]")).mkdir(exist_ok=True)
    for shard in range(2):
        as_arrow(folder).shard(2, shard, contiguous=True).to_parquet(target / f"{shard}.parquet")
    return target


def as_tar(folder):
    paths, labels, _ = listed(folder)
    with tarfile.open(f"{Path(folder).name}-000.tar", "w") as tar:
        for path, label in zip(paths, labels, strict=True):
            tar.add(path, path.relative_to(folder))
            (member := tarfile.TarInfo(str(path.relative_to(folder).with_suffix(".cls")))).size = 1
            tar.addfile(member, io.BytesIO(b"%d" % label))
    return f"{Path(folder).name}-*.tar"


def as_items(make):
    return lambda folder: [make(*pair) for pair in zip(*listed(folder)[:2], strict=True)]


def array(path):
    return np.array(Image.open(path))


NAMED = {
    "table": as_table,
    "paths": as_items(lambda path, label: (path, label)),
    "pictures": as_items(lambda path, label: {"label": label, "img": Image.open(path)}),
    "ImageFolder": ImageFolder,
    "arrow": as_arrow,
    "parquet": as_parquet,
    "tar": as_tar,
}
NAMELESS = {
    "arrays": as_items(lambda path, label: (array(path), np.int64(label))),
    "floats": as_items(
        lambda path, _: (torch.tensor(array(path)).permute(2, 0, 1) / 255, path.parent.name)
    ),
    "bytes": as_items(lambda path, label: [path.read_bytes(), torch.tensor([label])]),
}


def small_net():
    return nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.Flatten())


def batches_of(root, val_root=None, ckpt_path=None, **settings):
    torch.manual_seed(0)
    data = ImageData(root, val_root, 16, [Augment(copies=2)], 4, **settings)
    runner = trainer(max_epochs=2, callbacks=[batches := Batches(), SaveAt(2)])
    runner.fit(build("SimCLR", small_net()), data, ckpt_path=ckpt_path)
    return batches.seen, list(data.val_dataloader())


def assert_same_batches(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


@pytest.mark.parametrize("storage", ["device", "stream"])
@pytest.mark.parametrize("kind", NAMED | NAMELESS)
def test_the_same_batches_as_a_folder_also_after_a_resume(kind, storage):
    write_splits("d", 6, 2)
    make, settings = (
        (NAMED | NAMELESS)[kind],
        {"storage": storage, "holdout": 0.3, "num_workers": 0},
    )
    if kind in NAMED:  # then the hold-out is the same too
        assert_same_batches(
            batches_of(make("d/train"), **settings), batches_of("d/train", **settings)
        )
    steps, validation = batches_of("d", **settings)
    roots = make("d/train"), make("d/val")
    with_a_worker = batches_of(*roots, **settings | {"num_workers": 1})
    assert_same_batches(with_a_worker, (steps, validation))
    resumed, _ = batches_of(*roots, ckpt_path="2.ckpt", **settings)
    assert_same_batches(resumed, {step: steps[step] for step in range(2, 8)})


@pytest.mark.parametrize("kind", ["table", "parquet", "tar", "arrays"])
def test_bands_from_any_source(kind):
    write_bands("train"), write_bands("val", 2)
    make = NAMED.get(kind, as_items(lambda path, label: (tifffile.imread(path), label)))
    assert_same_batches(batches_of(make("train"), make("val")), batches_of("train", "val"))


class Noise(Dataset):
    """Draws from all three generators."""

    def __init__(self, count: int = 12):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return torch.rand(2, 20, 20) + random.random() + np.random.rand()


@pytest.mark.slow
def test_a_dataset_that_draws_random_numbers_resumes_exactly_with_any_workers():
    steps, _ = batches_of(Noise(), storage="stream")
    resumed, _ = batches_of(Noise(), ckpt_path="2.ckpt", storage="stream", num_workers=2)
    assert_same_batches(resumed, {step: steps[step] for step in range(2, 6)})


def test_fit_takes_a_dataset_and_a_resume_asks_for_it():
    pixels = torch.eye(3).repeat(8, 1)[..., None, None] * 900 + torch.rand(24, 3, 20, 20)
    data = {"root": TensorDataset(pixels, torch.arange(24) % 3), "batch_size": 8}
    result = fit("quickstart", data=data, trainer=SHORT)
    assert result.metrics["val/knn_top1"] == 1
    longer = {"ckpt_path": result.checkpoint, "trainer": {"max_epochs": 3}}
    with pytest.raises(ValueError, match="TensorDataset object> in Python: give it to `fit` again"):
        fit(**longer)
    assert fit(data=data, **longer).metrics["val/knn_top1"] == 1
    embed(result.checkpoint, data["root"], "features.npz")
    assert np.load("features.npz")["paths"].tolist() == [f"item {n}" for n in range(24)]


@pytest.mark.parametrize("kind", ["table", "parquet", "tar"])
def test_commands_resume_from_elsewhere_and_embed(kind, monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("it went online"))
    root = NAMED[kind](write_classes("d", 8))
    run([*tiny(root), "--run_dir=run"])
    for name, images in (("ours", root), ("folder", "d")):
        embed("run/last.ckpt", images, f"{name}.npz")
    assert np.array_equal(np.load("ours.npz")["features"], np.load("folder.npz")["features"])
    os.chdir("d")
    assert (
        run(["--ckpt_path=../run/last.ckpt", "--trainer.max_epochs=2"]).trainer.current_epoch == 2
    )


def ready(root, stage="fit", **settings):
    (data := ImageData(root, image_size=16, batch_size=1, **settings)).setup(stage)
    return data


def test_splits_of_shards_and_of_a_dataset_dict(hugging_face):
    write_splits("d", 4, 2)
    parts = {"train": as_arrow("d/train"), "validation": as_arrow("d/val")}
    parts["test"] = parts["validation"].select([5])
    for split, table in parts.items():
        table.to_parquet(f"test data/data/{split}-00000-of-00001.parquet")
    for root in ("test data", hugging_face.DatasetDict(parts)):
        data = ready(root, "test")
        assert (len(data.splits.train), len(data.splits.val)) == (12, 6)
        assert data.splits.classes == sorted(COLOURS) and data.test_images.labels.tolist() == [2]
    parts["validation"].to_parquet("v/0.parquet")
    assert ready("d/train", val_root="v").splits.val.labels.tolist() == [0, 0, 1, 1, 2, 2]
    parts["train"].select(range(2, 12)).to_parquet("test data/data/train-00000-of-00001.parquet")
    assert len(ready("test data").splits.train) == 10


def test_parquet_with_arrays_paths_or_other_column_names(hugging_face):
    written = write_bands("d")
    labels = [None, *(Path(name).parent.name for name in written)][: len(written)]
    kinds = {
        "scan": hugging_face.Array3D((5, 20, 20), "uint16"),
        "kind": hugging_face.Value("string"),
    }
    columns = {"scan": list(written.values()), "kind": labels}
    hugging_face.Dataset.from_dict(columns, hugging_face.Features(kinds)).to_parquet("a.parquet")
    hugging_face.Dataset.from_dict({"path": list(written), "label": labels}).to_parquet("b.parquet")
    with pytest.raises(ValueError, match=r"data\.image_column to one of scan, kind"):
        ready("a.parquet")
    assert "label_column could be one of kind" in str(
        ready("a.parquet", image_column="scan").splits
    )
    for data in (ready("a.parquet", image_column="scan", label_column="kind"), ready("b.parquet")):
        picture = data.splits.train.picture(0).values
        assert picture.dtype == np.uint16 and np.array_equal(
            picture[..., 4], written["d/a/0.tif"][4]
        )
        assert data.splits.classes == ["a", "b"] and data.splits.train.labels[0] == -1


def test_listed_targets_are_used_only_if_the_items_agree():
    folder = ImageFolder(write_classes("d", 4))
    (subset := Subset(folder, range(11, -1, -1))).targets = folder.targets
    splits = ready(subset, val_root=subset).splits
    assert splits.train.labels.tolist() == folder.targets[::-1]


class Scans(Noise):
    def __getitem__(self, index):
        if index == 3 or self.count == 1:
            raise KeyError("PixelData")
        return np.full((8, 8), index, np.int16), index % 2


def test_what_is_wrong_with_a_source_is_named(monkeypatch):
    with pytest.warns(UserWarning, match="item 3: KeyError: 'PixelData'"):
        assert "item 3" not in names(ready(Scans()).splits.train)
    with pytest.raises(KeyError):
        ready(Scans(1))
    with pytest.raises(TypeError, match="must have a length and items by number"):
        ready(ChainDataset([]))
    with pytest.raises(
        ValueError, match=r"a label is one whole number or one text.*labelled to false"
    ):
        ready(pairs := TensorDataset(torch.rand(4, 3, 8, 8), torch.rand(4, 8, 8)))
    assert len(ready(pairs, labelled=False).splits.train) == 4
    with pytest.raises(ValueError, match="label_column need a table"):
        ready(write_classes("d", 2), label_column="kind")
    Path("a.parquet").write_text("no table")
    with pytest.raises(ValueError, match=r"cannot read a\.parquet"):
        ready("a.parquet")
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install 'layerwise\[datasets\]'"):
        ready("a.parquet")


@pytest.mark.slow
def test_two_processes_see_what_one_does_and_resume_exactly(monkeypatch):
    write_bands("d", side=60)
    roots = ["d", as_table("d"), str(as_parquet("d")), as_tar("d")]
    roots.append([(str(path), label) for path, label in NAMED["paths"]("d")])
    monkeypatch.setenv("ROOTS", json.dumps(roots))
    monkeypatch.setenv("HF_DATASETS_CACHE", str(Path.cwd() / "hugging-face"))
    result = last_json(on_two_ranks(Path(__file__).with_name("two_ranks.py")))
    alone, (first, second) = result["alone"], (rank[0][0] for rank in result["ranks"])
    assert [a + b for a, b in zip(first["labels"], second["labels"], strict=True)] == alone[
        "labels"
    ]
    for rank in result["ranks"]:
        for unbroken, resumed in rank:
            assert unbroken == rank[0][0] and resumed["views"] == unbroken["views"][2:]
            assert unbroken["inputs"] == alone["inputs"]
            assert unbroken["metrics"] == pytest.approx(alone["metrics"], rel=1e-4)
