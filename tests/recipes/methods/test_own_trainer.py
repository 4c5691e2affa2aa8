"""A method and ImageData under a Trainer of the user's own."""

import pickle
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch import seed_everything
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

from recipes.augment import Augment, normalise
from recipes.data import ImageData, read_image
from recipes.encoder import Encoder
from recipes.fit import fit
from recipes.methods import SimCLR, Supervised
from tests.backbones import Quadrants
from tests.images import write_classes, write_image, write_splits
from tests.modules import SaveAt, trainer
from tests.optimizer_cases import assert_same
from tests.recipes.method_cases import HEADS, build
from toolkit import Optimization, Refusal, WarmupCosine
from toolkit.optim import LARS

OPTIMIZATION = Optimization(partial(LARS, lr=0.5), WarmupCosine(warmup_steps=2), "linear")
PLAIN = [Augment(jitter_probability=0, grey=0)]


def simclr(images, *callbacks, ckpt_path=None, **settings):
    model = SimCLR(OPTIMIZATION, "resnet_mini", **HEADS)
    data = ImageData(images, image_size=16, batch_size=8, eval_crop=0.9)
    trainer(max_epochs=2, callbacks=list(callbacks), **settings).fit(
        model, data, ckpt_path=ckpt_path
    )
    return model.state_dict().values()


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("seed", [torch.manual_seed, seed_everything])
@pytest.mark.slow
def test_it_is_the_same_run_as_fits(seed, images):
    run = fit(
        seed_everything=5,
        model={
            "class_path": SimCLR,
            "optimization": OPTIMIZATION,
            "backbone": "resnet_mini",
            **HEADS,
        },
        data={"root": images, "image_size": 16, "batch_size": 8},
        trainer={"max_epochs": 2, "accelerator": "cpu", "enable_progress_bar": False},
    )
    seed(5)
    ours = simclr(images, SaveAt(6), num_sanity_val_steps=2)
    assert_same(ours, torch.load(run.checkpoint, weights_only=True)["state_dict"].values())
    assert torch.initial_seed() == 5
    encoder = Encoder.load("6.ckpt")
    assert (encoder.image_size, encoder.eval_crop) == (16, 0.9)
    assert SimCLR.load_from_checkpoint("6.ckpt").image_size == 16


def test_a_resume_keeps_the_seed_of_its_batches_unless_told_another(images):
    torch.manual_seed(5)
    unbroken = simclr(images, SaveAt(2))
    torch.seed()  # as in a new process
    assert_same(simclr(images, ckpt_path="2.ckpt"), unbroken)
    seed_everything(6)
    assert not all(map(torch.equal, simclr(images, ckpt_path="2.ckpt"), unbroken))


def test_loggers_get_the_settings(images):
    simclr(images, logger=CSVLogger("logs"), max_steps=1)
    logged = yaml.load(
        Path("logs/lightning_logs/version_0/hparams.yaml").read_text(), yaml.FullLoader
    )
    assert logged["model"]["hidden_dim"] == 16 and logged["data"]["image_size"] == 16
    assert logged["model"]["optimization"]["arguments"]["optimizer"]["arguments"] == {"lr": 0.5}


def test_a_vit_built_for_another_size_says_so(images):
    with pytest.warns(UserWarning, match="give the method image_size=24"):
        trainer(max_steps=1).fit(build("SimCLR"), ImageData(images, None, 24, batch_size=8))
    with pytest.raises(Refusal, match="paints 16-pixel images"):
        trainer().fit(build("MAE"), ImageData(images, None, 16, [Augment(24)], batch_size=8))


@pytest.fixture(scope="module")
def classifier(images, tmp_path_factory):
    """The checkpoint of one that tells the three colours apart."""
    torch.manual_seed(0)
    model, path = untrained(), tmp_path_factory.mktemp("classifier") / "last.ckpt"
    (runner := trainer(max_epochs=10)).fit(model, data(images))
    assert runner.callback_metrics["val/top1"] == 1
    runner.save_checkpoint(path)
    return path


