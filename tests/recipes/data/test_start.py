"""What a run reads before its first step is shared among its ranks, and not read at a resume."""

from pathlib import Path

import pytest

from recipes.augment import Augment
from recipes.data import ImageData
from tests.images import blocks, names, run, tiny, write_parts
from tests.modules import trainer
from tests.processes import last_json, on_two_ranks
from tests.recipes.data import counted_reads
from tests.recipes.method_cases import build

pytestmark = pytest.mark.usefixtures("no_report")
SAMPLES = 100  # images that a start looks at in any case, with its first batches


@pytest.mark.parametrize("is_given", [False, True])
def test_a_resume_does_not_read_the_images_again(is_given, changes):
    (first, scored), (again, same) = (counted_reads.start(is_given, steps) for steps in (1, 2))
    assert first >= 700 and again < SAMPLES
    assert scored == same and not [line for line in changes if "images" in line]
    assert len(scored) == 100 if is_given else 40 < len(scored) < 100


@pytest.mark.parametrize("is_given", [False, True])
def test_nor_does_one_under_ones_own_trainer(is_given):
    read = []
    for path in (None, "a.ckpt"):
        sets = counted_reads.data_sets(is_given)
        data = ImageData(
            **sets, image_size=16, views=[Augment()], batch_size=8, num_workers=0, storage="stream"
        )
        runner = trainer(max_steps=len(read) + 1, limit_val_batches=0)
        runner.fit(build("Supervised"), data, ckpt_path=path)
        runner.save_checkpoint("a.ckpt")
        read.append(sum(len(one.reads) for one in sets.values()))
    assert read[0] >= 700 and read[1] < SAMPLES


@pytest.mark.slow
def test_two_ranks_read_half_each_and_find_the_split_of_one_process():
    ranks = last_json(on_two_ranks(counted_reads.__file__))
    alone = [counted_reads.start(is_given, 1)[1] for is_given in (False, True)]
    for runs in ranks:
        for expected, (first, again) in zip(alone, (runs[:2], runs[2:]), strict=True):
            assert 350 <= first[0] < 350 + SAMPLES and again[0] < SAMPLES
            assert first[1] == again[1] == expected


def test_a_file_that_changed_during_a_stop_is_read_again(changes):
    write_parts("d/train", range(40))
    write_parts("d/val", range(100, 130))
    words = tiny("d", "--run_dir=run")
    assert len(run(words).datamodule.splits.val.labelled()) == 30
    blocks(0).save("d/val/a/part104_0.png")
    scored = names(run([*words, "--trainer.max_epochs=2"]).datamodule.splits.val.labelled())
    assert len(scored) == 29 and "d/val/a/part104_0.png" not in scored
    assert "1 gone" in changes[0]


def test_renamed_images_keep_their_side_of_a_hold_out():
    words = tiny(write_parts("d", range(60)), "--run_dir=run", "--data.holdout=0.3")
    before = names(run([*words, "--model.probe=false"]).datamodule.splits.val)
    for path in list(Path("d").glob("*/*")):
        path.rename(path.with_name(path.name.replace("part", "piece")))
    after = names(run([*words, "--trainer.max_epochs=2"]).datamodule.splits.val)
    assert after == [name.replace("part", "piece") for name in before]


def test_a_run_does_not_search_a_given_split(monkeypatch):
    write_parts("d/train", range(20), shots=2)
    write_parts("d/val", range(20, 30), shots=2)
    monkeypatch.setattr("recipes.data.splitter.copy_keys", None)
    monkeypatch.setattr("recipes.data.loaders.thumbnails.thumbnail", None)
    assert len(run(tiny("d")).datamodule.splits.val.labelled()) == 20
