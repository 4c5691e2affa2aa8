"""Large originals, decoded once."""

import os
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from recipes.augment import Augment
from recipes.data import ImageData
from tests.images import Batches, write_bands, write_image
from tests.modules import trainer
from tests.processes import Forked
from tests.recipes.method_cases import build

SIDE = 32  # twice the input's, which is more than these views need
VIEWS = [Augment(copies=2, crop_scale=(0.5, 1))]


@pytest.fixture(autouse=True)
def _photos():
    for number in range(12):
        write_image(f"d/{number}.png", (20 * number,) * 3, size=(192, 128), seed=number)


def data(root="d", **settings):
    return ImageData(root, None, 16, VIEWS, 4, **{"storage": "stream", "cache_dir": "c"} | settings)


def ready(**settings):
    (images := data(**settings)).setup("fit")
    return images.splits.train


def batches_of(**settings):
    trainer(max_epochs=1, callbacks=[batches := Batches()]).fit(build("SimCLR"), data(**settings))
    return batches.seen


def entries():
    return {path: path.stat().st_mtime_ns for path in Path("c").rglob("*.npy*")}


def test_each_image_is_reduced_once_and_then_read_from_the_cache(monkeypatch):
    images, written = ready(), entries()
    assert ready(num_workers=1) and entries() == written and len(written) == 12
    expected = np.array(Image.open("d/0.png").resize((48, SIDE), Image.Resampling.BILINEAR))
    monkeypatch.setattr(Image, "open", None)
    np.testing.assert_allclose(images.read(0).permute(1, 2, 0).int(), expected, atol=1)


def test_high_depth_bands_and_small_images_are_kept_exactly():
    write_bands("bands")
    cached, plain = (batches_of(root="bands", cache_dir=folder) for folder in ("c", None))
    torch.testing.assert_close(cached, plain, atol=0, rtol=0)
    assert len(entries()) == 16


def test_a_changed_file_or_setting_is_decoded_anew():
    for colour in (10, 200):
        Image.new("RGB", (192, 128), (colour,) * 3).save("d/0.bmp")
        os.utime("d/0.bmp", (0, 0))  # as a copy may keep it
        assert (ready().read(0) == colour).all()
        time.sleep(0.02)  # the clock that stamps files is coarse
    assert len(entries()) == 14
    torch.testing.assert_close(ready(intensity=[0, 400]).read(0), torch.full((3, SIDE, 48), 0.5))


def test_the_limit_holds_and_changes_no_batch():
    whole = batches_of()
    Path("c/notes.npy").write_text("the user's own")
    with pytest.warns(UserWarning, match=r"holds 5 of 12 images.*data\.cache_gb"):
        torch.testing.assert_close(batches_of(cache_gb=45e-6), whole, atol=0, rtol=0)
    assert sum(path.stat().st_size for path in entries()) <= 45_000

    old = entries().keys() - {Path("c/notes.npy")}
    write_bands("other", count=2, bands=2)
    ready(root="other", cache_gb=30e-6, labelled=False)
    assert len(old & entries().keys()) == 1 and Path("c/notes.npy").exists()


def test_damaged_entries_are_passed_over_and_written_anew():
    whole = batches_of()
    first, second, *_ = entries()
    content = first.read_bytes()
    first.write_bytes(content[:500])
    second.write_bytes(b"")
    torch.testing.assert_close(batches_of(), whole, atol=0, rtol=0)
    assert ready() and first.read_bytes() == content


@pytest.mark.slow
def test_a_killed_build_goes_on_and_two_may_run_at_once():
    code = (
        "import os, sys; from tests.recipes.data.test_cache import ready, entries\n"
        "if sys.argv[1:]: os.fsync = lambda _: len(entries()) > 5 and os.kill(os.getpid(), 9)\n"
        "ready()"
    )
    assert Forked("-c", code, "dies").wait() == -9
    finished = {path: stamp for path, stamp in entries().items() if path.suffix == ".npy"}
    assert len(finished) == 5 and len(entries()) == 6
    both = [Forked("-c", code) for _ in range(2)]
    assert [process.wait() for process in both] == [0, 0]
    assert len(entries()) == 12 and finished.items() <= entries().items()
    torch.testing.assert_close(batches_of(), batches_of(cache_dir="fresh"), atol=0, rtol=0)


def test_a_cache_inside_the_folder_is_no_class():
    assert len(ready(cache_dir="d")) == len(ready(cache_dir="d")) == 12


def test_it_is_suggested_only_where_it_would_pay():
    write_bands("small")
    lines = []
    for settings in ({}, {"cache_dir": "c"}, {"storage": "auto"}, {"root": "small"}):
        (images := data(**{"cache_dir": None} | settings)).setup("fit")
        lines.append(images.describe()["Images"])
    assert ["data.cache_dir" in line for line in lines] == [True, False, False, False]


def test_a_dataset_whose_changes_cannot_be_seen_is_an_error():
    with pytest.raises(ValueError, match="cache_dir needs files or shards"):
        ready(root=[np.zeros((8, 8))] * 4)
    assert len(ready(root=sorted(Path("d").iterdir()))) == len(entries()) == 12
