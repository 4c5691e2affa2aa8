"""Other programs' checkpoints give their own network's features, through every command."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers as hf
from PIL import Image
from torch import nn

from recipes.cli import main
from recipes.embed import embed
from recipes.encoder import Encoder
from recipes.evaluate import evaluate
from recipes.export import export
from recipes.fit import fit
from recipes.methods import LinearEvaluation
from recipes.predict import predict
from tests.images import tiny, write_classes, write_image
from tests.recipes.encoder import published
from tests.recipes.encoder.published import DOUBTFUL, PLAIN, head, resnet, under
from toolkit import Optimization
from toolkit.errors import BadType, BadValue, MismatchedWeights

pytestmark = pytest.mark.usefixtures("no_report")
SGD = Optimization(partial(torch.optim.SGD, lr=0.1))


def saved(name, make):
    """Write a checkpoint and a picture, and return its networks' features and its backbone."""
    content, networks, transform = make()
    torch.save(content, "theirs.pth")
    write_image("new/a.png", size=(32, 32) if "CIFAR" in name else (300, 280))
    with torch.no_grad():
        pixels = transform(Image.open("new/a.png"))[None]
        features = {network: model(pixels) for network, model in networks.items()}
    if "ViT" in name:
        return features, "vit_small_patch16_224", {"depth": published.DEPTH}
    return features, "resnet18", {}


def error_of(expected, model="theirs.pth", **options):
    embed(model, "new", "features.npz", num_workers=0, **options)
    with np.load("features.npz") as file:
        found = torch.from_numpy(file["features"])
    Path("features.npz").unlink()
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize("name", PLAIN)
@pytest.mark.filterwarnings("error:.*holds this backbone")
def test_a_file_gives_the_features_of_its_own_program(name):
    features, backbone, args = saved(name, PLAIN[name])
    for network, expected in features.items():
        assert error_of(expected, backbone=backbone, backbone_args=args, network=network) < 1e-4


@pytest.mark.parametrize("name", DOUBTFUL)
def test_a_doubt_is_an_error_that_names_the_setting_which_ends_it(name):
    make, needed = DOUBTFUL[name]
    features, backbone, args = saved(name, make)
    with pytest.raises(BadValue, match=f"backbone_args {{{min(needed)}: "):
        Encoder.load("theirs.pth", backbone, backbone_args=args)
    assert error_of(features[None], backbone=backbone, backbone_args=args | needed) < 1e-4


@pytest.mark.parametrize("name", ["MoCo v3, ViT", "solo-learn, CIFAR"])
def test_an_export_and_a_run_keep_what_the_layout_has_shown(name, images):
    features, backbone, args = saved(name, PLAIN[name])
    words = [f"--backbone={backbone}", f"--backbone_args={json.dumps(args)}", "--network=teacher"]
    main(["export", "theirs.pth", "model", *words])
    assert error_of(features["teacher"], "model") < 1e-4

    model = {"backbone": backbone, "backbone_args": args, "pretrained": "theirs.pth"}
    model |= {"class_path": "LinearEvaluation", "network": "teacher"}
    model["optimization"] = {"optimizer": {"class_path": "SGD", "init_args": {"lr": 0.1}}}
    data = {"root": str(images), "batch_size": 8, "views": [{}]}
    short = {"max_steps": 1, "limit_val_batches": 0}
    fit({"model": model, "data": data, "trainer": short}, run_dir="run")
    Path("theirs.pth").unlink()
    run = fit(run_dir="run", trainer={"max_steps": 2})
    assert error_of(features["teacher"], run.checkpoint) < 1e-4
    assert LinearEvaluation.load_from_checkpoint(run.checkpoint).width == features[None].shape[1]


def test_a_small_stem_of_no_known_program_pads_by_one_as_the_setting_says():
    theirs, pixels = resnet(1), torch.randn(2, 3, 32, 32)
    torch.save(published.LIGHTNING | {"state_dict": under("net.", theirs)}, "theirs.pth")
    ours = LinearEvaluation(SGD, "resnet18", 32, small_stem=True, pretrained="theirs.pth")
    torch.testing.assert_close(ours(pixels), theirs(pixels))
    with pytest.raises(BadValue, match="stem_padding"):
        Encoder.load("theirs.pth", "resnet18")
    with pytest.raises(BadValue, match="stem_padding must be 0 to 3, got 'same'"):
        Encoder.load("theirs.pth", "resnet18", backbone_args={"stem_padding": "same"})


