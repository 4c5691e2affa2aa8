"""An export with a classifier, and a distillation from it, as format 2 stored them.

To add samples: `python -m tests.released.test_stored_models`.
"""

import contextlib
import shutil
import tempfile
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from timm.models._hub import save_for_hf

from recipes.encoder import Encoder
from recipes.evaluate import evaluate
from recipes.fit import fit
from tests.images import write_splits
from toolkit.migrate import FORMAT

SAMPLES = sorted(Path(__file__).parent.glob("*/models"))
IMAGES = torch.linspace(-2, 2, 2 * 3 * 16 * 16).view(2, 3, 16, 16)
pytestmark = pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.parent.name)


def test_a_classifier_gives_its_stored_logits(sample):
    encoder, seen = Encoder.load(sample / "classifier"), load_file(sample / "seen.safetensors")
    in_timm = timm.create_model(f"local-dir:{sample}/classifier", pretrained=True).eval()
    for logits in (encoder.classifier(encoder.model(IMAGES)), in_timm(IMAGES)):
        torch.testing.assert_close(logits, seen["logits"], atol=1e-3, rtol=1e-3)
    assert encoder.classifier.classes == ["blue", "green", "red"]
    assert encoder.inputs.resizing == ("bicubic", False, False)


@pytest.mark.usefixtures("no_report")
def test_a_distillation_knows_its_teacher_again(sample):
    shutil.copytree(sample, ".", dirs_exist_ok=True)
    write_splits("d")
    run = fit(ckpt_path="distil.ckpt", trainer={"max_steps": 3})
    before, after = (
        torch.load(path, weights_only=True) for path in ("distil.ckpt", run.checkpoint)
    )
    assert after["global_step"] == 3
    assert torch.equal(after["state_dict"]["mean"], before["state_dict"]["mean"])


def store(folder):
    tiny = {"embed_dim": 8, "depth": 1, "num_heads": 1, "patch_size": 8, "img_size": 16}
    vit = timm.create_model("vit_tiny_patch16_224", num_classes=0, **tiny)
    vit.pretrained_cfg["input_size"] = (3, 16, 16)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        save_for_hf(vit, "vit", model_args=tiny, safe_serialization=True)
        evaluate("vit", write_splits("d"), save="classifier")
        shutil.copytree("classifier", folder / "classifier")
        model = {"teacher": "classifier", "teacher_cache": "cache", "backbone": "vit_mini"}
        data = {"root": "d", "image_size": 16, "batch_size": 8, "num_workers": 0}
        trainer = {"max_steps": 2, "accelerator": "cpu"}
        run = fit("distil", model=model | {"backbone_args": tiny}, data=data, trainer=trainer)
        checkpoint = torch.load(run.checkpoint, weights_only=True)
    checkpoint["callbacks"]["RunFolder"].update(earlier=[("runs/gone", 2)], working_dir=".")
    torch.save(checkpoint, folder / "distil.ckpt")
    encoder = Encoder.load(folder / "classifier")
    logits = encoder.classifier(encoder.model(IMAGES)).detach()
    save_file({"logits": logits}, folder / "seen.safetensors")


if __name__ == "__main__":
    store(Path(__file__).resolve().parent / f"format-{FORMAT}/models")
