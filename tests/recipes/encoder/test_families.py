"""From image files to features and back out to an export, against each model's own library."""

import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file
from timm.data import create_transform, resolve_model_data_config

from recipes.downstream.exporting import write_export
from recipes.embed import embed
from recipes.encoder import Encoder
from recipes.evaluate import evaluate
from recipes.export import export
from recipes.support.outputs import claim_export
from tests.model_families import TIMM, TRANSFORMERS, save_timm, save_transformers
from toolkit.errors import BadValue


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """With odd margins, one that must be enlarged, and a JPEG of many times any input's size."""
    folder, generator = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    sizes = {"a.png": (323, 240), "b.png": (75, 131), "c.png": (21, 17), "d.jpg": (1901, 1603)}
    for name, size in sizes.items():
        coarse = generator.integers(0, 256, (30, 40, 3), dtype=np.uint8)
        Image.fromarray(coarse).resize(size).save(folder / name)
    return folder


def ours(model, photos, **options):
    embed(model, photos, "features.npz", num_workers=0, **options)
    with np.load("features.npz") as saved:
        order = saved["paths"].argsort()
        features = torch.from_numpy(saved["features"][order])
    Path("features.npz").unlink()
    return features


def opened(photos):
    return [Image.open(path) for path in sorted(photos.iterdir())]


@torch.no_grad()
def in_transformers(kind, folder, photos, backend="pil", **changes):
    processor = hf.AutoImageProcessor.from_pretrained(folder, backend=backend)
    model, report = hf.AutoModel.from_pretrained(folder, output_loading_info=True, **changes)
    assert not report["missing_keys"]
    pixels = processor(opened(photos), return_tensors="pt").pixel_values.float()
    return TRANSFORMERS[kind][-1](model(pixels))


@torch.no_grad()
def in_timm(folder, photos):
    model = timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=0).eval()
    transform = create_transform(**resolve_model_data_config(model))
    return model(torch.stack(list(map(transform, opened(photos)))))


def assert_alike(ours, theirs, tolerance=1e-4):
    """Relative to how much the images' features differ, as a random model's may do little."""
    assert (ours - theirs).norm() < tolerance * (theirs - theirs.mean(dim=0)).norm()


@pytest.mark.parametrize("kind", TRANSFORMERS)
def test_a_family_of_transformers(kind, photos):
    features = ours(save_transformers(kind, "theirs"), photos)
    whole = {"mask_ratio": 0.0} if kind == "vit_mae" else {}
    # DINOv3 has no processor with Pillow, and torch rounds the pixels in another way.
    tolerance = 2e-2 if kind.startswith("dinov3") else 1e-4
    assert_alike(features, in_transformers(kind, "theirs", photos, **whole), tolerance)
    assert_alike(features, in_transformers(kind, "theirs", photos, "torchvision", **whole), 2e-2)

    export("theirs", "export")
    assert_alike(features, in_transformers(kind, "export", photos))
    assert_alike(features, ours("export", photos))
    old, new = (load_file(f"{folder}/model.safetensors") for folder in ("theirs", "export"))
    assert old.keys() == new.keys()


@pytest.mark.parametrize("name", TIMM)
def test_a_family_of_timm(name, photos):
    features = ours(save_timm(name, "theirs"), photos)
    assert_alike(features, in_timm("theirs", photos))
    export("theirs", "export")
    assert_alike(features, in_timm("export", photos))


@pytest.mark.parametrize("kind", [kind for kind in TRANSFORMERS if kind != "levit"])
def test_an_export_runs_in_transformers_at_the_size_that_it_was_used_at(kind, images, photos):
    evaluate(save_transformers(kind, "theirs"), images, image_size=64, save="export", num_workers=0)
    features = ours("theirs", photos, image_size=64)
    assert_alike(features, in_transformers(kind, "export", photos))
    assert_alike(features, ours("export", photos))


@torch.no_grad()
def test_the_pooler_of_an_exported_vit_gives_the_features():
    export(save_transformers("vit", "theirs"), "export")
    pixels = torch.randn(2, 3, 32, 32)
    theirs = hf.AutoModel.from_pretrained("export")(pixels).pooler_output
    torch.testing.assert_close(Encoder.load("theirs").model(pixels), theirs)


@torch.no_grad()
def test_an_export_that_transformers_has_trained_and_saved_again_opens():
    export(save_transformers("dinov2", "theirs"), "export")
    model, pixels = hf.AutoModel.from_pretrained("export"), torch.randn(2, 3, 32, 32)
    model.layernorm.bias += 1
    model.save_pretrained("again")
    hf.AutoImageProcessor.from_pretrained("export").save_pretrained("again")
    torch.testing.assert_close(Encoder.load("again").model(pixels), model(pixels).pooler_output)


