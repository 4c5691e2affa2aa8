"""Every kind of MODEL, against its own library's features and preprocessing."""

import csv
import json
import re
import shutil
import threading
from argparse import Namespace
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers as hf
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import save_file
from timm.data import create_transform, resolve_model_data_config

from recipes.embed import embed
from recipes.encoder import Encoder
from recipes.evaluate import evaluate
from recipes.export import export
from recipes.fit import fit
from recipes.methods import SimCLR
from recipes.predict import predict
from tests.images import folder_of, run, tiny, write_bands, write_classes, write_image
from tests.pretrained import CLIP, CONVNET, DINOV2, RESNET, VIT, as_if_trained, snapshot
from tests.recipes.method_cases import build
from toolkit.errors import BadValue, MismatchedWeights, MissingFile

OF_THE_BACKBONE = ("backbone", "patch_size", "backbone_args")
pytestmark = pytest.mark.usefixtures("no_report", "hub")


def embedded(model, sizes=((48, 32), (32, 64), (40, 40)), **settings):
    """Our features, and the images as Pillow opens them."""
    for seed, size in enumerate(sizes):
        write_image(f"d/{seed}.png", size=size, seed=seed)
    embed(model, "d", "features.npz", **settings)
    with np.load("features.npz") as saved:
        found = torch.from_numpy(saved["features"]), [Image.open(p) for p in saved["paths"]]
    Path("features.npz").unlink()
    return found


def assert_alike(ours, theirs):
    """Two resizers may round a pixel differently."""
    assert (ours - theirs).norm() < 0.005 * theirs.norm()


@pytest.mark.parametrize("name", [RESNET, "resnet18.a1_in1k"])
@torch.no_grad()
def test_a_timm_name_gives_timms_features_and_classes(name):
    ours, images = embedded(name)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    inputs = torch.stack(list(map(create_transform(**resolve_model_data_config(model)), images)))
    theirs = model.forward_head(model.forward_features(inputs), pre_logits=True)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    classifier = Encoder.load(name).classifier
    assert_alike(classifier(ours), model(inputs))
    assert classifier.classes[1].startswith("goldfish")


@pytest.mark.parametrize(
    ("name", "features"),
    [
        (DINOV2, lambda model, x: model(x).last_hidden_state[:, 0]),
        (VIT, lambda model, x: model(x).last_hidden_state[:, 0]),  # and not its untrained pooler
        (CONVNET, lambda model, x: model(x).last_hidden_state.mean(dim=(2, 3))),
        (CLIP, lambda model, x: model.vision_model(x).pooler_output),
    ],
)
@torch.no_grad()
def test_a_hugging_face_model_gives_its_own_features(name, features, hub):
    ours, images = embedded(name)
    inputs = hf.AutoImageProcessor.from_pretrained(name)(images, return_tensors="pt").pixel_values
    assert_alike(ours, features(hf.AutoModel.from_pretrained(name), inputs))
    assert torch.equal(ours, embedded(snapshot(hub, name))[0])
    classifier = Encoder.load(name).classifier
    assert (classifier is not None) == (name in (VIT, CONVNET))
    if classifier:
        whole = hf.AutoModelForImageClassification.from_pretrained(name)
        assert_alike(classifier(ours), whole(inputs).logits)
        assert classifier.classes == ["cat", "dog", "eel"]


@torch.no_grad()
def test_a_folder_that_timm_saved():
    model = as_if_trained(timm.create_model("resnet10t", num_classes=2))
    model.pretrained_cfg.update(mean=(0.1, 0.2, 0.3), input_size=(3, 32, 32), crop_pct=1.0)
    names = {"label_names": ["no", "yes"]}
    timm.models._hub.save_for_hf(model, "saved", model_config=names, safe_serialization=True)
    ours, images = embedded("saved")
    inputs = torch.stack(list(map(create_transform(**resolve_model_data_config(model)), images)))
    classifier = Encoder.load("saved").classifier
    assert_alike(classifier(ours), model(inputs))
    assert classifier.classes == ["no", "yes"]


def test_a_torchvision_name_has_its_weights_preset_and_classes():
    model, weights = torchvision.models.resnet18(), torchvision.models.ResNet18_Weights.DEFAULT
    (folder := Path(torch.hub.get_dir(), "checkpoints")).mkdir(parents=True)
    torch.save(as_if_trained(model).state_dict(), folder / Path(weights.url).name)
    ours, images = embedded("torchvision/resnet18")
    classifier = Encoder.load("torchvision/resnet18").classifier
    assert_alike(classifier(ours), model(torch.stack(list(map(weights.transforms(), images)))))
    assert classifier.classes == weights.meta["categories"]


