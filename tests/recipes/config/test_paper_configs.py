"""The configs that follow papers, against what their sources state."""

from pathlib import Path

import pytest
import torch
from torch import nn

from recipes.data import ImageData
from recipes.methods.vicreg import vicreg_loss
from recipes.support.catalogue import find_config, packaged
from tests.images import folder_of, run, runner_for, tiny
from tests.modules import Record
from tests.processes import ROOT
from tests.recipes.method_cases import build
from tests.recipes.methods.test_methods import fit

SOLO_LEARN = [
    f"cifar10/{m}_resnet18" for m in ("simclr", "byol", "mocov3", "barlow", "vicreg", "dino")
]
GLOBAL_BATCHES = dict.fromkeys([*SOLO_LEARN, "cifar10/mae_vit", "cifar10/mocov3_vit"], 256)
GLOBAL_BATCHES |= {"imagenet/mocov3_resnet50": 4096, "imagenet/mocov3_vit": 4096}
GLOBAL_BATCHES |= {"imagenet/linear": 16384, "cifar10/linear": 1024}
SMALL = ["--model.backbone=resnet_mini", "--model.hidden_dim=16", "--trainer.limit_val_batches=0"]


def model_of(name):
    return runner_for([f"--config={name}", "--data.root=fashion-mnist-10k"]).model


@pytest.mark.parametrize("name", packaged())
def test_a_config_that_follows_a_source_has_its_batch_and_names_its_departures(name):
    text = find_config(name).read_text()
    assert ("Follows" in text) == (name in GLOBAL_BATCHES)
    if name in GLOBAL_BATCHES:
        assert text.splitlines()[1] == "# Departures:"
        assert f"\n  global_batch_size: {GLOBAL_BATCHES[name]}\n" in text
        assert "bicubic}" in text or name not in SOLO_LEARN


def test_vicreg_has_solo_learns_weights():
    first, second = 0.5 * torch.randn(2, 12, 5, dtype=torch.float64)
    expected = 25 * (first - second).square().mean()
    for rows in (first, second):  # the two variance terms are added, not averaged
        expected += 25 * (1 - (rows.var(dim=0) + 1e-4).sqrt()).relu().mean()
        expected += rows.T.cov().fill_diagonal_(0).square().sum() / 5
    weights = model_of("cifar10/vicreg_resnet18").weights
    torch.testing.assert_close(vicreg_loss(first, second, weights), expected)


def test_simclrs_projector_is_solo_learns():
    layers = model_of("cifar10/simclr_resnet18").projector
    assert [type(layer) for layer in layers] == [nn.Linear, nn.ReLU, nn.Linear]


def test_moco_on_a_vit_starts_and_ends_as_its_authors():
    model = model_of("imagenet/mocov3_vit")
    patches, qkv = model.backbone.patch_embed.proj.weight, model.backbone.blocks[3].attn.qkv.weight
    assert [patches.std().item(), qkv.std().item()] == pytest.approx([0.042, 0.051], abs=5e-4)
    assert qkv.abs().max() <= 0.051 * 3**0.5 + 1e-4  # uniform
    assert torch.equal(model.teacher[0].patch_embed.proj.weight, patches)
    assert isinstance(model.predictor[-1], nn.BatchNorm1d) and not model.predictor[-1].affine
    assert not model.optimization.exclude_bias_and_norm


def test_mae_is_solo_learns():
    model = model_of("cifar10/mae_vit")
    attention = model.backbone.blocks[0].attn
    assert attention.num_heads == 12
    assert model.optimization.optimizer(model.parameters()).defaults["betas"] == (0.9, 0.95)
    for layer in (attention.qkv, model.backbone.patch_embed.proj, model.decoder[0].mlp.fc1):
        xavier = nn.init.xavier_uniform_(torch.empty_like(layer.weight.flatten(1)))
        assert layer.weight.std().item() == pytest.approx(xavier.std().item(), rel=0.02)


