"""Files of every depth, sign, layout and compression give the values that were written."""

import os
from pathlib import Path

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
import torch
from PIL import Image, ImageOps

from recipes.data import ImageTooLarge, UnreadableImage, read_image
from recipes.data.formats import decode
from recipes.support.inputs import Inputs

HEIGHT, WIDTH = 36, 52
DTYPES = ["uint8", "int8", "uint16", "int16", "uint32", "int32", "float16", "float32", "float64"]
GREY = {"photometric": "minisblack"}
# Each from height x width x bands to the array and the settings that tifffile is given.
LAYOUTS = {
    "interleaved": lambda v: (v, GREY | {"planarconfig": "contig", "metadata": None}),
    "planar": lambda v: (first(v), GREY | {"planarconfig": "separate", "metadata": None}),
    "tiled, big-endian": lambda v: (
        v,
        GREY | {"planarconfig": "contig", "tile": (16, 16), "byteorder": ">"},
    ),
    "pages": lambda v: (first(v), GREY | {"metadata": None, "bigtiff": True}),
    "OME": lambda v: (first(v), GREY | {"ome": True, "metadata": {"axes": "CYX"}}),
    "an array, bands first": lambda v: (first(v), GREY),
    "an array, bands last": lambda v: (v, GREY),
}


def first(values):
    return np.moveaxis(values, 2, 0)


def shares(bands):
    return np.random.default_rng(bands).integers(256, size=(HEIGHT, WIDTH, bands)) / 255


def limits(dtype):
    return (0, 1) if "float" in dtype else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def spanning(dtype, bands):
    low, high = limits(dtype)
    values = low + shares(bands) * (high - low)
    return (values if "float" in dtype else np.rint(values)).astype(dtype)


def assert_reads_as(path, expected, tolerance=0):
    expected = np.broadcast_to(np.atleast_3d(expected), (*expected.shape[:2], 3))
    image = read_image(path)
    assert image.dtype == torch.uint8
    np.testing.assert_allclose(image.permute(1, 2, 0).int(), np.rint(expected), atol=tolerance)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_tiffs_of_any_type_bands_layout_and_compression(dtype, layout):
    if (dtype, layout) == ("float16", "OME"):
        dtype = "float32"  # OME has no such type
    for bands in (1, 2, 3, 4, 13, 32):
        for compression in (None, "lzw", "zlib", "packbits", "zstd"):
            values = spanning(dtype, bands)
            array, settings = LAYOUTS[layout](values) if bands > 1 else (values[..., 0], {})
            predictor = compression == "zlib" and dtype != "float16"
            tifffile.imwrite(
                "a.tif", array, compression=compression, predictor=predictor, **settings
            )
            picture = decode("a.tif")
            assert picture.values.dtype == dtype and np.array_equal(picture.values, values)
        pixels = picture.pixels(Inputs(bands, (limits(dtype),) * bands, deep=dtype != "uint8"))
        np.testing.assert_allclose(pixels.permute(1, 2, 0), shares(bands), atol=5e-4)
        if bands in (1, 3):
            assert_reads_as("a.tif", 255 * shares(bands))
        else:
            with pytest.raises(UnreadableImage, match=f"a.tif: it has {bands} channels"):
                read_image("a.tif")


@pytest.mark.parametrize("bits", [2, 4, 10, 12, 14])
@pytest.mark.parametrize("bands", [1, 3])
def test_a_tiff_is_scaled_from_the_bits_that_it_declares(bits, bands):
    top = 2**bits - 1
    values = np.rint(shares(bands) * top).astype("uint8" if bits < 8 else "uint16")
    tifffile.imwrite("a.tif", values.squeeze(), bitspersample=bits)
    assert_reads_as("a.tif", values / top * 255)


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("1", {"compression": "group4"}),
        *((mode, {}) for mode in ("1", "P", "CMYK", "YCbCr", "LAB", "LA", "RGBA")),
        ("RGB", {"compression": "jpeg"}),
        ("YCbCr", {"compression": "jpeg"}),
    ],
)
def test_a_tiffs_colours_agree_with_pillows(mode, options):
    ramp = np.linspace(0, 255, HEIGHT * WIDTH * 3).reshape(3, HEIGHT, WIDTH).astype(np.uint8)
    image = Image.fromarray(np.moveaxis(ramp, 0, 2)).convert(mode)
    if mode in ("LA", "RGBA"):
        image.putalpha(Image.fromarray(np.clip(8 * ramp[0].astype(int) - 100, 0, 255).astype("u1")))
    image.save("a.tif", **options)
    opened, white = Image.open("a.tif"), Image.new("RGBA", image.size, "white")
    opened = opened.convert("RGB") if mode == "LAB" else opened
    assert_reads_as(
        "a.tif", np.array(Image.alpha_composite(white, opened.convert("RGBA")))[..., :3], 1
    )


