"""Images as data URLs, for a page that holds them within itself."""

import io

from torch import Tensor
from torch.nn.functional import adaptive_avg_pool1d
from torchvision.transforms.v2.functional import resize, to_dtype, to_pil_image

from recipes.support.data_urls import png_url


def image_url(pixels: Tensor, max_side: int) -> str:
    """An image as a data URL. Of several bands, red, green and blue each show a third."""
    if len(pixels) not in (1, 3):
        thirds = adaptive_avg_pool1d(to_dtype(pixels, scale=True).flatten(1).T, 3)
        pixels = thirds.T.unflatten(1, pixels.shape[1:])
    if (longer := max(pixels.shape[1:])) > max_side:
        pixels = resize(pixels, [max(side * max_side // longer, 1) for side in pixels.shape[1:]])
    to_pil_image(pixels.cpu()).save(png := io.BytesIO(), "png")
    return png_url(png)