def test_solo_learns_padding_is_not_guessed_for_a_run_either():
    saved("CIFAR", DOUBTFUL["solo-learn, CIFAR, SimCLR"][0])
    with pytest.raises(BadValue, match="stem_padding"):
        LinearEvaluation(SGD, "resnet18", 32, small_stem=True, pretrained="theirs.pth")


def test_a_backbone_that_takes_one_size_keeps_it():
    name, args = "swinv2_tiny_window8_256", {"depths": [1, 1, 1, 1]}
    theirs = timm.create_model(name, num_classes=0, **args)
    torch.save({"teacher": under("backbone.", theirs)}, "theirs.pth")
    assert Encoder.load("theirs.pth", name, backbone_args=args).image_size == 256


def test_a_tag_and_a_number_of_heads_are_the_users_word():
    _, backbone, args = saved("ViT", PLAIN["MoCo v3, ViT"])
    named = f"{backbone}.augreg_in1k"
    encoder = Encoder.load("theirs.pth", named, backbone_args=args | {"num_heads": 6})
    assert (encoder.model.blocks[0].attn.num_heads, encoder.inputs.mean) == (6, (0.5,) * 3)


@pytest.mark.parametrize(
    ("name", "args"),
    [("resnetv2_18", {}), ("resnet10t", {}), ("beit_base_patch16_224", {"depth": 1})],
)
def test_a_file_that_only_resembles_a_known_one_keeps_its_backbones_settings(name, args):
    theirs = timm.create_model(name, num_classes=0, **args)
    torch.save({"model": theirs.state_dict()}, "theirs.pth")
    ours = Encoder.load("theirs.pth", name, backbone_args=args)
    assert (ours.architecture.args, ours.inputs.mean) == (args, theirs.pretrained_cfg["mean"])


@pytest.mark.parametrize(
    "names",
    [("student.", "teacher."), ("encoder.", "target_encoder."), ("s.", "s.teacher.backbone.")],
)
def test_a_student_and_a_teacher_of_no_known_program_need_a_choice(names):
    student, teacher = resnet(), resnet()
    torch.save(under(names[0], student) | under(names[1], teacher) | head("fc."), "both.pth")
    with pytest.raises(BadValue, match="choose with network"):
        Encoder.load("both.pth", "resnet18")
    chosen = Encoder.load("both.pth", "resnet18", network="student")
    assert torch.equal(chosen.model.conv1.weight, student.conv1.weight)


@pytest.mark.parametrize(("prefix", "network"), [("", "teacher"), ("teacher.", "student")])
def test_a_network_that_a_file_lacks_is_an_error(prefix, network):
    torch.save(under(prefix, resnet()), "one.pth")
    with pytest.raises(BadValue, match=f"and no {network}: unset network"):
        Encoder.load("one.pth", "resnet18", network=network)
    export("one.pth", "model", backbone="resnet18")
    with pytest.raises(BadValue, match=f"holds no {network}"):
        Encoder.load("model", network=network)


def test_one_option_chooses_our_dinos_network_everywhere(images, capsys):
    small = ["--model.hidden_dim=8", "--model.prototypes=8", "--data.views=[{copies: 2}]"]
    words = tiny(images, "--model.backbone=vit_mini", *small, config="cifar10/dino_vit")
    checkpoint = fit(words).checkpoint
    weights = torch.load(checkpoint, weights_only=True)["state_dict"]
    write_image("new/a.png", size=(32, 32))
    for network, prefix in (
        (None, "teacher.0."),
        ("teacher", "teacher.0."),
        ("student", "backbone."),
    ):
        export(checkpoint, f"exported-{network}", network=network)
        result = evaluate(checkpoint, images, network=network, save=f"saved-{network}")
        assert result["network"] == (network or "teacher")
        assert f"last.ckpt (the {network or 'teacher'})" in capsys.readouterr().out
        models = [Encoder.load(f"{kind}-{network}").model for kind in ("exported", "saved")]
        models.append(Encoder.load(checkpoint, network=network).model)
        models.append(LinearEvaluation(SGD, pretrained=checkpoint, network=network).backbone)
        assert all(torch.equal(one.cls_token, weights[f"{prefix}cls_token"]) for one in models)
        pixels = published.IMAGENET(published.transforms.ToTensor()(Image.open("new/a.png")))
        assert error_of(models[0](pixels[None]).detach(), checkpoint, network=network) < 1e-4
    predict(checkpoint, "new", "by_the_probe.csv")
    with pytest.raises(BadValue, match="no linear classifier"):
        predict(checkpoint, "new", "by_the_teacher.csv", network="teacher")