def test_white_may_be_zero_and_alpha_premultiplied():
    tifffile.imwrite("a.tif", values := spanning("uint16", 1)[..., 0], photometric="miniswhite")
    assert_reads_as("a.tif", 255 - values / 257)
    rgba = np.full((4, 4, 4), (100, 40, 0, 255), np.uint8)
    rgba[0] = 50, 20, 0, 128
    tifffile.imwrite("a.tif", rgba, photometric="rgb", extrasamples=["assocalpha"])
    assert_reads_as("a.tif", rgba[..., :3] + (255 - rgba[..., 3:]), 1)


def test_transparency_is_blended_as_pillow_does_it():
    grey, alpha = np.meshgrid(*[np.arange(256, dtype=np.uint8)] * 2)
    (image := Image.fromarray(np.dstack([grey, grey, grey, alpha]))).save("a.png")
    on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    assert_reads_as("a.png", np.array(on_white)[..., :3])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_tiffs_and_high_depth_pngs_are_turned_upright(orientation):
    (exif := Image.Exif())[0x0112] = orientation
    Image.fromarray(grey := spanning("uint8", 1)[..., 0]).save("plain.png", exif=exif)
    expected = np.array(ImageOps.exif_transpose(Image.open("plain.png")))
    for name in ("a.png", "a.tif"):
        Image.fromarray(grey * np.uint16(257)).save(name, exif=exif)
        assert_reads_as(name, expected)


def test_infrared_that_is_tagged_as_alpha_is_a_band():
    Image.fromarray(values := spanning("uint8", 4)).save("a.tif")
    assert decode("a.tif").bands == 4
    assert_reads_as("a.tif", values[..., :3])


def test_imagej_channels_and_pages_written_one_by_one():
    values = spanning("uint16", 3)
    tifffile.imwrite("a.tif", first(values), imagej=True, metadata={"axes": "CYX"})
    with tifffile.TiffWriter("b.tif") as file:
        for page in first(values):
            file.write(page)
    for name, guessed in (("a.tif", False), ("b.tif", True)):
        assert np.array_equal(decode(name).values, values) and decode(name).from_pages == guessed


@pytest.mark.parametrize("kind", ["marked", "unmarked", "in front", "sub-IFD", "mask"])
def test_previews_and_masks_are_left_out(kind):
    values = spanning("int16", 2)
    settings = GREY | {"planarconfig": "contig", "metadata": None}
    with tifffile.TiffWriter("a.tif") as file:
        if kind == "in front":
            file.write(spanning("uint8", 3)[::4, ::4], metadata=None)
        file.write(values, subifds=1 if kind == "sub-IFD" else None, **settings)
        if kind == "mask":
            file.write(values[..., 0] > 0, subfiletype=4, photometric="mask", metadata=None)
        elif kind != "in front":
            file.write(values[::2, ::2], subfiletype=int(kind != "unmarked"), **settings)
    assert np.array_equal(decode("a.tif").values, values)


@pytest.mark.parametrize(
    ("shape", "settings", "cause"),
    [
        ((3,), {"imagej": True, "metadata": {"axes": "ZYX"}}, "stack of 3 images in depth"),
        ((5,), {"ome": True, "metadata": {"axes": "TYX"}}, "stack of 5 images in time"),
        ((4, 2), {"imagej": True, "metadata": {"axes": "ZCYX"}}, "stack of 4 images in depth"),
        ((2, 5), {}, "stack of 10 images"),
        ((40,), {"metadata": None}, "40 channels, past the limit of 32"),
    ],
)
def test_a_stack_is_not_cut_to_its_first_page(shape, settings, cause):
    tifffile.imwrite("a.tif", np.ones((*shape, 48, 48), np.uint8), **GREY, **settings)
    with pytest.raises(UnreadableImage, match=cause):
        read_image("a.tif")


def test_pages_of_other_sizes_are_not_taken_for_previews():
    Image.new("L", (40, 40)).save("a.tif", save_all=True, append_images=[Image.new("L", (38, 40))])
    with pytest.raises(UnreadableImage, match="2 separate images"):
        read_image("a.tif")


