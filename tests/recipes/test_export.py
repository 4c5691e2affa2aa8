"""export and embed, against the lines that the docs give to load an export."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.functional import normalize, to_tensor

from recipes.augment import MEAN, STD
from recipes.cli import main
from recipes.embed import embed
from recipes.encoder import Encoder
from tests.documents import examples
from tests.images import folder_of, run, tiny, write_image
from tests.processes import ROOT

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.mark.parametrize(
    "backbone",
    [
        ["--model.backbone=resnet_mini"],
        ["--model.backbone=resnet18", "--model.small_stem=true"],
        ["--model.backbone=vit_mini", "--model.patch_size=4"],
    ],
)
@pytest.mark.slow
def test_stock_models_give_the_same_features(backbone, images):
    cli = run(tiny(images, *backbone, "--data.image_size=20", "--trainer.limit_val_batches=0"))
    checkpoint = str(folder_of(cli) / "last.ckpt")
    main(["export", checkpoint, "encoder"])
    main(["embed", checkpoint, str(images / "val"), "features.npz", "--batch_size=4"])

    (code,) = [code for code in examples("docs/recipes.md") if "safetensors" in code]
    assert "recipes" not in code and "toolkit" not in code
    exec(code, loaded := {})
    model, config = loaded["model"], loaded["config"]
    with np.load("features.npz") as saved, torch.no_grad():
        assert sorted(saved["paths"]) == sorted(map(str, images.glob("val/*/*")))
        pixels = torch.stack([to_tensor(Image.open(path)) for path in saved["paths"]])
        inputs = normalize(pixels, config["mean"], config["std"])
        torch.testing.assert_close(model(inputs), cli.model.eval()(inputs), atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(model(inputs).numpy(), saved["features"], atol=1e-4, rtol=1e-4)
    assert config["input_size"] == 20

    before = Path("features.npz").read_bytes()
    with pytest.raises(SystemExit):
        main(["embed", checkpoint, str(images), "features.npz"])
    assert Path("features.npz").read_bytes() == before


RELEASED = ROOT / "tests/released/0.1.0/last.ckpt"


def test_embed_looks_at_the_central_share_that_the_run_evaluated_on():
    checkpoint = torch.load(RELEASED, weights_only=True)
    checkpoint["encoder"]["eval_crop"] = 0.5
    torch.save(checkpoint, "cropping.ckpt")
    write_image("d/wide.png", size=(64, 48))
    embed("cropping.ckpt", "d", "features.npz")
    centre = to_tensor(Image.open("d/wide.png").crop((20, 12, 44, 36)))
    with torch.no_grad():
        expected = Encoder.load(RELEASED).model(normalize(centre, MEAN, STD)[None])
    torch.testing.assert_close(np.load("features.npz")["features"], expected.numpy())


@pytest.mark.parametrize("command", ["export", "embed"])
def test_a_failed_write_leaves_nothing_in_the_way_of_a_retry(command, images, capsys):
    resource = pytest.importorskip("resource")
    target = ["out"] if command == "export" else [str(images), "out/features.npz"]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(SystemExit, match="2"):
            main([command, str(RELEASED), *target])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert re.search(r"error: out/\S+: File too large\n$", capsys.readouterr().err)
    assert list(Path("out").iterdir()) == []
    main([command, str(RELEASED), *target])
    assert len(list(Path("out").iterdir())) == (2 if command == "export" else 1)


@pytest.mark.skipif(not Path("/proc/self").is_dir(), reason="needs a folder that root cannot write")
def test_embed_tries_its_target_before_it_reads_an_image():
    Path("d").mkdir()
    Path("d/empty.png").touch()  # which would be the error otherwise
    with pytest.raises(OSError, match=r"/proc/features\.npz"):
        embed(RELEASED, "d", "/proc/features.npz")