def test_a_distillations_teacher_takes_both_settings(images):
    features, backbone, args = saved("ViT", PLAIN["DINO, ViT"])
    model = {"teacher": "theirs.pth", "teacher_backbone": backbone, "teacher_backbone_args": args}
    model |= {"teacher_network": "student", "teacher_cache": "cache", "backbone": "resnet_mini"}
    data = {"root": "new", "image_size": 16, "labelled": False, "batch_size": 2}
    write_image("new/b.png", size=(300, 280))
    run = fit("distil", model=model, data=data, trainer={"max_steps": 1})
    embed("theirs.pth", "new", "both.npz", backbone=backbone, backbone_args=args, network="student")
    mean = torch.load(run.checkpoint, weights_only=True)["state_dict"]["mean"]
    with np.load("both.npz") as file:
        np.testing.assert_allclose(file["features"][:1], features["student"], atol=1e-3)
        np.testing.assert_allclose(mean, file["features"].mean(0), atol=1e-3)


class Net(nn.Sequential):
    def __init__(self, width=4, side=1):
        super().__init__(nn.Conv2d(3, width, 3), nn.AdaptiveAvgPool2d(side), nn.Flatten())


def test_every_command_builds_ones_own_class_with_its_arguments():
    torch.save(Net(6).state_dict(), "net.pth")
    words = [f"--backbone={__name__}.Net", "--backbone_args={width: 6}"]
    data = [str(write_classes("d", 4)), "--image_size=16", "--devices=1"]
    main(["evaluate", "net.pth", *data, "--save=saved", *words])
    main(["embed", "net.pth", data[0], "features.npz", *data[1:], *words])
    main(["predict", "saved", data[0], "classes.csv", *data[1:], *words])
    main(["export", "net.pth", "exported", *words])
    assert Encoder.load("exported").model[0].out_channels == 6
    assert len(Path("classes.csv").read_text().splitlines()) == 13

    exports = (partial(export, "saved", "wide", onnx=onnx) for onnx in (False, True))
    for command in (partial(predict, "saved", "d", "wide.csv"), *exports):
        with pytest.raises(MismatchedWeights, match="takes 6 features, but its backbone gives 24"):
            command(backbone_args={"side": 2})
    with pytest.raises(MismatchedWeights, match="takes 6 features"):
        evaluate("saved", write_classes("e", 4, first_seed=50), backbone_args={"side": 2})


def test_a_setting_that_cannot_apply_is_an_error():
    torch.save(resnet().state_dict(), "one.pth")
    export("one.pth", "model", backbone="resnet18")
    with pytest.raises(BadValue, match="backbone_args cannot set groups"):
        Encoder.load("model", backbone_args={"groups": 2})
    with pytest.raises(BadValue, match="built already"):
        Encoder.load("one.pth", resnet(), backbone_args={"groups": 2})
    with pytest.raises(BadType, match="must map names to values"):
        Encoder.load("one.pth", "resnet18", backbone_args="groups=2")
    with pytest.raises(BadValue, match="student or teacher, got 'ema'"):
        Encoder.load("model", network="ema")
    with pytest.raises(BadValue, match=r"give one as model\.pretrained"):
        LinearEvaluation(SGD, "resnet_mini", network="teacher")


def test_a_classifier_that_holds_no_separate_backbone_is_a_clear_error():
    hf.HGNetV2ForImageClassification(hf.HGNetV2Config()).save_pretrained("theirs")
    hf.BitImageProcessor().save_pretrained("theirs")
    with pytest.raises(BadValue, match="plain image encoder"):
        Encoder.load("theirs")


@pytest.mark.parametrize("mean_pooling", [True, False])
def test_a_classifier_whose_backbone_has_a_pooler_that_a_bare_one_lacks(mean_pooling, capsys):
    small = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    config = hf.Data2VecVisionConfig(**small, num_attention_heads=2, use_mean_pooling=mean_pooling)
    theirs, pixels = (
        hf.Data2VecVisionForImageClassification(config).eval(),
        torch.randn(1, 3, 224, 224),
    )
    nn.init.normal_(theirs.classifier.weight)
    theirs.save_pretrained("theirs")
    hf.BeitImageProcessor().save_pretrained("theirs")
    export("theirs", "model")
    assert '"model", add_pooling_layer=True)' in capsys.readouterr().out
    for encoder in map(Encoder.load, ("theirs", "model")):
        logits = encoder.classifier(encoder.model(pixels))
        torch.testing.assert_close(logits, theirs(pixels).logits, atol=1e-4, rtol=1e-4)