def test_an_export_that_its_library_runs_differently_is_not_published():
    """This model was changed in a way that its settings do not say."""
    stock = Encoder.load(save_transformers("dinov2", "theirs"))
    stock.model.layernorm.eps = 0.5
    with pytest.raises(BadValue, match="gives other features"), claim_export("export") as output:
        write_export(output, stock)
    assert [path.name for path in Path().iterdir()] == ["theirs"]


@pytest.mark.parametrize("options", [{"crop_mode": "border"}, {"intensity": [0, 200]}])
def test_an_export_has_no_processor_that_would_be_wrong(options, images, capsys):
    evaluate(save_transformers("vit", "theirs"), images, save="export", **options)
    assert not Path("export/preprocessor_config.json").exists()
    assert "No image processor suits" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("kind", "changes", "difference"),
    [
        ("vit", {"size": {"height": 32, "width": 64}}, "3 x 32 x 64 values"),
        ("vit", {"size": {"shortest_edge": 32}}, "3 x 32 x 49 values for a picture of"),
        ("vit", {"resample": Image.Resampling.NEAREST}, "another filter"),
        ("vit", {"image_std": 2.0}, "std is a fraction"),
        ("vit", {"size": {"height": 10**5, "width": 10**5}}, "at most 4,096"),
        ("dinov2", {"size": {"shortest_edge": 28}}, "adds a border"),
    ],
)
def test_a_processor_that_we_cannot_follow_is_an_error(kind, changes, difference):
    with pytest.raises(BadValue, match=difference):
        Encoder.load(save_transformers(kind, "theirs", **changes))


def test_a_processor_that_swaps_channels_is_an_error():
    save_transformers("vit", "theirs")
    hf.MobileViTImageProcessor(size=36, crop_size=32).save_pretrained("theirs")
    with pytest.raises(BadValue, match="reorders channels"):
        Encoder.load("theirs")


@pytest.mark.parametrize(
    ("changes", "difference"),
    [
        ({"input_size": (3, 96, 64)}, "3 x 96 x 64 values"),
        ({"crop_pct": 1.15}, "adds a border"),
        ({"interpolation": "lanczos"}, "another filter"),
    ],
)
def test_a_timm_transform_that_we_cannot_follow_is_an_error(changes, difference):
    with pytest.raises(BadValue, match=difference):
        Encoder.load(save_timm("test_resnet", "theirs", **changes))


@pytest.mark.parametrize(
    ("save", "name", "changes"),
    [
        (save_timm, "vit_tiny_patch16_224", {"model_args": {"depth": 1200}}),
        (save_timm, "test_resnet", {"model_args": {"num_classes": 4_000_000}}),
        (save_transformers, "dinov2", {"num_hidden_layers": 10**9}),
        (save_transformers, "vit", {"num_hidden_layers": 10**6}),
        (save_transformers, "convnext", {"depths": [10**9] * 4}),
        (save_transformers, "vit", {"hidden_size": 16_384}),
    ],
)
def test_settings_far_larger_than_the_weights_are_refused_before_they_are_built(
    save, name, changes
):
    config = Path(save(name, "theirs"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(BadValue, match=r"far larger model than the weights|past the limit"):
        Encoder.load("theirs")


@pytest.mark.parametrize("classifies", [True, False])
@torch.no_grad()
def test_a_timm_model_that_transformers_saved(classifies, photos):
    maker = hf.AutoModelForImageClassification if classifies else hf.AutoModel
    labels = {"id2label": {0: "cat", 1: "dog", 2: "eel"}}
    config = Path(save_timm("test_resnet", "timms"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_args": None}))
    model = maker.from_pretrained("timms", **labels)
    model.save_pretrained("theirs")
    features, classifier = ours("theirs", photos), Encoder.load("theirs").classifier
    assert_alike(features, in_timm("timms", photos))
    assert (classifier is not None) == classifies
    if classifies:
        pixels = hf.AutoImageProcessor.from_pretrained("timms")(opened(photos)).pixel_values
        assert_alike(classifier(features), model(pixels).logits)
        assert classifier.classes == ["cat", "dog", "eel"]


def test_other_numbers_in_a_config_may_be_large():
    config = Path(save_transformers("vit", "theirs"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"trained_on_day": 20240131}))
    assert Encoder.load("theirs").image_size == 32