def test_a_frame_whose_metadata_names_other_files_is_read_alone():
    planes = "".join(
        f'<TiffData FirstT="{t}" IFD="0" PlaneCount="1">'
        f'<UUID FileName="{t}.ome.tif">urn:uuid:{t}</UUID></TiffData>'
        for t in range(2)
    )
    for t, frame in enumerate(frames := first(spanning("uint16", 2))):
        xml = (
            f'<?xml version="1.0"?><OME UUID="urn:uuid:{t}"><Image ID="Image:0"><Pixels '
            f'DimensionOrder="XYCZT" Type="uint16" SizeX="{WIDTH}" SizeY="{HEIGHT}" SizeC="1" '
            f'SizeZ="1" SizeT="2"><Channel SamplesPerPixel="1"/>{planes}</Pixels></Image></OME>'
        )
        tifffile.imwrite(f"{t}.ome.tif", frame, description=xml, metadata=None, ome=False)
    assert tifffile.imread("1.ome.tif").shape == frames.shape
    assert np.array_equal(decode("1.ome.tif").values[..., 0], frames[1])


@pytest.mark.parametrize("marker", ["-3.39999999999999996e+38", "nan", "-9999"])
def test_no_data_is_black_and_unknown_scales_are_errors(marker):
    values = np.full((4, 4), 0.25, np.float32)
    values[0] = float(marker)
    tifffile.imwrite("a.tif", values, extratags=[(42113, "s", 0, marker)])
    assert_reads_as("a.tif", np.where(values == 0.25, 64, 0))
    tifffile.imwrite("a.tif", values + 7)
    with pytest.raises(UnreadableImage, match="scale is unknown"):
        read_image("a.tif")


@pytest.mark.parametrize("layout", [*LAYOUTS, "ImageJ"])
@pytest.mark.parametrize("compression", [None, "lzw"])
def test_a_truncated_tiff_is_an_error_unless_all_its_values_are_there(layout, compression):
    values = spanning("uint16", 3)
    imagej = first(values), {"imagej": True, "metadata": {"axes": "CYX"}}
    array, settings = imagej if layout == "ImageJ" else LAYOUTS[layout](values)
    tifffile.imwrite("whole.tif", array, compression=compression, **settings)
    content = Path("whole.tif").read_bytes()
    for length in range(5, len(content), len(content) // 40):
        Path("cut.tif").write_bytes(content[:length])
        try:
            read_image("cut.tif")
        except UnreadableImage:
            continue
        assert np.array_equal(decode("cut.tif").values, values), length


@pytest.mark.parametrize("bands", [1, 3])
def test_high_depth_png_and_ppm_keep_their_bits(bands):
    values = np.rint(shares(bands) * 4095).astype(np.uint16)
    Path("a.png").write_bytes(imagecodecs.png_encode(values))
    header = b"P%d %d %d 4095\n" % (5 + bands // 3, WIDTH, HEIGHT)
    Path("a.ppm").write_bytes(header + values.astype(">u2").tobytes())
    for name, top in (("a.png", 65535), ("a.ppm", 4095)):
        assert np.array_equal(decode(name).values, values)
        assert_reads_as(name, values / top * 255, 1)


def test_heic_is_upright_and_keeps_ten_bits():
    values = np.zeros((64, 96, 3), np.uint8)
    values[:32, :32], values[32:, 32:] = (200, 30, 30), (30, 60, 220)
    (exif := Image.Exif())[0x0112] = 6
    lossless = {"quality": -1, "chroma": 444, "matrix_coefficients": 0}
    lying = np.rot90(values).tobytes()
    pillow_heif.encode("RGB", (64, 96), lying, "a.heic", exif=exif.tobytes(), **lossless)
    assert_reads_as("a.heic", values, 1)
    deep = values.astype(np.uint16) * 4 + 1
    pillow_heif.encode("RGB;16", (96, 64), (deep << 6).tobytes(), "b.heic", **lossless)
    assert np.array_equal(decode("b.heic").values, deep)
    assert_reads_as("b.heic", values, 1)


@pytest.mark.filterwarnings("error")
def test_a_200_megapixel_photo_is_read():
    Image.new("L", (16320, 12240), 90).save("a.jpg", quality=50)
    image = read_image("a.jpg", min_side=500)
    assert image.shape == (3, 1530, 2040) and (image == 90).all()


def test_a_huge_tiff_is_an_error_from_its_header():
    tifffile.imwrite("a.tif", shape=(9000, 9000), dtype="uint8")
    with pytest.raises(ImageTooLarge, match="80,000,000 pixels"):
        read_image("a.tif")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_not_waited_for():
    os.mkfifo("a.png")
    with pytest.raises(UnreadableImage, match="not a regular file"):
        read_image("a.png")
