"""A stored run keeps its hold-out and its pixel values."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from recipes.augment import Augment
from recipes.data import ImageData
from recipes.embed import embed
from recipes.methods import SimCLR
from tests.images import folder_of, run
from tests.modules import SaveAt, trainer
from tests.released.folder_runs import COMMAND, STEPS, STOPPED_AT, Seen, write_folder

HERE = Path(__file__).parent
MIXED, BANDS = HERE / "0.1.0/mixed", HERE / "format-2/bands"
pytestmark = [pytest.mark.usefixtures("no_report"), pytest.mark.filterwarnings("ignore:.*flat")]


def assert_saw_the_same(seen, stored, first=STOPPED_AT):
    then = torch.load(stored / "seen.pt", weights_only=True)
    assert seen.held == then["held"]
    torch.testing.assert_close(seen.batches, {s: then["batches"][s] for s in range(first, STEPS)})


@pytest.mark.parametrize("stored", [MIXED, BANDS], ids=lambda path: path.name)
def test_through_this_resume_and_the_next(stored):
    write_folder(stored.name)
    run([f"--ckpt_path={stored / 'stopped.ckpt'}"], seen := Seen(), SaveAt(4))
    assert_saw_the_same(seen, stored)
    run([*COMMAND, "--ckpt_path=4.ckpt"], seen := Seen())
    assert_saw_the_same(seen, stored, first=4)


@pytest.mark.filterwarnings("ignore:skipped|callbacks used to create")
def test_under_a_trainer_of_ones_own():
    write_folder("mixed")
    views = [Augment(copies=2, crop_scale=(0.5, 1), flip=0, jitter=(0.8, 0.8, 0.8, 0))]
    data = ImageData("images", None, 24, views, 8, holdout=0.25, max_bad_share=0.9)
    model = SimCLR.load_from_checkpoint(path := MIXED / "stopped.ckpt")
    trainer(max_steps=STEPS, callbacks=[seen := Seen()]).fit(model, data, ckpt_path=path)
    assert_saw_the_same(seen, MIXED)

    trainer().validate(SimCLR.load_from_checkpoint(path), data := ImageData("images", holdout=0.25))
    assert [Path(data.splits.val.name(i)).name for i in range(9)] == seen.held


@pytest.mark.filterwarnings("ignore:skipped")
def test_a_new_range_leaves_the_hold_out_and_a_new_run_starts_afresh():
    write_folder("mixed")
    more = "--data.intensity=[0,4095]", "--data.max_bad_share=0.5"
    resumed = run([f"--ckpt_path={MIXED / 'stopped.ckpt'}", *more, "--trainer.max_steps=3"])
    cli = run([f"--ckpt_path={folder_of(resumed) / 'last.ckpt'}", "--trainer.max_steps=4"])
    held = torch.load(MIXED / "seen.pt", weights_only=True)["held"]
    readable = [name for name in held if int(name.removesuffix(".tif")) % 4 != 1]
    val = cli.datamodule.splits.val
    assert [Path(val.name(index)).name for index in range(len(val))] == readable
    assert cli.model.inputs.ranges == [0, 4095]

    fresh = run([*COMMAND, more[1], f"--model.pretrained={MIXED / 'stopped.ckpt'}"])
    assert "hold-out by name" in str(fresh.datamodule.splits) and not fresh.model.inputs.legacy


def test_embed_keeps_an_old_encoders_scale_and_says_when_that_is_dim():
    for name in ("deep", "plain"):
        Path(name).mkdir()
    for index, values in enumerate(np.random.default_rng(0).integers(4096, size=(4, 24, 24))):
        Image.fromarray(values.astype(np.uint16)).save(f"deep/{index}.tif")
        Image.fromarray(np.rint(values / 257).astype(np.uint8)).save(f"plain/{index}.png")
    with pytest.warns(UserWarning, match=r"small part of .*\[0,65535\].*--intensity"):
        embed(MIXED / "stopped.ckpt", "deep", "deep.npz")
    embed(MIXED / "stopped.ckpt", "plain", "plain.npz")
    assert np.array_equal(np.load("deep.npz")["features"], np.load("plain.npz")["features"])
