"""Input settings: where they come from, and that everything uses them."""

import json
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import tifffile
import timm
import torch
from PIL import Image
from torch import nn

from recipes.augment import MEAN, STD, Augment
from recipes.cli import main
from recipes.data import ImageData
from recipes.data.loaders.centre_crops import CentreCropReader
from recipes.embed import embed
from recipes.encoder import Encoder
from recipes.export import export
from recipes.fit import fit
from recipes.methods import SimCLR, Supervised
from recipes.support.inputs import Inputs, Resizing
from tests.backbones import Quadrants
from tests.documents import examples
from tests.images import Batches, folder_of, names, run, tiny, write_bands
from tests.modules import SaveAt, trainer
from tests.optimizer_cases import assert_same
from tests.processes import quick_spawn
from tests.recipes.method_cases import HEADS, METHODS, build
from toolkit import Optimization

ADAM = Optimization(partial(torch.optim.Adam, lr=0.01))
FROZEN = Optimization(partial(torch.optim.SGD, lr=0.0))
WHOLE = {"crop_scale": (1, 1), "flip": 0, "jitter_probability": 0, "grey": 0}
storages = pytest.mark.parametrize("storage", ["device", "stream"])


def measured(arrays, **settings):
    (data := ImageData(list(arrays), image_size=16, batch_size=1, **settings)).setup("fit")
    return data.images.plan.inputs


def data(root="d", views=2, **settings):
    return ImageData(root, None, 16, [Augment(copies=views, blur=0.5, solarize=0.5)], 4, **settings)


def test_ordinary_pictures_keep_the_usual_settings():
    grey = np.random.default_rng(0).integers(60, size=(20, 16, 16), dtype=np.uint8)
    as_floats = torch.from_numpy(grey)[:, None] / 255
    for arrays in (grey, as_floats, [*grey, grey[0] * np.uint16(1100)]):
        inputs = measured(arrays)
        assert (inputs.channels, inputs.intensity, inputs.mean, inputs.std) == (3, None, MEAN, STD)


@pytest.mark.parametrize(
    "trouble", ["none", "hot pixels", "a bright frame", "NaN", -9999, -3.4e38, 65535]
)
def test_the_measured_settings_withstand(trouble):
    random = np.random.default_rng(0)
    values = random.uniform((100, -5), (300, 5), (40, 30, 30, 2)).astype(np.float32)
    if trouble == "hot pixels":
        values[:, 3, 4:8] = random.uniform(1e4, 1e6, (40, 4, 2))
    elif trouble == "a bright frame":
        values[7] *= 500
    elif trouble != "none":
        values[::2, :20] = float(trouble)
    inputs = measured(values)
    np.testing.assert_allclose(inputs.intensity[0], (100, 300), atol=1)
    if trouble != "a bright frame":  # some of whose second band lies within the range
        np.testing.assert_allclose(inputs.intensity[1], (-5, 5), atol=0.1)
        np.testing.assert_allclose(
            [inputs.mean, inputs.std], [[0.5] * 2, [12**-0.5] * 2], atol=0.01
        )


@pytest.mark.parametrize("spot", ["even", "bright", "dark"])
def test_a_small_object_in_every_image_is_within_the_range(spot):
    random = np.random.default_rng(0)
    values = random.normal(100, 10, (20, 300, 300)).astype(np.int16)
    for image in values:
        top, left = random.integers(290, size=2)
        varied = random.normal(3900, 20, (3, 3))
        image[top : top + 3, left : left + 3] = {"even": 4000, "bright": varied, "dark": -varied}[
            spot
        ]
    values[:, 7, 7] = 30_000  # a hot pixel
    ((low, high),) = measured(values).intensity
    assert 3850 < max(high, -low) <= 4000


@pytest.mark.usefixtures("no_report")
def test_a_files_features_do_not_depend_on_its_neighbours(images):
    path, random = pretrained_run(images), np.random.default_rng(0)
    deep, plain = (
        random.integers(65536, size=(30, 40), dtype="u2"),
        random.integers(256, size=(30, 40), dtype="u1"),
    )
    sets = {
        "deep": [deep],
        "plain": [plain],
        "few": [deep, *[plain] * 5],
        "many": [*[deep] * 5, plain],
    }
    found = {}
    for name, arrays in sets.items():
        embed(path, arrays, f"{name}.npz")
        found[name] = np.load(f"{name}.npz")["features"]
    for name in ("few", "many"):
        np.testing.assert_allclose(found[name][0], found["deep"][0], atol=1e-5)
        np.testing.assert_allclose(found[name][-1], found["plain"][0], atol=1e-5)


