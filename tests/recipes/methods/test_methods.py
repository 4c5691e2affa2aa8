from contextlib import nullcontext
from copy import deepcopy

import pytest
import torch
from lightning.pytorch import Callback

from recipes import methods
from recipes.augment import Augment
from recipes.data import ImageData
from tests.backbones import Quadrants
from tests.images import write_classes
from tests.modules import Record, SaveAt, trainer
from tests.optimizer_cases import assert_same
from tests.processes import ROOT
from tests.recipes.method_cases import METHODS, build


def fit(model, images, *callbacks, **settings):
    views = [Augment(copies=model.view_count or 2)]
    if isinstance(model, methods.DINO):
        views.append(Augment(8, copies=2))
    data = ImageData(str(images), image_size=16, views=views, batch_size=4)
    trainer(**{"max_steps": 3, "callbacks": list(callbacks)} | settings).fit(model, data)
    return model


@pytest.mark.parametrize("backbone", ["resnet_mini", "vit_mini"])
@pytest.mark.parametrize("name", METHODS)
@pytest.mark.slow
def test_trains_in_bf16_and_loads_from_its_checkpoint(name, backbone, images):
    if (name, backbone) == ("MAE", "resnet_mini"):
        with pytest.raises(ValueError, match="MAE needs one of timm's ViTs"):
            build(name, backbone)
        return
    model = fit(
        build(name, backbone, channels_last=True), images, SaveAt(3), precision="bf16-mixed"
    )
    loaded = getattr(methods, name).load_from_checkpoint("3.ckpt", weights_only=True)
    assert_same(loaded.state_dict().values(), model.state_dict().values())
    pairs = zip(
        *(m.backbone.state_dict().values() for m in (model, build(name, backbone))), strict=True
    )
    assert all(torch.equal(*pair) for pair in pairs) == (name == "LinearEvaluation")
    assert model.classifier.state_dict().popitem()[1].any()


@pytest.mark.parametrize("width", [4, 16])
def test_channels_last_gives_the_gradients_of_float64_however_narrow_the_resnet(width):
    settings = {"backbone_args": {"channels": [width] * 4}, "channels_last": True}
    model = build("SimCLR", "resnet_mini", **settings)
    assert model.backbone.conv1.weight.is_contiguous() == (width < 16)
    exact, pixels = deepcopy(model.backbone).double(), torch.randn(8, 3, 16, 16)
    model(pixels).square().mean().backward()
    exact(pixels.double()).square().mean().backward()
    for ours, theirs in zip(model.backbone.parameters(), exact.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad.float(), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(("name", "backbone"), [("SimCLR", "resnet_mini"), ("MAE", "vit_mini")])
@pytest.mark.parametrize("clipping", [None, 0.01])
def test_the_probe_leaves_the_backbones_training_alone(name, backbone, clipping, images):
    probed, plain = (
        fit(build(name, backbone, probe=probe), images, gradient_clip_val=clipping)
        for probe in (True, False)
    )
    assert plain.classifier is None and probed.classifier[1].weight.any()
    assert_same(probed.backbone.state_dict().values(), plain.backbone.state_dict().values())


@pytest.mark.parametrize("name", ["BYOL", "MoCoV3", "DINO"])
def test_the_teacher_moves_once_a_step_and_is_in_its_checkpoint(name, images):
    model = build(name, momentum=(0.6, 1.0))
    teacher = model.backbone.patch_embed.proj.weight.detach().clone()
    fit(model, images, OncePerStep(), accumulate_grad_batches=2)
    for step, momentum in enumerate([0.6, 0.7, 0.9], start=1):
        saved = torch.load(f"{step}.ckpt", weights_only=True)["state_dict"]
        teacher = momentum * teacher + (1 - momentum) * saved["backbone.patch_embed.proj.weight"]
        assert_same([saved["teacher.0.patch_embed.proj.weight"]], [teacher], 1e-7)


class OncePerStep(Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if index % 2:
            trainer.save_checkpoint(f"{trainer.global_step}.ckpt")


def test_dinos_prototypes_rest_for_the_first_epoch(images):
    initial = build("DINO").projector.prototypes
    assert torch.equal(fit(build("DINO"), images, max_steps=6).projector.prototypes, initial)
    assert not torch.equal(fit(build("DINO"), images, max_steps=7).projector.prototypes, initial)


def test_mae_cannot_see_what_it_hides():
    model, images = build("MAE", patch_size=4), torch.randn(2, 3, 16, 16)
    model.shuffled_patches = lambda _: torch.arange(16).flip(0).repeat(2, 1)  # the last row shows
    outputs = []
    model.to_pixels.register_forward_hook(lambda *call: outputs.append(call[-1]))
    for rows in (slice(0), slice(0, 12), slice(12, 16)):
        changed = images.clone()
        changed[:, :, rows] = 0
        model.loss([changed], None)
    assert torch.equal(outputs[0], outputs[1]) and not torch.equal(outputs[0], outputs[2])


def test_fine_tuning_starts_from_a_checkpoint_with_layer_decay(images, tmp_path):
    source = fit(build("SimCLR"), images, SaveAt(3))
    model = build("Supervised", None, pretrained="3.ckpt", layer_decay=0.5)
    assert_same(model.backbone.parameters(), source.backbone.parameters())
    fit(model, images, SaveAt(1), max_steps=1)
    lrs = {group["lr"] for group in model.trainer.optimizers[0].param_groups}
    assert lrs == {0.5 * 0.5**depth for depth in range(5)}
    with pytest.raises(ValueError, match="holds Architecture"):
        build("Supervised", "resnet18", pretrained="3.ckpt")
    (tmp_path / "3.ckpt").unlink()
    loaded = methods.Supervised.load_from_checkpoint("1.ckpt", weights_only=True)
    assert_same(loaded.parameters(), model.parameters())


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"backbone": "resnet19"}, "resnet19.*resnet18"),
        ({"backbone": "resnet18", "patch_size": 4}, "patch_size"),
        ({"small_stem": True}, "small_stem"),
        ({"backbone_args": {"dept": 3}}, "dept"),
        ({"temperature": 0}, "temperature"),
    ],
)
def test_settings_that_cannot_apply_are_errors(settings, cause):
    with pytest.raises(ValueError, match=cause):
        build("SimCLR", **settings)


