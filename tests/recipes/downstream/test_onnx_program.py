"""The program in an ONNX export goes from files to what `predict` and `embed` give."""

import csv
import runpy
import subprocess
import sys
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
import transformers as hf
from PIL import Image

from recipes.data.images import Images
from recipes.downstream.exporting import run_onnx
from recipes.downstream.exporting.for_onnx import program_settings
from recipes.embed import embed
from recipes.encoder import Encoder
from recipes.encoder.backbones import OWN, Architecture
from recipes.evaluate import evaluate
from recipes.export import export
from recipes.features.extractor import Extractor
from recipes.features.sharing import features_in_memory
from recipes.predict import predict
from recipes.process.hardware import Rank
from recipes.support.data_options import DataOptions
from recipes.support.inputs import Inputs, Resizing
from tests.model_families import save_transformers

ALONE = """
import runpy, sys
sys.modules.update(dict.fromkeys(["torch", "torchvision", "timm", "onnx", "recipes", "toolkit"]))
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """As people save them."""
    folder, generator = tmp_path_factory.mktemp("files"), np.random.default_rng(0)
    photo = Image.fromarray(generator.integers(0, 256, (9, 12, 4), dtype=np.uint8)).resize((75, 52))
    turned = Image.Exif()
    turned[274] = 6
    photo.save(folder / "transparent.png")
    photo.convert("RGB").save(folder / "turned.jpg", exif=turned)
    photo.convert("RGB").resize((903, 601)).save(folder / "large.jpg")
    photo.convert("CMYK").save(folder / "cmyk.jpg")
    photo.convert("L").resize((13, 23)).save(folder / "small grey.png")
    photo.convert("RGB").quantize(16).save(folder / "palette.png")
    Image.fromarray(np.asarray(photo.convert("L")) * np.uint16(250)).save(folder / "16-bit.png")
    return folder


def predictions(model, files):
    predict(model, files, "predictions.csv", num_workers=0)
    with Path("predictions.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.slow
def test_without_torch_it_gives_predicts_classes(multi_label, files, images):
    save_transformers("vit", "vit")
    if multi_label:
        labels = {"id2label": {0: "żółw", 1: "a b"}, "problem_type": "multi_label_classification"}
        hf.ViTForImageClassification.from_pretrained("vit", **labels).save_pretrained("classifier")
        hf.AutoImageProcessor.from_pretrained("vit").save_pretrained("classifier")
    else:
        evaluate("vit", images, save="classifier", num_workers=0)
    export("classifier", "model", onnx=True)
    expected = predictions("model", files)
    for file in Path("model").iterdir():
        if file.name not in ("model.onnx", "run_onnx.py"):
            file.unlink()
    command = [sys.executable, "-c", ALONE, "model/run_onnx.py", *(row["path"] for row in expected)]
    lines = subprocess.check_output(command, encoding="utf-8").splitlines()
    assert len(lines) == 7
    for line, row in zip(lines, expected, strict=True):
        path, name, probability = line.split("\t")
        assert (path, name) == (row["path"], row["class"])
        assert float(probability) == pytest.approx(float(row["probability"]), abs=1e-4)


@pytest.mark.slow
def test_without_a_classifier_it_gives_embeds_features(files):
    export(save_transformers("dinov3_vit", "theirs"), "model", onnx=True)
    embed("theirs", files, "features.npz", num_workers=0)
    model, ours = runpy.run_path("model/run_onnx.py")["Model"](), np.load("features.npz")
    np.testing.assert_allclose(
        list(map(model.features, ours["paths"])), ours["features"], atol=1e-4
    )


BICUBIC, CPU = Resizing("bicubic"), torch.device("cpu")


@pytest.mark.parametrize(
    "inputs",
    [
        Inputs(),
        Inputs(resizing=BICUBIC),
        Inputs(resizing=Resizing("bilinear", rounds_down=True)),
        Inputs(resizing=Resizing("bicubic", squash=True)),
        Inputs().with_crop_mode("squash"),
        Inputs(resizing=BICUBIC).with_crop_mode("border"),
        Inputs(1, None, (0.3,), (0.2,)),
        Inputs(1, ((1000.0, 40_000.0),), (0.3,), (0.2,), deep=True, resizing=BICUBIC),
        Inputs(intensity=((10.0, 200.0), (0.0, 255.0), (50.0, 100.0))),
    ],
    ids=repr,
)
def test_it_prepares_the_pixels_that_embed_does(inputs, files):
    pixels = torch.nn.Flatten()
    encoder = Encoder(Architecture(OWN, "pixels"), 16, 0.8, pixels, inputs)
    found = Images.from_files(paths := sorted(map(str, files.iterdir())))
    extractor = Extractor.for_each_image(encoder, found, DataOptions(num_workers=0), Rank(CPU))
    ours, _ = features_in_memory(extractor, found, None)
    # Pillow and torch round differently, and only one of them resizes for a pretrained model.
    levels = 0.01 if inputs.resizing and inputs.channels == 3 else 1.01
    for path, expected in zip(paths, ours, strict=True):
        theirs = run_onnx.prepare(path, program_settings(encoder)).flatten()
        np.testing.assert_allclose(
            theirs, expected, atol=levels / 255 / min(inputs.std), err_msg=path
        )


@pytest.mark.parametrize(
    "save",
    [
        lambda path: path.write_bytes(imagecodecs.png_encode(np.full((8, 8, 3), 300, np.uint16))),
        lambda path: tifffile.imwrite(path, np.full((8, 8, 3), 300, np.uint16), compression="lzw"),
        lambda path: tifffile.imwrite(
            path, np.ones((3, 8, 8), np.uint16), photometric="minisblack"
        ),
        lambda path: tifffile.imwrite(path, np.ones((8, 8), np.int16)),
    ],
    ids=["colour PNG", "colour TIFF", "pages", "signed"],
)
def test_it_refuses_a_file_that_pillow_would_misread(save):
    save(Path("file"))
    inputs = Inputs(intensity=((0.0, 4000.0),) * 3, deep=True)
    encoder = Encoder(Architecture(OWN, "pixels"), 8, 1.0, torch.nn.Flatten(), inputs)
    with pytest.raises(ValueError, match="Pillow cannot read file"):
        run_onnx.prepare("file", program_settings(encoder))
