"""torchvision's transforms, as views or in a Dataset, draw anew in every epoch."""

import random
from pathlib import Path

import pytest
import torch
from torch.utils.data import Dataset
from torchvision import transforms as v1
from torchvision.transforms import v2

from recipes.augment import Augment
from recipes.data import ImageData, read_image
from recipes.encoder import Encoder
from recipes.fit import fit
from tests.images import Batches
from tests.modules import SaveAt, trainer
from tests.optimizer_cases import assert_same
from tests.pipelines import MEAN, NORMALISE, STD, Colours
from tests.recipes.method_cases import build
from toolkit import Refusal

AS_IT_IS = Augment(crop_scale=(1, 1), flip=0, jitter_probability=0, grey=0)


def views_seen(data, ckpt_path=None, name="SimCLR"):
    runner = trainer(max_epochs=2, callbacks=[batches := Batches(), SaveAt(1)])
    runner.fit(build(name, "resnet_mini"), data, ckpt_path=ckpt_path)
    return {step: torch.cat(views) for step, (views, _) in batches.seen.items()}


def distinct(seen):
    return len(torch.cat(list(seen.values())).unique(dim=0))


@pytest.mark.parametrize(
    "transform",
    [
        v2.Compose([v2.CenterCrop(12), NORMALISE]),
        v1.Compose([v1.CenterCrop(12), v1.ToTensor(), v1.Normalize(MEAN, STD)]),
    ],
    ids=["v2", "v1"],
)
def test_the_model_gets_what_the_transform_gives_and_evaluation_its_normalisation(
    transform, images
):
    data = ImageData(images, image_size=12, views=[transform], batch_size=24)
    seen = views_seen(data, name="Supervised")[0]
    files = torch.stack([read_image(path) for path in images.glob("train/*/*")])
    expected = NORMALISE(v2.CenterCrop(12)(files))
    differences = (seen[:, None] - expected).abs().amax(dim=(2, 3, 4))
    assert differences.amin(dim=0).max() < 1e-5
    assert Encoder.load("1.ckpt").inputs.mean == tuple(MEAN)


@pytest.mark.parametrize("root", ["folder", "fashion-mnist-10k"])
def test_views_are_new_in_each_epoch_and_the_same_after_a_resume(root, images):
    def data():
        noise = v2.Lambda(lambda x: x.roll(random.randrange(12), 1))
        views = [v2.Compose([v2.RandomResizedCrop(12), noise])] * 2
        return ImageData(images if root == "folder" else root, None, 16, views, 8)

    def seen(ckpt_path=None):
        runner = trainer(max_epochs=2, limit_train_batches=3, limit_val_batches=0)
        runner.callbacks += [batches := Batches(), SaveAt(1)]
        runner.fit(build("SimCLR", "resnet_mini"), data(), ckpt_path=ckpt_path)
        return {step: torch.cat(views) for step, (views, _) in batches.seen.items()}

    unbroken = seen()
    assert distinct(unbroken) > 90
    assert_same(seen("1.ckpt").values(), list(unbroken.values())[1:])


class Noisy(Dataset):
    def __init__(self, noise):
        self.pixels, self.noise = Colours(8).pixels, noise

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        return self.pixels[index] + self.noise()


@pytest.mark.parametrize(
    ("noise", "count"),
    [
        (lambda: 0, 8),
        (lambda: torch.randint(9, (3, 16, 16), dtype=torch.uint8), 16),
        (lambda rng=torch.Generator(): torch.randint(9, (3, 16, 16), generator=rng).byte(), 16),  # noqa: B008
    ],
    ids=["none", "torch's generator", "its own"],
)
def test_a_datasets_random_transform_is_never_frozen(noise, count):
    data = ImageData(Noisy(noise), None, 16, [AS_IT_IS] * 2, 8, num_workers=0)
    assert distinct(views_seen(data)) >= count
    assert (data.splits.train.pixels is None) == (count > 8)


def test_nor_is_one_that_seldom_changes_an_image():
    data = Noisy(lambda: int(random.random() < 1e-9))
    with pytest.raises(Refusal, match="anew in every epoch"):
        ImageData(data, None, 16, batch_size=8, storage="device").setup("fit")


@pytest.mark.parametrize(
    ("view", "settings", "cause"),
    [
        (v2.Resize((12, 16)), {}, r"gave \[3, 12, 16\]"),
        (lambda image: [image, image], {}, "gave list"),
        (lambda image: image.float() - 2, {}, "far outside 0 to 1"),
        (NORMALISE, {"mean": 0.1}, "Normalize has"),
    ],
    ids=range(4),
)
def test_mistakes_are_named(view, settings, cause, images):
    with pytest.raises(Refusal, match=cause):
        ImageData(images, views=[view], **settings)


def test_fit_takes_transforms_shows_them_and_asks_for_them_again(images):
    data = {"root": images, "batch_size": 8, "views": [v2.RandomHorizontalFlip(), Augment()]}
    run = fit("quickstart", data=data, trainer={"max_steps": 1, "enable_progress_bar": False})
    assert Path(run.folder, "pictures.html").read_text().count("<img") > 30
    with pytest.raises(Refusal, match=r"data\.views was an object"):
        fit(ckpt_path=run.checkpoint, trainer={"max_steps": 2})
