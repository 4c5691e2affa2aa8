"""`crop_mode`, against timm's transform."""

import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from recipes.augment import Augment, to_pixels
from recipes.data import ImageData
from recipes.embed import embed
from recipes.encoder import Encoder
from recipes.evaluate import evaluate
from recipes.export import export
from tests.images import Batches, folder_of, run, tiny, write_image
from tests.modules import trainer
from tests.pretrained import RESNET
from tests.recipes.method_cases import build
from toolkit.errors import BadValue

pytestmark = pytest.mark.usefixtures("no_report")


def write_strips(root):
    """Only a mark near one end tells their classes apart."""
    for number in range(60):
        pixels = np.random.default_rng(number).integers(0, 100, (24, 48, 3), np.uint8)
        pixels[4:20, 1:7] = 255 * (number % 2)
        (folder := Path(root, ["ok", "marked"][number % 2])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number}.png")


@pytest.mark.usefixtures("hub")
@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize("crop", [None, 0.8])
def test_timm_gives_the_same_features_from_the_export(mode, crop):
    for number, size in enumerate([(91, 40), (33, 70), (50, 50), (47, 50)] * 2):
        write_image(f"d/{'ab'[number // 4]}/{number}.png", size=size)
    evaluate(RESNET, "d", image_size=32, crop_mode=mode, eval_crop=crop, save="saved")
    export("saved", "model", encoder_only=True)
    embed("model", "d", "out.npz")
    model = timm.create_model("local-dir:model", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with np.load("out.npz") as ours, torch.no_grad():
        theirs = model(torch.stack([prepare(Image.open(path)) for path in ours["paths"]]))
        np.testing.assert_allclose(ours["features"], theirs, atol=1e-4)
    config = json.loads(Path("model/config.json").read_text())
    own = Encoder.load(RESNET).eval_crop if mode == "center" else 1
    assert (config["crop_mode"], config["eval_crop"]) == (mode, crop or own)


@pytest.mark.parametrize("storage", ["device", "stream"])
@pytest.mark.parametrize(("mode", "seen"), [(None, "50%"), ("squash", "100%"), ("border", "100%")])
def test_the_mark_is_in_training_and_in_validation_if_the_mode_keeps_it(mode, seen, storage):
    write_strips("d")
    view = Augment(crop_scale=(1, 1), flip=0, jitter_probability=0, grey=0, copies=2)
    data = ImageData("d", None, 16, [view], 8, 0, storage, crop_mode=mode)
    trainer(max_steps=2, callbacks=[batches := Batches()]).fit(build("SimCLR"), data)
    views, labels = batches.seen[0]
    for images, own in ((views[0], labels), next(iter(data.val_dataloader()))):
        is_marked = to_pixels(images, data.images.plan.inputs).flatten(1).amax(dim=1) > 0.7
        assert torch.equal(is_marked, (own == 0) & (mode is not None))
    assert f"the model sees {seen} of an image" in data.describe()["Input"]


def test_a_run_its_resume_and_the_next_run_keep_it():
    write_strips("d")
    first = folder_of(run(tiny("d", "--data.crop_mode=border"))) / "last.ckpt"
    assert Encoder.load(first).inputs.crop_mode == "border"
    for words in ([f"--ckpt_path={first}"], tiny("d", f"--model.pretrained={first}")):
        assert (
            run([*words, "--trainer.max_epochs=2"]).datamodule.images.plan.inputs.crop_mode
            == "border"
        )
    with pytest.raises(BadValue, match="crop_mode must be center, squash or border"):
        embed(first, "d", "out.npz", crop_mode="centre")