def test_a_constant_band_and_a_sparse_one_stay_finite():
    values = np.zeros((12, 20, 20, 2), np.int16)
    values[..., 0], values[:, 3, 3, 1] = 7, 900
    inputs = measured(values)
    assert inputs.intensity == ((7, 14), (0, 900)) and inputs.std[0] == 1


@storages
def test_high_depth_values_reach_the_network_unrounded(storage):
    written = write_bands("d", top=60_000, side=16)
    settings = {"intensity": [0, 65535], "mean": 0.5, "std": [0.1, 0.2, 0.3, 0.4, 0.5]}
    images = ImageData("d", None, 16, [Augment(**WHOLE)], 4, storage=storage, **settings)
    trainer(max_steps=1, callbacks=[batches := Batches()]).fit(build("Supervised"), images)
    std = np.reshape(settings["std"], (5, 1, 1))
    expected = {name: (values / 65535 - 0.5) / std for name, values in written.items()}
    for view in batches.seen[0][0][0].numpy():
        assert min(np.abs(view - values).max() for values in expected.values()) < 1e-5
    evaluated, _ = next(iter(images.val_dataloader()))
    np.testing.assert_allclose(
        evaluated, [expected[n] for n in names(images.splits.val)][:4], atol=1e-5
    )


def test_8_bit_pictures_among_high_depth_ones_keep_their_own_range():
    write_bands("d", bands=3)
    Image.new("RGB", (20, 20), (255, 51, 0)).save("d/a/preview.png")
    (images := data(labelled=False)).setup("fit")
    pixels = images.splits.train.read(names(images.splits.train).index("d/a/preview.png"))
    torch.testing.assert_close(pixels[:, 0, 0], torch.tensor([1, 0.2, 0]))
    assert images.images.plan.inputs.intensity[0] == pytest.approx((1000, 3000), abs=5)


def test_a_range_for_8_bit_pictures_holds_beside_a_stray_high_depth_one():
    arrays = [np.full((16, 16), 50, np.uint8)] * 5 + [np.full((16, 16), 65535, np.uint16)]
    (images := ImageData(arrays, image_size=16, batch_size=1, intensity=[0, 200])).setup("fit")
    assert images.splits.train.pixels[:, 0, 0, 0].tolist() == pytest.approx([0.25] * 5 + [1])


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize(
    ("bands", "backbone"), [(1, "vit_mini"), (2, "resnet_mini"), (32, "vit_mini")]
)
def test_every_method_trains_and_loads_again(name, bands, backbone):
    write_bands("d", bands=bands)
    model = build(name, "vit_mini" if name == "MAE" else backbone)
    trainer(max_steps=2, callbacks=[SaveAt(2)]).fit(model, data(views=model.view_count or 3))
    again = type(model).load_from_checkpoint("2.ckpt")
    assert again.inputs == model.inputs == Encoder.load("2.ckpt").inputs
    assert model.inputs.channels == bands
    assert_same(again.state_dict().values(), model.state_dict().values())


@pytest.mark.usefixtures("no_report")
def test_one_telling_band_among_thirteen_is_learnt():
    write_bands("d", count=40, bands=13)
    metrics = run(
        tiny("d", "--trainer.max_epochs=3", "--data.holdout=0.25")
    ).trainer.callback_metrics
    assert metrics["val/knn_top1"] == metrics["val/probe_top1"] == 1


@pytest.mark.parametrize("backbone", ["resnet_mini", "resnet18", "vit_mini"])
@pytest.mark.slow
def test_the_export_embed_and_the_report_use_them(backbone, capsys):
    written = write_bands("d", side=24)
    cli = run(tiny("d", f"--model.backbone={backbone}"))
    export(checkpoint := folder_of(cli) / "last.ckpt", "encoder")
    write_bands("brighter", top=6000, side=24)  # which must not be measured anew
    embed("encoder", "brighter", "brighter.npz")
    embed(checkpoint, "d", "d.npz")
    (code,) = [code for code in examples("docs/exporting.md") if "safetensors" in code]
    exec(code, loaded := {})
    config = loaded["config"]
    low, high = np.reshape(config["intensity"], (-1, 2)).T[..., None, None]
    mean, std = np.reshape([config["mean"], config["std"]], (2, -1, 1, 1))
    for result in map(np.load, ("d.npz", "brighter.npz")):
        values = np.stack([tifffile.imread(path) for path in result["paths"]])
        inputs = (((values - low) / (high - low)).clip(0, 1) - mean) / std
        features = loaded["model"](torch.tensor(inputs).float()).detach()
        np.testing.assert_allclose(result["features"], features, atol=1e-4)
    assert sorted(np.load("d.npz")["paths"]) == sorted(written)
    report = (folder_of(cli) / "report.html").read_text()
    assert re.search(r"5 channels, intensity \[\[100\d,299\d\].*measured on \d+ images", report)