def under(prefix, model):
    return {prefix + key: weight for key, weight in model.state_dict().items()}


@pytest.mark.parametrize(
    "save",
    [
        lambda model: save_file(model.state_dict(), "w.safetensors"),
        lambda model: torch.save(model.state_dict(), "w.pth"),
        lambda model: torch.save({"encoder": model.state_dict()}, "w.pth"),
        lambda model: torch.save({"model": under("module.", model), "args": Namespace()}, "w.pth"),
        lambda model: torch.save({"state_dict": under("net.", model), "epoch": 3}, "w.ckpt"),
    ],
)
def test_a_weights_file_for_a_named_backbone(save):
    save(model := as_if_trained(torchvision.models.resnet18()))
    (path,) = Path().glob("w.*")
    with pytest.raises(BadValue, match="--backbone resnet50"):
        Encoder.load(path)
    model.fc, images = torch.nn.Identity(), torch.randn(2, 3, 32, 32)
    assert torch.equal(Encoder.load(path, "resnet18").model(images), model(images))
    method = build("SimCLR", "resnet18", pretrained=str(path)).eval()
    assert torch.equal(method(images), model(images))


def test_a_file_with_two_copies_says_which_it_takes():
    first, second = (torchvision.models.resnet18() for _ in "ab")
    torch.save(under("left.", first) | under("right.", second), "w.pth")
    with pytest.warns(UserWarning, match=r"using left\.\*, and not right"):
        assert torch.equal(Encoder.load("w.pth", "resnet18").model.conv1.weight, first.conv1.weight)


@pytest.mark.parametrize(("saved", "named"), [("resnet34", "resnet18"), ("resnet18", "resnet34")])
def test_another_backbones_weights_are_errors(saved, named):
    torch.save(torchvision.models.get_model(saved).state_dict(), "w.pth")
    with pytest.raises(MismatchedWeights, match=r"layer1\.2"):
        Encoder.load("w.pth", named)


@pytest.mark.parametrize("name", ["runs/last.ckpt", "nobody/nothing", "a/b/c", "resnet_mini", ""])
def test_a_name_that_leads_nowhere(name):
    with pytest.raises(MissingFile, match="there is no checkpoint"):
        Encoder.load(name)


@pytest.mark.parametrize("name", [DINOV2, CONVNET, RESNET])
@pytest.mark.slow
def test_a_run_starts_from_a_name_and_then_needs_it_no_more(name, images, monkeypatch):
    start = Encoder.load(name)
    still = {"optimizer": {"init_args": {"lr": 0.0}}}
    model = {"backbone": None, "pretrained": name, "freeze_batch_norm": True, "optimization": still}
    data = {"root": images, "batch_size": 8, "image_size": 28}
    done = fit("quickstart", model=model, data=data, trainer={"max_steps": 1})
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "nowhere")
    end, pixels = Encoder.load(done.checkpoint), torch.randn(2, 3, 28, 28)
    assert end.inputs == start.inputs
    assert torch.equal(end.model(pixels), start.model(pixels))
    method = SimCLR.load_from_checkpoint(done.checkpoint).eval()
    torch.testing.assert_close(method(pixels), start.model(pixels))
    more = fit(ckpt_path=done.checkpoint, trainer={"max_steps": 2})
    assert torch.load(more.checkpoint, weights_only=True)["global_step"] == 2


def test_a_hugging_face_stem_is_adapted_to_bands():
    write_bands("d", side=28)
    model = ["--model.backbone=null", f"--model.pretrained={DINOV2}", "--data.image_size=28"]
    cli = run(tiny("d", *model))
    encoder, pixels = Encoder.load(folder_of(cli) / "last.ckpt"), torch.randn(2, 5, 28, 28)
    torch.testing.assert_close(encoder.model(pixels), cli.model.eval()(pixels))


def test_a_configs_backbone_must_be_the_models():
    assert build("SimCLR", "resnet18", pretrained=RESNET).architecture.library == "timm"
    with pytest.raises(BadValue, match=r"set model\.backbone and its other settings to null"):
        build("SimCLR", "resnet34", pretrained=RESNET)