def test_xavier_leaves_pretrained_weights_alone():
    path = str(ROOT / "tests/released/0.1.0/mae/last.ckpt")
    stored = torch.load(path, weights_only=True)["state_dict"]["backbone.blocks.0.attn.qkv.weight"]
    for name in ("MAE", "MoCoV3"):
        model = build(name, None, pretrained=path, xavier=True)
        assert torch.equal(model.backbone.blocks[0].attn.qkv.weight, stored)


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("batch", [4, 12])
def test_the_probe_has_its_own_lr_at_any_batch(images, batch):
    more = [*SMALL, f"--data.batch_size={batch}", "--model.optimization.schedule.warmup_epochs=1"]
    cli = run(tiny(images, *more, config="cifar10/byol_resnet18"), record := Record())
    assert record.rows[-1] == pytest.approx([batch / 256, batch / 256, 0.1])
    probe = cli.trainer.optimizers[0].param_groups[-1]
    assert probe["param_names"] == ["classifier.1.weight", "classifier.1.bias"]
    assert (probe["weight_decay"], probe["adapt"]) == (0, False)


def test_dino_clips_each_tensor_by_itself(images):
    model, norms = build("DINO", clip_per_tensor=True, frozen_prototype_epochs=0), []

    def note(*_):
        params = [*model.backbone.parameters(), *model.projector.parameters()]
        norms.append(torch.stack([param.grad.norm() for param in params]))

    class BeforeAndAfter(Record):
        on_before_optimizer_step = staticmethod(note)
        on_train_batch_end = staticmethod(note)

    fit(model, images, BeforeAndAfter(), max_steps=1, gradient_clip_val=3, limit_val_batches=0)
    assert norms[0].min() < 3 < norms[0].max()
    torch.testing.assert_close(norms[1], norms[0].clamp(max=3), rtol=1e-4, atol=1e-7)


def test_dino_drops_paths_in_the_student_alone():
    model, inputs = model_of("cifar10/dino_vit"), torch.randn(16, 3, 8, 8)
    rates = [block.drop_path2.drop_prob for block in model.backbone.blocks]
    assert model.clip_per_tensor and rates == pytest.approx([0.1 * i / 11 for i in range(12)])
    assert torch.equal(model.teach(inputs), model.teach(inputs))
    assert not torch.equal(model(inputs), model(inputs))


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize(
    ("config", "options", "batch"),
    [
        ("quickstart", ["--data.global_batch_size=12"], 12),
        ("quickstart", ["--data.global_batch_size=12", "--trainer.accumulate_grad_batches=3"], 4),
        ("cifar10/byol_resnet18", ["--data.batch_size=6"], 6),
        ("cifar10/byol_resnet18", ["--config=mine.yaml"], 5),
        ("cifar10/byol_resnet18", ["--data={batch_size: 7}"], 7),
    ],
)
@pytest.mark.slow
def test_either_batch_size_overrides_a_configs(images, config, options, batch):
    Path("mine.yaml").write_text("data: {batch_size: 5}")
    more = [f"--data.root={images}", "--trainer.max_steps=1", "--trainer.accelerator=cpu", *SMALL]
    cli = run([f"--config={config}", *more, *options])
    assert cli.trainer.train_dataloader.batch_size == batch
    again = run([f"--ckpt_path={folder_of(cli) / 'last.ckpt'}", "--trainer.max_steps=2"])
    assert again.trainer.train_dataloader.batch_size == batch


def test_batch_sizes_that_cannot_hold_are_errors(images):
    with pytest.raises(ValueError, match="not both"):
        runner_for(tiny(images, "--data.global_batch_size=16"))
    with pytest.raises(ValueError, match="not both"):
        ImageData(str(images), batch_size=4, global_batch_size=16)
    more = ["--data.global_batch_size=16", "--trainer.accumulate_grad_batches=3"]
    with pytest.raises(ValueError, match=r"16 cannot be divided evenly .* x 3 accumulated"):
        run(["--config=quickstart", f"--data.root={images}", *more])
