"""A stored run on a folder keeps its pixel values, and never validates on what it trained on."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from recipes.embed import embed
from recipes.evaluate import evaluate
from tests.images import folder_of, names, run
from tests.modules import SaveAt
from tests.released.folder_runs import COMMAND, STEPS, STOPPED_AT, Seen, write_folder
from tests.released.labelled_runs import write_table

HERE = Path(__file__).parent
MIXED, BANDS = HERE / "0.1.0/mixed/stopped.ckpt", HERE / "format-2/bands/stopped.ckpt"
pytestmark = [pytest.mark.usefixtures("no_report"), pytest.mark.filterwarnings("ignore:.*flat")]


def test_the_same_batches_through_this_resume_and_the_next():
    write_folder("bands")
    then = torch.load(BANDS.with_name("seen.pt"), weights_only=True)
    for first, words in [
        (STOPPED_AT, [f"--ckpt_path={BANDS}"]),
        (4, [*COMMAND, "--ckpt_path=4.ckpt"]),
    ]:
        run(words, seen := Seen(), SaveAt(4))
        assert seen.held == then["held"]
        torch.testing.assert_close(
            seen.batches, {s: then["batches"][s] for s in range(first, STEPS)}
        )


def test_a_run_with_an_unrecorded_hold_out_continues_without_validation(capsys):
    write_folder("mixed")
    first = run([f"--ckpt_path={MIXED}", "--trainer.max_steps=4"])
    second = run([*COMMAND, f"--ckpt_path={folder_of(first) / 'last.ckpt'}"])
    assert second.trainer.global_step == STEPS
    assert capsys.readouterr().out.count("may have trained on any image") == 2
    for resumed in (first, second):
        assert resumed.datamodule.splits.val is None and len(resumed.datamodule.splits.train) == 37
        assert not [name for name in resumed.trainer.callback_metrics if name.endswith("top1")]


def test_it_reads_16_bits_and_pages_as_it_did():
    write_folder("mixed")
    train = run([f"--ckpt_path={MIXED}", "--trainer.max_steps=3"]).datamodule.splits.train
    for name, top in (("images/c/2.tif", 65535), ("images/b/1.tif", 255)):
        expected = np.rint(np.asarray(Image.open(name)) / top * 255)
        assert np.array_equal(train.read(names(train).index(name)), [expected] * 3)


def test_its_model_is_scored_on_what_it_is_given_and_says_so():
    write_folder("mixed")
    result = evaluate(MIXED, "images", max_bad_share=0.5)
    assert (result["classifier_images"], result["classifier_fitted_on"]) == (37, "unknown images")


@pytest.mark.filterwarnings("ignore:skipped")
def test_a_new_range_applies_and_a_new_run_starts_afresh():
    write_folder("mixed")
    resumed = run([f"--ckpt_path={MIXED}", "--data.intensity=[0,4095]", "--trainer.max_steps=3"])
    again = run([f"--ckpt_path={folder_of(resumed) / 'last.ckpt'}", "--trainer.max_steps=4"])
    assert again.model.inputs.ranges == [0, 4095] and again.datamodule.splits.val is None
    fresh = run(
        [
            *COMMAND,
            "--data.max_bad_share=0.5",
            f"--model.pretrained={MIXED}",
            "--model.backbone=resnet_mini",
        ]
    )
    assert fresh.datamodule.splits.val and not fresh.model.inputs.declared_depth


def test_embed_keeps_an_old_encoders_scale_and_says_when_that_is_dim():
    for name in ("deep", "plain"):
        Path(name).mkdir()
    for index, values in enumerate(np.random.default_rng(0).integers(4096, size=(4, 24, 24))):
        Image.fromarray(values.astype(np.uint16)).save(f"deep/{index}.tif")
        Image.fromarray(np.rint(values / 257).astype(np.uint8)).save(f"plain/{index}.png")
    with pytest.warns(UserWarning, match=r"small part of .*\[0,65535\].*as intensity"):
        embed(MIXED, "deep", "deep.npz")
    embed(MIXED, "plain", "plain.npz")
    assert np.array_equal(np.load("deep.npz")["features"], np.load("plain.npz")["features"])


def test_a_run_keeps_its_classes_its_unlabelled_images_and_its_best(changes):
    write_table()
    shutil.copytree(stored := HERE / "format-2/table", "run")
    data = run(["--run_dir=run", "--trainer.max_epochs=2"]).datamodule
    assert data.splits.classes == ["10", "2"] and (data.splits.train.labels == -1).sum() == 8
    assert not [line for line in changes if "images" in line]
    (best,) = Path("run").glob("*best*")
    now, then = (torch.load(path)["state_dict"] for path in (best, stored / "best.ckpt"))
    torch.testing.assert_close(now, then, rtol=0, atol=0)