@pytest.mark.parametrize("same_settings", [True, False])
@pytest.mark.slow
def test_a_vit_goes_on_at_another_resolution(same_settings, images):
    vit = ["--model.backbone=vit_mini", "--model.patch_size=8"]
    mae = [*("--model.decoder_dim=16", "--model.decoder_depth=1", "--model.decoder_heads=2")]
    first = run(tiny(images, *vit, *mae, config="cifar10/mae_vit"))
    vit = vit if same_settings else [f"--model.{key}=null" for key in OF_THE_BACKBONE]
    more = ["--data.image_size=48", f"--model.pretrained={folder_of(first)}/last.ckpt"]
    second = run(tiny(images, *vit, *mae, *more, config="cifar10/mae_vit"))
    old, new = (cli.model.backbone.pos_embed[0, 1:].T for cli in (first, second))
    enlarged = torch.nn.functional.interpolate(
        old.reshape(1, -1, 4, 4), size=6, mode="bicubic", antialias=True
    )
    torch.testing.assert_close(new, enlarged.reshape(-1, 36))


def test_a_vits_weights_file_has_its_own_size_and_takes_others_that_fit():
    torch.save((vit := build("SimCLR").backbone).state_dict(), "w.pth")
    encoder = Encoder.load("w.pth", "vit_mini")
    assert encoder.image_size == 16 and torch.equal(encoder.model.pos_embed, vit.pos_embed)
    assert embedded("w.pth", backbone="vit_mini", image_size=32)[0].shape == (3, 96)
    with pytest.raises(BadValue, match="cannot take 30-pixel"):
        embedded("w.pth", backbone="vit_mini", image_size=30)


def test_code_that_a_model_names_is_not_run(hub):
    shutil.copytree(snapshot(hub, DINOV2), "m")
    Path("m/theirs.py").write_text("open('ran', 'w')")
    config = json.loads(Path("m/config.json").read_text())
    config["auto_map"] = {"AutoConfig": "theirs.Config", "AutoModel": "theirs.Model"}
    config["attn_implementation"] = config["_attn_implementation_internal"] = "someone/kernel"
    Path("m/config.json").write_text(json.dumps(config))
    assert Encoder.load("m").model.config._attn_implementation == "sdpa"
    Path("m/config.json").write_text(json.dumps(config | {"model_type": "theirs"}))
    with pytest.raises(BadValue, match="cannot open m"):
        Encoder.load("m")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("kind", "args"),
    [
        ("dinov2", {"attn_implementation": "someone/kernel"}),
        ("dinov2", {"num_hidden_layers": 10**9}),
        ("timm_wrapper", {}),
        ("detr", {}),
        ("gpt2", {}),
    ],
)
def test_a_stored_hugging_face_architecture_is_only_data(kind, args):
    architecture = {"library": "transformers", "name": kind, "args": args, "small_stem": False}
    about = {"architecture": architecture, "image_size": 28, "eval_crop": 1.0, "method": "SimCLR"}
    torch.save({"encoder": about | {"classes": []}, "state_dict": {}}, "m.ckpt")
    with pytest.raises(BadValue, match=r"takes no setting|past the limit|not a plain image"):
        Encoder.load("m.ckpt")


def test_a_weights_file_with_numpy_values_beside_the_weights():
    model = torchvision.models.resnet18()
    scores = {"best": np.float64(0.5), "all": np.arange(3.0), "epoch": np.int64(3)}
    for is_zip in (True, False):
        content = {"state_dict": model.state_dict(), **scores}
        torch.save(content, "w.pth", _use_new_zipfile_serialization=is_zip)
        assert torch.equal(Encoder.load("w.pth", "resnet18").model.conv1.weight, model.conv1.weight)
    torch.save(content | {"folder": Path("runs")}, "w.pth")
    with pytest.raises(BadValue, match="save only its state dict"):
        Encoder.load("w.pth", "resnet18")


@pytest.mark.parametrize("backbone", ["timm/resnet18", "torchvision/resnet18", "timm/test_vit"])
@pytest.mark.parametrize("bands", [1, 13])
def test_a_weights_file_says_how_many_bands_it_takes(backbone, bands):
    model = timm.create_model(backbone.partition("/")[2], in_chans=bands, num_classes=0)
    torch.save(as_if_trained(model).state_dict(), "w.pth")
    encoder = Encoder.load("w.pth", backbone)
    pixels = torch.randn(2, bands, encoder.image_size, encoder.image_size)
    assert encoder.inputs.channels == bands
    torch.testing.assert_close(encoder.model(pixels), model(pixels))


