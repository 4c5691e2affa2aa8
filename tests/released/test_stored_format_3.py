"""What commit b40dd07 stored opens and continues, and passes on no more than digests."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import set_state_dict

from recipes.encoder import Encoder
from recipes.evaluate import evaluate
from recipes.export import export
from recipes.methods import Supervised
from recipes.predict import predict
from tests.images import folder_of, names, run
from tests.recipes.run.test_leaks import digest_of, lists_of
from tests.released import format_3
from tests.released.format_3 import FINETUNE, IMAGES, STEPS, STOPPED_AT, write_images
from tests.released.test_stored_runs import assert_reaches_the_stored_weights

STORED = Path(__file__).parent / "format-3/stopped"
HELD = torch.load(STORED / "finetune/reached.pt", weights_only=True)["held"]
pytestmark = pytest.mark.usefixtures("no_report")


def assert_holds_only_digests(file):
    digests = {digest_of(path) for path in Path("parts").glob("*/*")}
    lists = {name: v for name, v in lists_of(file).items() if not name.endswith(("ates", "opies"))}
    assert lists and all(set(values.tolist()) <= digests for values in lists.values())


@pytest.mark.parametrize("words", [FINETUNE, []], ids=["the old command", "its folder"])
def test_a_run_keeps_its_hold_out_and_continues_as_it_would_have(words, changes):
    write_images()
    shutil.copytree(STORED / "finetune", "run")
    runner = run(["--run_dir=run", *words])
    assert runner.trainer.global_step == STEPS and changes == []
    assert names(runner.datamodule.splits.val.labelled()) == HELD
    assert_reaches_the_stored_weights(runner.model.state_dict(), STORED / "finetune")
    assert sorted(file.name for file in Path("run").glob("*.ckpt")) == ["best.ckpt", "last.ckpt"]
    for file in Path("run").glob("*.ckpt"):
        assert_holds_only_digests(file)


def test_its_best_weights_come_along_to_a_new_folder_without_the_rest():
    write_images()
    frozen = "--model.optimization.optimizer.lr=0", "--trainer.limit_val_batches=0"
    best = folder_of(run([f"--ckpt_path={STORED / 'finetune/last.ckpt'}", *frozen])) / "best.ckpt"
    assert_holds_only_digests(best)
    now, then = (torch.load(path) for path in (best, STORED / "finetune/best.ckpt"))
    assert now["best"] == then["best"]
    torch.testing.assert_close(now["state_dict"], then["state_dict"], rtol=0, atol=0)


def test_a_bare_state_dict_passes_on_only_digests():
    write_images()
    old = torch.load(STORED / "finetune/last.ckpt")["state_dict"]
    model = Supervised.load_from_checkpoint(STORED / "finetune/last.ckpt")
    model.load_state_dict(old)
    torch.save({"state_dict": model.state_dict()}, "weights.ckpt")
    assert_holds_only_digests(Path("weights.ckpt"))


@pytest.mark.parametrize("name", ["export", "classifier"])
def test_a_model_gives_its_stored_answers(name):
    encoder, logits = Encoder.load(STORED / name), torch.load(STORED / "logits.pt")[name]
    torch.testing.assert_close(
        encoder.classifier(encoder.model(IMAGES)), logits, atol=1e-3, rtol=1e-3
    )
    predict(STORED / name, write_images(), "now.csv", num_workers=0)
    now, then = (
        np.loadtxt(path, str, delimiter=",", skiprows=1)
        for path in ("now.csv", STORED / f"{name}.csv")
    )
    assert np.array_equal(now[:, :2], then[:, :2])
    np.testing.assert_allclose(now[:, 2].astype(float), then[:, 2].astype(float), atol=1e-3)


@pytest.mark.parametrize("name", ["export", "classifier", "finetune/best.ckpt"])
def test_a_model_still_knows_its_images_and_its_new_export_holds_only_their_digests(name):
    trained = {str(path) for path in write_images().glob("*/*")} - set(HELD)
    export(STORED / name, "again")
    digests = load_file("again/trained_on.safetensors")["classifier"].tolist()
    assert digests == sorted(map(digest_of, trained))
    for model in (STORED / name, "again"):
        assert evaluate(model, "parts")["classifier_images"] == len(HELD)


def test_a_mixins_checkpoint_continues_in_mid_epoch(changes):
    model = format_3.train_mixin(ckpt_path=STORED / "mixin/last.ckpt")
    assert_reaches_the_stored_weights(model.state_dict(), STORED / "mixin")
    assert changes == []


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", format_3.OPTIMIZERS)
def test_a_plain_loop_continues_from_its_distributed_checkpoint(name):
    model, optimizer, train = format_3.plain_loop(name)
    folder = STORED / "distributed" / name
    dcp.load(state := format_3.loop_state(model, optimizer), checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    train(STEPS - STOPPED_AT)
    reached = torch.load(folder / "reached.pt")
    torch.testing.assert_close(model.state_dict(), reached, atol=1e-4, rtol=1e-3)