def pretrained_run(root, *more):
    return folder_of(run(tiny(root, *more))) / "last.ckpt"


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("backbone", ["resnet_mini", "resnet18"])
@pytest.mark.parametrize("bands", [1, 6])
def test_a_pretrained_rgb_stem_is_adapted(images, backbone, bands):
    path = pretrained_run(images, f"--model.backbone={backbone}")
    write_bands("d", bands=bands)
    model, source = SimCLR(FROZEN, pretrained=str(path), **HEADS), Encoder.load(path).model
    trainer(max_steps=1).fit(model, data(channels=bands))
    rgb = torch.randn(2, 3 if bands == 6 else 1, 16, 16)
    ours = model.backbone.conv1.eval() if backbone == "resnet18" else model.backbone.conv1
    theirs = source.conv1
    same = rgb.repeat(1, 2, 1, 1) if bands == 6 else rgb
    torch.testing.assert_close(ours(same), theirs(rgb.expand(-1, 3, -1, -1)))


@pytest.mark.usefixtures("no_report")
def test_a_pretrained_encoder_brings_its_settings(images):
    write_bands("d")
    source = Encoder.load(path := pretrained_run("d")).inputs
    write_bands("brighter", top=5000)
    assert run(tiny("brighter", f"--model.pretrained={path}")).model.inputs == source
    write_bands("dim", top=100)
    with pytest.raises(ValueError, match=r"mostly lie outside .*data\.intensity"):
        run(tiny("dim", f"--model.pretrained={path}"))
    with pytest.raises(ValueError, match="trained on 5 channels and the data has 3"):
        run(tiny(images, f"--model.pretrained={path}"))
    with pytest.raises(ValueError, match="images have 3 channels, and the encoder takes 5"):
        embed(path, images, "features.npz")


def test_pretrained_weights_bring_their_mean_and_std(images):
    args = {"depth": 1, "embed_dim": 24, "img_size": 16}
    weights = timm.create_model(name := "vit_tiny_patch16_224", **args).state_dict()
    safetensors.torch.save_file(weights, "weights.safetensors")
    args["pretrained_cfg_overlay"] = {"file": "weights.safetensors", "custom_load": False}
    write_bands("d", bands=1)
    for root in (images, "d"):
        model = SimCLR(FROZEN, name, 16, backbone_args=args, pretrained=True, **HEADS)
        trainer(max_steps=1).fit(model, data(root))
        assert model.inputs.mean == model.inputs.std == (0.5, 0.5, 0.5)
    assert model.inputs.ranges == pytest.approx([0, 4000], abs=5)


@pytest.mark.usefixtures("no_report")
def test_an_8_bit_encoder_embeds_high_depth_files_by_their_types_range_or_a_given_one(images):
    path = pretrained_run(images)
    for name, factor in (("plain", 1), ("whole", 257), ("dim", 4)):
        Path(name).mkdir()
        for index, values in enumerate(np.random.default_rng(0).integers(256, size=(4, 24, 24))):
            tifffile.imwrite(
                f"{name}/{index}.tif", (values * factor).astype("u2" if factor > 1 else "u1")
            )
    with pytest.raises(ValueError, match=r"no intensity range.*\[0,1020\].*as intensity"):
        embed(path, "dim", "dim.npz")
    main(["embed", str(path), "dim", "given.npz", "--intensity=[0,1020]"])
    for name in ("plain", "whole"):
        embed(path, name, f"{name}.npz")
    for name in ("whole", "given"):
        ours, plain = (np.load(f"{each}.npz")["features"] for each in (name, "plain"))
        np.testing.assert_allclose(ours, plain, atol=1e-5)


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("how", ["fit", "own Trainer"])
def test_a_resume_keeps_them_and_says_which_images_changed(how, changes):
    def train(path=None):
        if how == "fit":
            more = [f"--ckpt_path={path}"] * bool(path)
            return run(tiny("d", "--trainer.max_epochs=3", *more), SaveAt(1)).model.inputs
        model = build("BYOL")
        trainer(max_steps=3, callbacks=[SaveAt(1)]).fit(model, images := data(), ckpt_path=path)
        assert images.images.plan.inputs == model.inputs
        return model.inputs

    write_bands("d")
    inputs = train()
    assert train("1.ckpt") == inputs and changes == []
    write_bands("brighter", top=5000)
    Path("brighter/a/0.tif").rename("d/a/new.tif")
    Path("d/b/1.tif").unlink()
    assert train("1.ckpt") == inputs
    (line,) = changes
    assert "1 new (d/a/new.tif) and 1 gone" in line


