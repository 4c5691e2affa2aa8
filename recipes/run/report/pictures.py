"""The report's images: augmented views, and nearest neighbours."""

from typing import NamedTuple

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch.nn.functional import normalize
from torchvision.transforms.v2.functional import to_dtype

from recipes.augment import to_pixels
from recipes.data import ImageData
from recipes.data.images import Images
from recipes.data.loaders.centre_crops import CentreCropReader
from recipes.support.data_urls import image_url
from toolkit.support.modes import evaluating

_COLUMNS, _QUERIES, _THUMBNAIL = 10, 5, 96


class Picture(NamedTuple):
    url: str
    label: str = ""


def _sample(images: Images, count: int) -> list[int]:
    return np.random.default_rng(0).permutation(len(images))[:count].tolist()


def augmented_views(data: ImageData) -> list[list[Picture]]:
    """A row of images, then a row for each of their views."""
    train = data.splits.train
    (originals,) = (
        CentreCropReader(train, 2 * data.image_size).read(_sample(train, _COLUMNS)).pixels
    )
    with torch.random.fork_rng(devices=[]):
        originals = to_dtype(originals.cpu(), scale=True).clamp(0, 1)
        views = (view(originals, inputs=data.inputs) for view in data.views[:4])
        rows = [originals, *(to_pixels(view, data.inputs) for view in views)]
    return [[Picture(image_url(image, _THUMBNAIL)) for image in row] for row in rows]


@torch.no_grad()
def nearest_neighbours(model: LightningModule, data: ImageData) -> list[list[Picture]]:
    """Rows of an image and those nearest to it, among a sample."""
    images, classes = data.splits.val or data.splits.train, data.splits.classes
    rows = np.array(_sample(images, 2000 if data.image_size <= 64 else 256))
    # Workers or bad files may be why the run ended.
    loader = data.plain_loader(images, rows, workers=False, strict=False)
    with evaluating(model):
        # Copies: a ViT's features are a view that would keep all its tokens alive.
        features = torch.cat([model(x.to(model.device, model.dtype)).clone() for x, _ in loader])
    features = normalize(features.float().cpu())
    similarity = (features[:_QUERIES] @ features.T).nan_to_num().fill_diagonal_(2)

    def picture(position: int) -> Picture:
        inputs, label = loader.dataset[position]
        url = image_url(to_pixels(inputs, data.inputs), _THUMBNAIL)
        return Picture(url, classes[label] if label >= 0 else "")

    nearest = similarity.topk(min(_COLUMNS, len(rows))).indices.tolist()
    return [[picture(position) for position in row] for row in nearest]