@pytest.mark.parametrize("registers", [0, 4])
@torch.no_grad()
def test_a_weights_file_of_dinov2s_training_code(registers):
    """That code is timm's plain ViT, but for its chunks of blocks and a few names."""
    plain = timm.create_model("vit_small_patch14_dinov2", img_size=42).eval()
    weights = {
        re.sub(r"blocks\.(\d+)", lambda n: f"blocks.{int(n[1]) // 3}.{n[1]}", key): weight
        for key, weight in plain.state_dict().items()
    }
    tokens = torch.randn(1, registers, 384)
    weights |= {"mask_token": torch.zeros(1, 384)} | (
        {"register_tokens": tokens} if registers else {}
    )
    torch.save({"teacher": {f"backbone.{key}": w for key, w in weights.items()}}, "w.pth")
    encoder = Encoder.load("w.pth", f"timm/vit_small_patch14{'_reg4' * bool(registers)}_dinov2")
    assert encoder.image_size == 42

    pixels = torch.randn(2, 3, 42, 42)
    states = torch.cat([plain.cls_token, plain.patch_embed(pixels[:1])], dim=1) + plain.pos_embed
    states = torch.cat([states[:, :1], tokens, states[:, 1:]], dim=1)
    expected = plain.norm(plain.blocks(states))[:, 0]
    torch.testing.assert_close(encoder.model(pixels[:1]), expected, atol=1e-4, rtol=1e-4)


def test_a_gated_model_is_called_gated(monkeypatch):
    class Gate(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Gate) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        local = partial(
            hf_hub_download, endpoint=f"http://127.0.0.1:{server.server_port}", token=False
        )
        monkeypatch.setattr("recipes.encoder.lookup.hf_hub_download", local)
        with pytest.raises(OSError, match=r"someone/model is gated.*hf auth login"):
            Encoder.load("someone/model")
        server.shutdown()


@pytest.mark.parametrize(
    "head", [{"num_labels": 1}, {"num_labels": 4, "problem_type": "multi_label_classification"}]
)
def test_a_sigmoid_classifier_gives_its_own_probabilities(head):
    model = hf.ViTForImageClassification.from_pretrained(VIT, ignore_mismatched_sizes=True, **head)
    torch.nn.init.normal_(model.classifier.weight, std=0.2)
    model.save_pretrained("m")
    hf.AutoImageProcessor.from_pretrained(VIT).save_pretrained("m")
    export("m", "export")
    write_image("d/a.png", size=(32, 32))
    theirs = hf.pipeline("image-classification", "m")(Image.open("d/a.png"))[0]
    for name in ("m", "export"):
        predict(name, "d", f"{name}.csv")
        _, label, probability = list(csv.reader(Path(f"{name}.csv").read_text().splitlines()))[1]
        assert label == theirs["label"]
        assert float(probability) == pytest.approx(theirs["score"], abs=1e-4)


def test_a_regression_is_no_classifier():
    head = {"num_labels": 3, "problem_type": "regression"}
    hf.ViTForImageClassification.from_pretrained(VIT, **head).save_pretrained("m")
    hf.AutoImageProcessor.from_pretrained(VIT).save_pretrained("m")
    assert Encoder.load("m").classifier is None


@pytest.mark.parametrize("names", ["timm", "torchvision", "others"])
def test_imagenets_classifier_is_scored_on_folders_named_by_wordnet_id(names):
    labels = {
        "timm": timm.data.ImageNetInfo().label_descriptions(),
        "torchvision": torchvision.models.ResNet18_Weights.DEFAULT.meta["categories"],
        "others": [f"part {number}" for number in range(1000)],
    }[names]
    model = as_if_trained(timm.create_model("test_resnet"))
    model.fc.bias.data[1] = 100  # it always says goldfish, which is n01443537
    config = {"label_names": labels}
    timm.models._hub.save_for_hf(model, "m", model_config=config, safe_serialization=True)
    write_classes("d", 6, ["n01443537"])
    write_classes("d", 2, ["n01440764"], first_seed=10)
    result = evaluate("m", "d", image_size=32, holdout=0.5, near_copies=False)
    assert result.get("classifier_top1") == (None if names == "others" else 0.75)
