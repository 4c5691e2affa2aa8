from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from recipes.data import ImageTooLarge, UnreadableImage, read_image

PIXELS = np.zeros((32, 48, 3), np.uint8)
PIXELS[:16, :16], PIXELS[16:, 16:] = (200, 30, 30), (30, 60, 220)
EXPECTED = torch.from_numpy(PIXELS).permute(2, 0, 1)


def assert_reads_as(path, expected):
    image = read_image(path)
    assert image.dtype == torch.uint8 and image.shape == expected.shape
    assert (image.float() - expected).abs().mean() < 2


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("cmyk.jpg", "CMYK", {"quality": 95}),
        ("palette.png", "P", {}),
        ("really a png é.JPG", "RGB", {"format": "png"}),
        ("a.webp", "RGB", {"lossless": True}),
        ("a.bmp", "RGB", {}),
        ("a.tiff", "RGB", {}),
    ],
)
def test_formats(name, mode, options):
    Image.fromarray(PIXELS).convert(mode, palette=Image.Palette.ADAPTIVE).save(name, **options)
    assert_reads_as(name, EXPECTED)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tiff"])
def test_exif_rotation_is_undone(name):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PIXELS)).save(
        name, exif=exif, **{"subsampling": 0} if "jpg" in name else {}
    )
    assert_reads_as(name, EXPECTED)


@pytest.mark.parametrize("name", ["a.png", "a.tiff"])
def test_16_bit_grey_is_scaled(name):
    Image.fromarray(np.full((4, 4), 72 * 257, np.uint16)).save(name)
    assert (read_image(name) == 72).all()


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_is_on_white(mode):
    pixels = np.full((4, 4, 4), 50, np.uint8)
    pixels[:, :2, 3], pixels[:, 2:, 3] = 255, 0
    Image.fromarray(pixels).convert(mode).save("a.png")
    image = read_image("a.png")
    assert (image[..., :2] == 50).all() and (image[..., 2:] == 255).all()


@pytest.mark.parametrize("share", [0, 0.1, 0.9])
def test_a_damaged_file_is_named(share):
    Image.effect_noise((64, 64), 50).save(path := Path("cut.jpg"))
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(UnreadableImage, match=r"cut\.jpg"):
        read_image(path)


@pytest.mark.parametrize("side", [9000, 60_000])
def test_a_huge_image_is_an_error_from_its_header_alone(side):
    Path("huge.ppm").write_bytes(b"P6 %d %d 255\n" % (side, side))
    with pytest.raises(ImageTooLarge, match=r"huge\.ppm.*80,000,000"):
        read_image("huge.ppm")