def test_they_travel_with_a_plain_state_dict():
    write_bands("d")
    trainer(max_steps=1).fit(model := build("MAE", probe=False), data(views=1))
    torch.save(model.state_dict(), "weights.pt")
    (again := build("MAE", probe=False)).load_state_dict(
        torch.load("weights.pt", weights_only=True)
    )
    assert again.inputs == model.inputs != build("MAE").inputs


def conv_net(channels):
    return nn.Sequential(nn.Conv2d(channels, 8, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())


@pytest.mark.parametrize(
    ("built_for", "bands", "used"), [(5, 5, 5), (3, 5, 5), (3, 1, 3), (1, 3, 1)]
)
def test_a_backbone_of_ones_own(built_for, bands, used):
    write_bands("d", bands=bands)
    model = Supervised(ADAM, conv_net(built_for))
    trainer(max_steps=1, callbacks=[SaveAt(1)]).fit(model, data(views=1))
    encoder = Encoder.load("1.ckpt", conv_net(built_for))
    assert encoder.inputs.channels == used
    assert_same(encoder.model.parameters(), model.backbone.parameters())
    first, again = (
        trainer().validate(each, data(views=1), ckpt_path=path, verbose=False)
        for each, path in ((model, None), (Supervised(ADAM, conv_net(built_for)), "1.ckpt"))
    )
    assert first == again


def test_what_cannot_fit_is_an_error_with_its_cause():
    write_bands("d")
    with pytest.raises(ValueError, match="takes 3 channels and the data has 5"):
        trainer().fit(Supervised(ADAM, Quadrants()), data(views=1))
    with pytest.raises(ValueError, match=r"images have 5 channels, and data\.channels is 3"):
        data(channels=3).setup("fit")
    with pytest.raises(ValueError, match=r"data\.mean has 2 entries, and the channels are 5"):
        data(mean=[0.1, 0.2]).setup("fit")
    Image.new("L", (20, 20)).save("d/a/mask.png")
    with pytest.warns(UserWarning, match=r"mask\.png: it has 1 channel, where 5 are needed"):
        data().setup("fit")


@pytest.mark.parametrize(
    "settings",
    [
        *({"channels": 33}, {"channels": 0}, {"intensity": [5, 5]}, {"intensity": [0, 1, 2]}),
        *(
            {"intensity": [0, float("inf")]},
            {"mean": 1353.7},
            {"std": 0},
            {"cache_gb": 0},
            {"negative_labels": "drop"},
        ),
    ],
)
def test_bad_settings(settings, images):
    with pytest.raises(ValueError, match=f"data.{next(iter(settings))}"):
        ImageData(images, **settings)


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("change", [{"std": [0, 0, 0]}, {"channels": 10**9}, {"intensity": "x"}])
def test_damaged_settings_in_an_export(change, images):
    export(pretrained_run(images), "encoder")
    config = Path("encoder/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ValueError, match=f"encoder is damaged: its {next(iter(change))}"):
        Encoder.load("encoder")


@pytest.mark.usefixtures("no_report")
def test_the_packaged_images_in_one_channel():
    short = {"max_steps": 1, "enable_progress_bar": False, "limit_val_batches": 0}
    result = fit("quickstart", data={"channels": 1}, trainer=short, pixel_baseline=False)
    inputs = Encoder.load(result.checkpoint).inputs
    assert inputs.channels == 1 and inputs.mean[0] == pytest.approx(0.286, abs=0.05)


@pytest.mark.slow
def test_under_ddp_spawn_this_process_gets_the_adapted_model():
    write_bands("d")
    model = build("BYOL")
    trainer(max_steps=1, devices=2, strategy=quick_spawn()).fit(model, data())
    (alone := data()).setup("fit")
    assert model.inputs == alone.images.plan.inputs and model.teach(
        torch.zeros(2, 5, 16, 16)
    ).shape == (2, 8)


def test_images_in_memory_are_resized_for_a_pretrained_model_as_files_are(images):
    (found := ImageData(images, image_size=32, batch_size=1)).setup("fit")
    inputs, rows = Inputs(resizing=Resizing("bicubic")), list(range(9))
    from_memory, from_files = (
        CentreCropReader(replace(val, inputs=inputs), 32, 0.9).read(rows).pixels[0]
        for val in (found.splits.val, found.images.found.val)
    )
    assert found.splits.val.pixels is not None and torch.equal(from_memory, from_files)
