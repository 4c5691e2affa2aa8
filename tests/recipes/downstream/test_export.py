"""export and embed, against timm, transformers, ONNX Runtime and the manual's own lines."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from onnxruntime import InferenceSession
from PIL import Image
from safetensors.torch import load_file
from torchvision.transforms.functional import normalize, to_tensor
from transformers import AutoModel

from recipes.augment import MEAN, STD
from recipes.cli import main
from recipes.embed import embed
from recipes.encoder import Encoder
from recipes.evaluate import evaluate
from recipes.export import export
from tests.documents import examples
from tests.images import folder_of, run, run_on_random_weights, tiny, write_bands, write_image
from tests.pretrained import DINOV2
from tests.processes import ROOT, Forked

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

    (code,) = [code for code in examples("docs/exporting.md") if "safetensors" in code]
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
FORMAT_2 = ROOT / "tests/released/format-2/encoder"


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


@pytest.mark.skipif(not Path("/proc/self").is_dir(), reason="needs a folder that root cannot write")
def test_embed_tries_its_target_before_it_reads_an_image():
    Path("d").mkdir()
    Path("d/empty.png").touch()  # which would be the error otherwise
    with pytest.raises(OSError, match=r"/proc/features\.npz"):
        embed(RELEASED, "d", "/proc/features.npz")


WITHOUT_US = """
import json, sys
import numpy as np, onnxruntime, timm, torch
from PIL import Image
sys.modules.update(recipes=None, toolkit=None)
model = timm.create_model("local-dir:model", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
images = torch.stack([transform(Image.open(path)) for path in np.load("features.npz")["paths"]])
with torch.no_grad():
    features, logits = model.forward_head(model.forward_features(images), True), model(images)
outputs = onnxruntime.InferenceSession("model/model.onnx").run(None, {"images": images.numpy()})
names = model.pretrained_cfg.get("label_names", [])
np.savez("theirs.npz", features, logits, *outputs, names=names)
"""


@pytest.mark.parametrize(
    ("config", "backbone"),
    [
        ("cifar10/finetune", "resnet18"),  # torchvision's
        ("cifar10/linear", "timm/resnet10t"),
        ("cifar10/finetune", "vit_mini"),
        ("quickstart", "vit_mini"),
    ],
)
@pytest.mark.slow
def test_timm_and_onnx_runtime_open_an_export_without_us(config, backbone, images):
    words = tiny(images, f"--model.backbone={backbone}", "--data.image_size=24", config=config)
    cli = run_on_random_weights(words)
    checkpoint = str(folder_of(cli) / "last.ckpt")
    for seed in range(5):
        write_image(f"d/{seed}.png", size=(24, 24), seed=seed)
    main(["export", checkpoint, "model", "--onnx"])
    embed(checkpoint, "d", "features.npz")
    Forked("-c", WITHOUT_US).output()

    ours, theirs = np.load("features.npz")["features"], np.load("theirs.npz")
    is_classifier, method = config != "quickstart", cli.model.eval()
    last = method.classifier(torch.from_numpy(ours)).detach() if is_classifier else ours
    for number, expected in enumerate([ours, last, ours, *[last] * is_classifier]):
        np.testing.assert_allclose(theirs[f"arr_{number}"], expected, atol=1e-4, rtol=1e-4)
    assert list(theirs["names"]) == method.classes * is_classifier
    for private_path in (sys.prefix, str(ROOT)):
        assert private_path.encode() not in Path("model/model.onnx").read_bytes()
    old, new = (json.loads((f / "config.json").read_text()) for f in (FORMAT_2, Path("model")))
    assert old.keys() <= new.keys()
    assert torch.equal(
        *(Encoder.load(m).model(torch.ones(1, 3, 24, 24)) for m in ("model", checkpoint))
    )


@pytest.mark.usefixtures("hub")
@pytest.mark.slow
def test_transformers_and_onnx_runtime_open_a_hugging_face_models_export(images):
    evaluate(DINOV2, images, save="classifier")
    export("classifier", "model", onnx=True)
    pixels = torch.randn(5, 3, 28, 28)
    expected = AutoModel.from_pretrained(DINOV2)(pixels).pooler_output.detach()
    assert torch.equal(AutoModel.from_pretrained("model")(pixels).pooler_output, expected)
    features, logits = InferenceSession("model/model.onnx").run(None, {"images": pixels.numpy()})
    np.testing.assert_allclose(features, expected, atol=1e-4)
    assert logits.shape == (5, 3)


def test_a_stem_for_bands_opens_in_timm():
    write_bands("d")
    cli = run(tiny("d", "--model.backbone=resnet18", "--trainer.limit_val_batches=0"))
    export(folder_of(cli) / "last.ckpt", "model")
    model, pixels = timm.create_model("local-dir:model", pretrained=True), torch.randn(2, 5, 24, 24)
    torch.testing.assert_close(model.eval()(pixels), cli.model.eval()(pixels))


def test_an_export_says_if_timm_cannot_open_it(capsys):
    export(RELEASED, "model")
    assert "timm has no stock model like it" in capsys.readouterr().out
    assert "architecture" not in json.loads(Path("model/config.json").read_text())


def test_the_classifier_may_be_left_out():
    source = RELEASED.parent / "finetune/last.ckpt"
    export(source, "whole")
    export(source, "bare", encoder_only=True)
    weights = torch.load(source, weights_only=True)["state_dict"]
    assert torch.equal(Encoder.load("whole").classifier.weight, weights["classifier.weight"])
    backbones = {key.removeprefix("backbone.") for key in weights if key.startswith("backbone.")}
    assert load_file("bare/model.safetensors").keys() == backbones


@pytest.mark.parametrize("teacher", [False, True])
def test_the_teacher_or_the_student(teacher, capsys):
    source = RELEASED.parent / "mocov3/last.ckpt"
    main(["export", str(source), "model", *["--network=teacher"] * teacher])
    assert f"It is the {'teacher' if teacher else 'student'}" in capsys.readouterr().out
    weights, exported = torch.load(source, weights_only=True)["state_dict"], Encoder.load("model")
    for prefix, is_it in (("teacher.0.", teacher), ("backbone.", not teacher)):
        pairs = exported.model.state_dict().items()
        assert all(torch.equal(weights[prefix + key], value) for key, value in pairs) == is_it


def test_a_missing_extra_is_named_before_any_work(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install 'layerwise\[onnx\]'"):
        export("nothing.ckpt", "model", onnx=True)
