"""Large originals, decoded once."""

import os
import shutil
import time
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from recipes.augment import Augment
from recipes.data import ImageData
from tests.images import DAMAGE, Batches, cached_count, packs, write_bands, write_image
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
    return {path: path.read_bytes() for path in packs("c")}


def test_each_image_is_reduced_once_and_then_read_from_the_cache(monkeypatch):
    images, written = ready(), entries()
    assert ready(num_workers=1) and entries() == written and cached_count("c") == 12
    expected = np.array(Image.open("d/0.png").resize((48, SIDE), Image.Resampling.BILINEAR))
    monkeypatch.setattr(Image, "open", None)
    np.testing.assert_allclose(images.read(0).permute(1, 2, 0).int(), expected, atol=1)


def test_high_depth_bands_and_small_images_are_kept_exactly():
    write_bands("bands")
    cached, plain = (batches_of(root="bands", cache_dir=folder) for folder in ("c", None))
    torch.testing.assert_close(cached, plain, atol=0, rtol=0)
    assert cached_count("c") == 16


def test_a_changed_file_or_setting_is_decoded_anew():
    for colour in (10, 200):
        Image.new("RGB", (192, 128), (colour,) * 3).save("d/0.bmp")
        os.utime("d/0.bmp", (0, 0))  # as a copy may keep it
        assert (ready().read(0) == colour).all()
        time.sleep(0.02)  # the clock that stamps files is coarse
    assert cached_count("c") == 14
    torch.testing.assert_close(ready(intensity=[0, 400]).read(0), torch.full((3, SIDE, 48), 0.5))


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def size():
    return sum(map(len, entries().values()))


def test_the_limit_holds_and_changes_no_batch():
    whole = batches_of()
    Path("c/layerwise-cache/notes.pack.txt").write_text("the user's own")
    with pytest.warns(UserWarning, match=r"holds 8 of 12 images.*data\.cache_gb"):
        assert_same(batches_of(cache_gb=45e-6), whole)
    assert size() <= 45_000
    old = entries()
    write_bands("other", count=2, bands=2)
    ready(root="other", cache_gb=45e-6, labelled=False)
    assert len(old.keys() & entries().keys()) == 1 and size() <= 45_000
    assert Path("c/layerwise-cache/notes.pack.txt").exists()


def test_a_limit_without_a_cache_is_an_error():
    with pytest.raises(ValueError, match=r"cache_gb limits a cache: give data\.cache_dir"):
        ready(cache_dir=None, cache_gb=1)


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_changes_no_batch_and_is_made_good(damage, monkeypatch):
    whole = batches_of()
    for pack in packs("c"):
        DAMAGE[damage](pack)
    assert_same(batches_of(), whole)
    images = ready()
    monkeypatch.setattr(Image, "open", None)
    assert len([images.read(index) for index in range(12)]) == 12


def test_it_may_be_deleted_while_it_is_filled_and_used(monkeypatch):
    whole, opened, really_open = batches_of(cache_dir="other"), count(), Image.open

    def deleting(*arguments, **settings):
        if next(opened) % 7 == 6:
            shutil.rmtree("c", ignore_errors=True)
        return really_open(*arguments, **settings)

    monkeypatch.setattr(Image, "open", deleting)
    assert_same(batches_of(num_workers=0), whole)


def test_no_link_is_followed():
    ready()
    (pack,) = packs("c")
    Path("mine").mkdir()
    pack.rename(theirs := Path("mine", pack.name))
    content = theirs.read_bytes()
    pack.symlink_to(theirs.resolve())
    pack.with_name("zz").symlink_to(Path("mine").resolve())
    with pytest.warns(UserWarning, match="holds 4 of 12"):
        ready(cache_gb=2e-5)
    Path("linked").mkdir()
    Path("linked/layerwise-cache").symlink_to("../mine")
    with pytest.raises(ValueError, match="layerwise-cache is a link"):
        ready(cache_dir="linked")
    assert list(Path("mine").iterdir()) == [theirs] and theirs.read_bytes() == content


def test_a_lock_whose_holder_makes_no_progress_is_passed_over(monkeypatch):
    """As one that a killed process has left on a disk without flock."""
    monkeypatch.setattr("recipes.data.cache.folder._PATIENCE_SECONDS", 0.1)
    entries = ready().cache.entries
    DAMAGE["deleted"](*packs("c"))
    with entries.filling():
        ready()
    assert cached_count("c") == 12


@pytest.mark.slow
def test_a_killed_build_goes_on_and_two_at_once_share_the_work():
    code = (
        "import os, sys; from tests.recipes.data.test_cache import ready, packs\n"
        "def watch(event, about):\n"
        "    if event == 'open' and about[0] == 'd/5.png' and packs('c'): os.kill(os.getpid(), 9)\n"
        "if sys.argv[1:]: sys.addaudithook(watch)\n"
        "ready(num_workers=0)"
    )
    assert Forked("-c", code, "dies").wait() == -9
    finished = entries()
    assert cached_count("c") == 4
    both = [Forked("-c", code) for _ in range(2)]
    assert [process.wait() for process in both] == [0, 0]
    assert cached_count("c") == 12 and finished.items() <= entries().items()
    assert_same(batches_of(), batches_of(cache_dir="fresh"))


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
    assert len(ready(root=sorted(Path("d").iterdir()))) == cached_count("c") == 12
