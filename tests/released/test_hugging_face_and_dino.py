"""A Hugging Face backbone's export and a checkpoint of DINO, as format 2 stored them.

To add samples: `python -m tests.released.test_hugging_face_and_dino`.
"""

import contextlib
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from recipes.embed import embed
from recipes.evaluate import evaluate
from recipes.export import export
from recipes.fit import fit
from tests.images import write_image, write_splits

SAMPLES = sorted(Path(__file__).parent.glob("*/hugging_face_and_dino"))
pytestmark = pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.parent.name)


def features(model):
    """With an odd margin, which format 2 split in another way than transformers does."""
    write_image("new/a.png", size=(19, 16), seed=0)
    embed(model, "new", "features.npz")
    with np.load("features.npz") as saved:
        found = torch.from_numpy(saved["features"])
    Path("features.npz").unlink()
    return found


@pytest.mark.parametrize("name", ["export", "dino.ckpt"])
def test_the_features_are_the_stored_ones(sample, name):
    seen = load_file(sample / "seen.safetensors")[name]
    torch.testing.assert_close(features(sample / name), seen, atol=1e-4, rtol=1e-4)


def test_exporting_again_gives_the_published_names(sample):
    export(sample / "export", "again")
    assert "encoder.layer.0.attention.attention.query.weight" in load_file(
        "again/model.safetensors"
    )
    torch.testing.assert_close(features("again"), features(sample / "export"))


@pytest.mark.parametrize(("network", "prefix"), [(None, "teacher.0."), ("student", "backbone.")])
def test_dino_exports_its_teacher(sample, network, prefix):
    export(sample / "dino.ckpt", "model", network=network)
    weights = torch.load(sample / "dino.ckpt", weights_only=True)["state_dict"]
    assert not torch.equal(weights["teacher.0.cls_token"], weights["backbone.cls_token"])
    for key, weight in load_file("model/model.safetensors").items():
        assert torch.equal(weight, weights[prefix + key])


def store(folder):
    small = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = hf.ViTConfig(**small, num_attention_heads=1, image_size=16, patch_size=8)
    config.initializer_range = 0.2
    tiny = {"embed_dim": 8, "depth": 1, "num_heads": 1}
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        hf.ViTModel(config).save_pretrained("vit")
        hf.BitImageProcessor(size={"shortest_edge": 16}, crop_size=16).save_pretrained("vit")
        evaluate("vit", write_splits("d"), save=folder / "export")
        model = {"backbone_args": tiny, "hidden_dim": 8, "output_dim": 8, "prototypes": 8}
        data = {"root": "d", "image_size": 16, "batch_size": 8, "views": [{"copies": 2}]}
        trainer = {"max_steps": 3, "accelerator": "cpu", "precision": "32-true"}
        run = fit("cifar10/dino_vit", model=model, data=data, trainer=trainer)
        checkpoint = torch.load(run.checkpoint, weights_only=True)
        checkpoint["callbacks"]["RunFolder"].update(earlier=[("runs/gone", 3)], working_dir=".")
        torch.save(checkpoint, folder / "dino.ckpt")
        seen = {name: features(folder / name) for name in ("export", "dino.ckpt")}
    save_file(seen, folder / "seen.safetensors")


if __name__ == "__main__":
    from toolkit.migrate import FORMAT

    store(Path(__file__).resolve().parent / f"format-{FORMAT}/hugging_face_and_dino")