def untrained():
    return Supervised(Optimization(partial(torch.optim.Adam, lr=0.05)), "tests.backbones.Quadrants")


def data(root, **settings):
    return ImageData(root, image_size=20, views=PLAIN, batch_size=8, **settings)


@pytest.mark.parametrize("given", ["loaded", "as ckpt_path"])
def test_the_classifier_stays_and_classes_match_by_name(classifier, given):
    for split, seed in (("train", 200), ("val", 300)):
        write_classes(f"two/{split}", 2, ["green", "red"], seed)
    write_image("two/val/red/mistaken.png", (40, 40, 200))
    model = Supervised.load_from_checkpoint(classifier) if given == "loaded" else untrained()
    path = None if given == "loaded" else classifier
    (result,) = trainer().validate(model, data("two"), ckpt_path=path, verbose=False)
    assert result["val/top1"] == pytest.approx(4 / 5) and model.classes == ["blue", "green", "red"]

    for split, seed in (("train", 200), ("val", 300)):
        write_classes(f"two/{split}", 2, ["grey"], seed)
    with pytest.warns(UserWarning, match="not trained on, whose images are not scored: grey"):
        (result,) = trainer().validate(model, data("two"), ckpt_path=path, verbose=False)
    assert result["val/top1"] == pytest.approx(4 / 5)
    with pytest.raises(ValueError, match="not trained on: grey, pink"):
        trainer().validate(model, data(write_classes("other", 4, ["grey", "pink"])), ckpt_path=path)
    with pytest.warns(UserWarning, match="starts anew"):
        trainer(max_steps=1).fit(model, ImageData("two", None, 20, PLAIN, 4))
    assert model.classes == ["green", "grey", "red"]


def test_test_takes_the_test_split_or_else_the_validation_images(classifier, images):
    model = Supervised.load_from_checkpoint(classifier)
    (result,) = trainer().test(model, data(images), verbose=False)
    assert result == {"test/top1": 1, "test/balanced": 1}
    shutil.copytree(images, "d")
    write_classes("d/test", 3, ["red"], first_seed=200)
    write_image("d/test/red/mistaken.png", (40, 40, 200))
    shutil.copy("d/train/red/0.png", "d/test/red/trained on.png")
    assert trainer().test(model, data("d"), verbose=False)[0]["test/top1"] == 0.75


@pytest.mark.filterwarnings("ignore:skipped an image")
def test_predict_gives_each_images_features_in_order(classifier):
    model = Supervised.load_from_checkpoint(classifier).eval()
    write_classes("loose", 3)
    Path("loose/blue/0.png").write_bytes(b"")
    loose = data("loose", labelled=False, storage="stream")
    features = torch.cat(trainer().predict(model, loose))
    inputs = torch.stack([normalise(read_image(loose.test_images.name(i))) for i in range(1, 9)])
    assert features[0].isnan().all()
    torch.testing.assert_close(features[1:], model(inputs))
    torch.testing.assert_close(trainer().predict(model, DataLoader(inputs, 8))[0], model(inputs))


def test_what_is_missing_is_named(images):
    (alone := data(images)).setup("fit")
    assert len(next(iter(alone.val_dataloader()))[1]) == 8
    with pytest.raises(Refusal, match="in place of its loader"):
        alone.train_dataloader()
    with pytest.raises(Refusal, match="a test needs labels"):
        trainer().test(build("SimCLR", Quadrants()), data(write_splits("d"), labelled=False))
    with pytest.raises(Refusal, match="no classifier to test"):
        trainer().test(build("SimCLR", Quadrants(), probe=False), data(images))
    with pytest.warns(UserWarning, match="has not been trained"):
        trainer().validate(untrained(), data(images), verbose=False)


def test_a_pickled_method_holds_no_images_or_names(images):
    trainer(max_steps=1).fit(model := build("SimCLR"), ImageData(images, None, 16, batch_size=8))
    assert b".png" not in pickle.dumps(model)
