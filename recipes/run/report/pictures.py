"""The report's images: augmented views, and nearest neighbours."""

from typing import NamedTuple

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.nn.functional import normalize
from torchvision.transforms.v2.functional import to_dtype

from recipes.augment import Augment, to_pixels
from recipes.data import ImageData
from recipes.data.images import Images
from recipes.data.loaders.centre_crops import CentreCropReader
from recipes.data.loaders.transform_views import TransformView
from recipes.support.image_urls import image_url
from recipes.support.inputs import Inputs
from toolkit.support.modes import evaluating

_COLUMNS, _QUERIES, _THUMBNAIL = 10, 5, 96


class Picture(NamedTuple):
    url: str
    label: str = ""


def _sample(images: Images, count: int) -> list[int]:
    return np.random.default_rng(0).permutation(len(images))[:count].tolist()


def augmented_views(data: ImageData) -> list[list[Picture]]:
    """A row of images, then a row for each of their views."""
    train, plan = data.splits.train, data.images.plan
    (originals,) = (
        CentreCropReader(train, 2 * plan.image_size).read(_sample(train, _COLUMNS)).pixels
    )
    with torch.random.fork_rng(devices=[]):
        originals = to_dtype(originals.cpu(), scale=True).clamp(0, 1)
        rows = [originals, *(_view_of(originals, view, plan.inputs) for view in plan.views[:4])]
    return [[Picture(image_url(image, _THUMBNAIL)) for image in row] for row in rows]


def _view_of(originals: Tensor, view: Augment, inputs: Inputs) -> Tensor:
    if isinstance(view, TransformView):
        pixels = originals if inputs.intensity else to_dtype(originals, torch.uint8, scale=True)
        return torch.stack([view.apply(image, inputs) for image in pixels]).clamp(0, 1)
    return to_pixels(view(originals, inputs=inputs), inputs)


@torch.no_grad()
def nearest_neighbours(model: LightningModule, data: ImageData) -> list[list[Picture]]:
    """Rows of an image and those nearest to it, among a sample."""
    plan = data.images.plan
    images, classes = data.splits.val or data.splits.train, data.splits.classes
    rows = np.array(_sample(images, 2000 if plan.image_size <= 64 else 256))
    # Workers or bad files may be why the run ended.
    loader = data.plain_loaders.of(images, rows, workers=False, strict=False)
    with evaluating(model):
        # Copies: a ViT's features are a view that would keep all its tokens alive.
        features = torch.cat([model(x.to(model.device, model.dtype)).clone() for x, _ in loader])
    features = normalize(features.float().cpu())
    similarity = (features[:_QUERIES] @ features.T).nan_to_num().fill_diagonal_(2)

    def picture(position: int) -> Picture:
        inputs, label = loader.dataset[position]
        url = image_url(to_pixels(inputs, plan.inputs), _THUMBNAIL)
        return Picture(url, classes[label] if label >= 0 else "")

    nearest = similarity.topk(min(_COLUMNS, len(rows))).indices.tolist()
    return [[picture(position) for position in row] for row in nearest]
