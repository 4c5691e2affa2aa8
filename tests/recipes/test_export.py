"""export and embed, against the lines that the docs give to load an export."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.functional import normalize, to_tensor

from recipes.cli import main
from tests.documents import examples
from tests.images import folder_of, run, tiny

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.mark.parametrize(
    "backbone",
    [
        ["--model.backbone=resnet_mini"],
        ["--model.backbone=resnet18", "--model.small_stem=true"],
        ["--model.backbone=vit_mini", "--model.patch_size=4"],
    ],
)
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