@pytest.mark.parametrize(
    ("name", "count", "fits"),
    [
        ("SimCLR", 3, True),
        ("SimCLR", 1, False),
        ("BYOL", 3, False),
        ("LinearEvaluation", 2, False),
        ("DINO", 1, False),
        ("DINO", 2, True),
    ],
)
def test_the_number_of_views(name, count, fits, images):
    data = ImageData(images, None, 16, [Augment(copies=count)], batch_size=4)
    with nullcontext() if fits else pytest.raises(ValueError, match=f"data.views makes {count}"):
        trainer(max_steps=1).fit(build(name), data)


def test_a_resume_rejects_another_method_or_other_classes(images):
    fit(build("BYOL"), images, SaveAt(1), max_steps=1)
    for split in ("train", "val"):
        write_classes(f"others/{split}", 2, ["a", "b", "c"])
    for name, root, cause in [("MoCoV3", images, "method MoCoV3"), ("BYOL", "others", "classes")]:
        data = ImageData(root, image_size=16, batch_size=4)
        with pytest.raises(ValueError, match=f"cannot resume with {cause}"):
            trainer(max_steps=2).fit(build(name), data, ckpt_path="1.ckpt")


@pytest.mark.parametrize(
    "setting", [{"small_stem": True}, {"backbone_args": {"zero_init_residual": 1}}]
)
def test_a_setting_that_the_pretrained_backbone_lacks_is_an_error(setting):
    with pytest.raises(ValueError, match="holds Architecture"):
        build("SimCLR", None, pretrained=ROOT / "tests/released/0.1.0/last.ckpt", **setting)


def test_the_probes_lr_holds_under_accumulation(images):
    model = build("SimCLR", probe_lr=0.1)
    model.optimization.lr_scaling = "linear"
    fit(model, images, record := Record(), max_steps=1, accumulate_grad_batches=2)
    assert record.rows[0] == pytest.approx([0.5 * 8 / 256, 0.5 * 8 / 256, 0.1])


def test_a_backbone_keeps_the_layers_that_its_owner_froze():
    partly, wholly = Quadrants(), Quadrants().eval()
    partly[3].eval()
    modes = [build("SimCLR", backbone).backbone[3].training for backbone in (partly, wholly)]
    assert modes == [False, True]


def test_a_supervised_classifier_is_clipped_with_the_backbone(images):
    model = fit(build("Supervised"), images, max_steps=1, gradient_clip_val=1e-3)
    gradients = torch.cat([param.grad.flatten() for param in model.parameters()])
    assert gradients.norm().item() == pytest.approx(1e-3, rel=1e-3)


def test_mae_leaves_no_trainable_layer_unused():
    model = build("MAE", backbone_args={"global_pool": "avg"})
    model.loss([torch.randn(2, 3, 16, 16)], None)[0].backward()
    assert all(param.grad is not None for param in model.parameters() if param.requires_grad)
