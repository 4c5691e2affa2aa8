"""What commit fe1a00a stored opens, continues and gives the same features."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from recipes import methods
from recipes.embed import embed
from recipes.predict import predict
from tests.images import run, runner_for
from tests.released.format_2 import COMMANDS, STEPS, train_tagger, write_images
from tests.released.test_stored_runs import assert_reaches_the_stored_weights

STORED = Path(__file__).parent / "format-2/stopped"
pytestmark = pytest.mark.usefixtures("no_report")


@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.parametrize("how", ["the old command", "its folder"])
def test_a_run_continues_as_it_would_have(name, how, changes):
    write_images()
    shutil.copytree(STORED / name, "run")
    runner = run(["--run_dir=run", *(COMMANDS[name] if how == "the old command" else [])])
    assert runner.trainer.global_step == STEPS and changes == []
    assert_reaches_the_stored_weights(runner.model.state_dict(), STORED / name)


def test_a_muon_run_continues_in_the_precision_of_any_processor(muon_precision):
    """Its weights were reached in float32, and bfloat16 rounds each step by some percent."""
    write_images()
    shutil.copytree(STORED / "muon", "run")
    weights = run(["--run_dir=run"]).model.state_dict()
    if muon_precision == "bfloat16":
        with pytest.raises(AssertionError):
            assert_reaches_the_stored_weights(weights, STORED / "muon", 1e-4)
    limit = {"float32": 0.01, "bfloat16": 0.15}[muon_precision]
    assert_reaches_the_stored_weights(weights, STORED / "muon", limit)


@pytest.mark.parametrize("name", COMMANDS)
def test_its_encoder_gives_the_same_features(name):
    embed(STORED / name / "last.ckpt", write_images(), "out.npz", num_workers=0)
    then = torch.load(STORED / name / "reached.pt", weights_only=True)["features"]
    np.testing.assert_allclose(np.load("out.npz")["features"][:8], then, atol=1e-4)


def test_old_defaults_hold_for_what_was_stored_with_them():
    write_images()
    first = Path(__file__).parent / "0.1.0/mocov3"
    models = [
        methods.MoCoV3.load_from_checkpoint(f / "last.ckpt") for f in (first, STORED / "teacher")
    ]
    models.append(runner_for([f"--config={first / 'config.yaml'}"]).model)
    assert all(model.predictor[-1].bias is not None for model in models)
    assert (
        runner_for([f"--config={STORED / 'muon/config.yaml'}"]).settings["data"][
            "global_batch_size"
        ]
        == 16
    )


def test_a_saved_classifier_predicts_the_same():
    predict(STORED / "classifier", write_images(), "now.csv", num_workers=0)
    now, then = (
        np.loadtxt(path, str, delimiter=",", skiprows=1)
        for path in ("now.csv", STORED / "predictions.csv")
    )
    assert np.array_equal(now[:, :2], then[:, :2])
    np.testing.assert_allclose(now[:, 2].astype(float), then[:, 2].astype(float), atol=1e-3)


def test_a_mixins_checkpoint_with_layer_decay_continues(changes):
    model = train_tagger(ckpt_path=STORED / "layer_decay/last.ckpt")
    assert_reaches_the_stored_weights(model.state_dict(), STORED / "layer_decay")
    assert changes == []
