"""A stored run keeps its split, and a stored model without a list of its images says so."""

import json
import shutil
from pathlib import Path

import pytest

from recipes.augment import Augment
from recipes.data import ImageData
from recipes.evaluate import evaluate
from recipes.methods import Supervised
from tests import images
from tests.images import names, run
from tests.modules import trainer
from tests.released.supervised_runs import write_parts

STORED = Path(__file__).parent / "format-2/supervised"
HELD = json.loads((STORED / "held.json").read_text())
pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture
def fair():
    """The held-out images whose part has no shot in training."""
    write_parts()
    trained = {str(path) for path in Path("images").glob("*/*")} - set(HELD)
    parts = {name.partition("_")[0] for name in trained}
    fair = [name for name in HELD if name.partition("_")[0] not in parts]
    assert 0 < len(fair) < len(HELD)
    return fair


def test_a_resume_keeps_the_split_and_scores_no_copy(fair, changes):
    shutil.copytree(STORED, "run", ignore=shutil.ignore_patterns("export", "held.json"))
    for epochs in (2, 3):
        val = run(["--run_dir=run", f"--trainer.max_epochs={epochs}"]).datamodule.splits.val
        assert (names(val), names(val.labelled())) == (HELD, fair)
    assert not [line for line in changes if "images" in line]
    # Its score counted the copies, so no later one could be compared with it.
    assert Path("run/earlier-best-1.ckpt").read_bytes() == (STORED / "best.ckpt").read_bytes()


def test_so_does_a_resume_under_ones_own_trainer(fair):
    model = Supervised.load_from_checkpoint(STORED / "last.ckpt")
    data = ImageData("images", image_size=16, views=[Augment()], batch_size=8, holdout=0.3)
    trainer(max_epochs=2).fit(model, data, ckpt_path=STORED / "last.ckpt")
    assert (names(data.splits.val), names(data.splits.val.labelled())) == (HELD, fair)


@pytest.mark.parametrize("name", ["last.ckpt", "best.ckpt", "export"])
def test_a_model_without_a_list_is_scored_on_what_it_is_given_and_says_so(name, capsys):
    new = images.write_parts("new", range(100, 110))
    result = evaluate(STORED / name, new, save="made from it")
    assert result["classifier_images"] == result["knn_images"] == 10
    assert "(trained on unknown images)" in capsys.readouterr().out
    later = evaluate("made from it", images.write_parts("later", range(200, 210)))
    assert later["classifier_images"] == 10 and not later["trained_on_known_images"]
