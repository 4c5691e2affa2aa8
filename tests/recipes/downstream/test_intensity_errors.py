"""Images that do not suit a model's intensity range are an error, and not a wrong answer."""

import csv
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from recipes.embed import embed
from recipes.evaluate import evaluate
from recipes.predict import predict
from tests.images import run, tiny, write_classes
from tests.processes import ROOT
from toolkit.errors import BadValue

ENCODER = ROOT / "tests/released/format-3/encoder"
pytestmark = pytest.mark.filterwarnings("ignore:the encoder has no intensity range")


def write_levels(root, top, count=10):
    random = np.random.default_rng(top)
    for kind, level in (("dark", 0.1), ("light", 0.6)):
        Path(root, kind).mkdir(parents=True)
        for number in range(count):
            values = (0.3 * random.random((24, 24)) + level) * top
            Image.fromarray(values.astype(np.uint16)).save(f"{root}/{kind}/{number}.png")
    return root


def all_right(path):
    with Path(path).open(newline="") as file:
        return all(row["class"] == Path(row["path"]).parent.name for row in csv.DictReader(file))


@pytest.mark.parametrize(("trained", "given"), [(4095, 65535), (65535, 4095)])
def test_images_of_another_depth_need_their_range(trained, given):
    evaluate(ENCODER, write_levels("d", trained), save="model")
    new = write_levels("new", given)
    for command in (predict, embed):
        with pytest.raises(BadValue, match="give it as intensity"):
            command("model", new, "out")
    with pytest.raises(BadValue, match="give it as intensity"):
        evaluate("model", new)
    assert not Path("out").exists()
    predict("model", new, "out.csv", intensity=[0, given])
    assert all_right("out.csv")


def test_dark_images_of_the_same_kind_are_classified():
    evaluate(ENCODER, write_levels("d", 65535), save="model")
    write_levels("new", 4095, count=1)
    predict("model", "new/dark", "one.csv")
    write_levels("many", 4095)
    with pytest.warns(UserWarning, match="fill only a small part"):
        predict("model", "many/dark", "many.csv", intensity=[0, 65535])
    assert all_right("one.csv") and all_right("many.csv")


def test_small_bright_objects_on_black_fill_their_range():
    random = np.random.default_rng(0)
    for number in range(20):
        values = random.integers(0, 100, (128, 128)).astype(np.uint16)
        values[number : number + 2, 5:7] = 4000
        Path("d", "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(values).save(f"d/{'ab'[number % 2]}/{number}.png")
    evaluate(ENCODER, "d", save="model")
    embed("model", "d", "out.npz")
    assert len(np.load("out.npz")["paths"]) == 20


@pytest.mark.usefixtures("no_report")
def test_a_dim_16_bit_file_among_8_bit_ones_is_an_error_and_the_range_mends_it():
    write_classes("d", 100)
    levels = np.random.default_rng(0).integers(0, 256, (20, 20))
    Image.fromarray(levels.astype(np.uint8)).save("d/red/plain.png")
    Image.fromarray((16 * levels).astype(np.uint16)).save("d/red/deep.png")
    with pytest.raises(BadValue, match=r"deep\.png .* near black: .* as intensity"):
        embed(ENCODER, "d", "out.npz", num_workers=0)
    with pytest.raises(BadValue, match=r"deep\.png .* near black: .* as data\.intensity"):
        run(tiny("d", "--data.num_workers=0"))
    embed(ENCODER, "d", "out.npz", intensity=[0, 16 * 255])
    features = dict(zip(*map(np.load("out.npz").get, ("paths", "features")), strict=True))
    np.testing.assert_allclose(features["d/red/deep.png"], features["d/red/plain.png"], atol=1e-4)


def test_a_dark_frame_among_16_bit_files_that_fill_their_range_is_no_error():
    write_levels("d", 65535)
    Image.fromarray(np.full((24, 24), 900, np.uint16)).save("d/dark/frame.png")
    embed(ENCODER, "d", "out.npz")
    assert len(np.load("out.npz")["paths"]) == 21
