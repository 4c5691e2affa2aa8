"""Each method under a real Trainer, step by step, against tests/reference/methods.py."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from numpy.testing import assert_allclose

from recipes import methods
from recipes.augment import Augment
from recipes.data import ImageData
from tests.backbones import Quadrants
from tests.images import COLOURS, write_image, write_splits
from tests.modules import trainer
from tests.recipes.method_cases import DECODER, HEADS, build
from tests.reference import losses
from tests.reference import methods as reference
from toolkit import Optimization

STEPS, PER_EPOCH = 4, 3
TEACHER = HEADS | {"momentum": (0.6, 0.95)}
VIT = {"backbone": "vit_mini", "patch_size": 4}
VIT["backbone_args"] = {"embed_dim": 8, "depth": 1, "num_heads": 2}
DINO = {"prototypes": 5, "temperature": 0.2, "teacher_temperature": (0.05, 0.12)}
DINO |= {"temperature_warmup_epochs": 1, "centre_momentum": 0.7, "frozen_prototype_epochs": 0}
MAE = DECODER | VIT | {"mask_ratio": 0.625}
CASES = [
    ("SimCLR", reference.simclr, HEADS | {"temperature": 0.3}),
    ("BarlowTwins", reference.barlow, HEADS | {"off_diagonal_weight": 0.03, "loss_scale": 0.2}),
    ("VICReg", reference.vicreg, HEADS | {"weights": (0.5, 0.3, 0.1)}),
    ("LeJEPA", reference.lejepa, HEADS | {"sigreg_weight": 0.3, "directions": 4}),
    ("BYOL", reference.byol, TEACHER),
    ("MoCoV3", reference.mocov3, TEACHER | {"temperature": 0.3, "projector_layers": 3}),
    ("DINO", reference.dino, TEACHER | DINO),
    ("MAE", reference.mae, MAE | {"normalise_pixels": True}),
    ("MAE", reference.mae, MAE | {"normalise_pixels": False}),
    ("Supervised", reference.supervised, {"label_smoothing": 0.2}),
    ("LinearEvaluation", reference.linear_evaluation, {}),
]


def arrays(named):
    return {name: tensor.detach().numpy().copy() for name, tensor in named}


def student_and_state(module):
    """What the optimizer may move, and what the method itself must."""
    parameters = arrays(module.named_parameters())
    student = {name: w for name, w in parameters.items() if not name.startswith("teacher.")}
    state = {name: w for name, w in parameters.items() if name not in student}
    state |= arrays(item for item in module.named_buffers() if item[1].is_floating_point())
    return student, state


class Steps(Callback):
    def __init__(self):
        self.steps = []

    def on_train_start(self, trainer, module):
        self.first_state = student_and_state(module)[1]
        if shuffle := getattr(module, "shuffled_patches", None):
            module.shuffled_patches = lambda images: self.note_order(shuffle(images))

    def note_order(self, order):
        self.steps[-1].order = order.numpy()
        return order

    def on_train_batch_start(self, trainer, module, batch, index):
        step = SimpleNamespace(number=trainer.global_step, per_epoch=PER_EPOCH)
        step.views, step.labels = [view.numpy() for view in batch[0]], batch[1].numpy()
        step.student = student_and_state(module)[0]
        self.steps.append(step)

    def on_before_backward(self, trainer, module, loss):
        self.steps[-1].loss = loss.item()
        if draw := getattr(module, "directions", None):
            self.steps[-1].directions = draw().double().numpy()

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.steps[-1].grads = arrays(
            (name, p.grad) for name, p in module.named_parameters() if p.grad is not None
        )

    def on_train_batch_end(self, trainer, module, *_):
        self.steps[-1].next_student, self.steps[-1].next_state = student_and_state(module)
        self.steps[-1].logged = trainer.callback_metrics["train/loss"].item()


@pytest.mark.parametrize(("name", "method", "settings"), CASES, ids=[case[0] for case in CASES])
def test_loss_gradient_teacher_and_running_state(name, method, settings, images):
    optimization = Optimization(partial(torch.optim.SGD, lr=0.1))
    model = getattr(methods, name)(
        optimization, **{"backbone": Quadrants(), "image_size": 16} | settings
    )
    views = [
        Augment(copies=model.view_count or 2),
        *[Augment(8, copies=2)] * (not model.view_count),
    ]
    runner = trainer(max_steps=STEPS, precision="64-true", callbacks=[recorded := Steps()])
    runner.fit(model, ImageData(images, None, 16, views, batch_size=24 // PER_EPOCH))

    def losses_of(step, student, state, features=None):
        """The method's, that with the probe's, and the features that the probe holds fixed."""
        net = reference.Networks(student, state)
        loss, computed = method(net, step, **settings)
        features = computed if features is None else features
        probe = 0 if features is None else losses.cross_entropy(net.probe(features), step.labels)
        return loss, loss + probe, features

    state, random = recorded.first_state, np.random.default_rng(0)
    trained = {key for key, param in model.named_parameters() if param.requires_grad}
    assert len(recorded.steps) == STEPS
    for step in recorded.steps:
        before = dict(state)
        loss, total, features = losses_of(step, step.student, state)
        assert step.loss == pytest.approx(total, rel=1e-10)
        assert step.logged == pytest.approx(loss, rel=1e-6)

        assert step.grads.keys() == trained
        way = {key: random.normal(size=grad.shape) for key, grad in step.grads.items()}
        ahead, behind = (
            losses_of(step, moved, dict(before), features)[1]
            for size in (1e-9, -1e-9)
            for moved in [{key: w + size * way.get(key, 0) for key, w in step.student.items()}]
        )
        slope = sum((step.grads[key] * way[key]).sum() for key in way)
        assert slope == pytest.approx((ahead - behind) / 2e-9, rel=1e-5, abs=1e-5)

        if "momentum" in settings:
            reference.move_teacher(
                state, step.next_student, step.number, STEPS, settings["momentum"]
            )
        for key, value in step.next_state.items():
            assert_allclose(value, state[key], rtol=1e-9, atol=1e-12, err_msg=key)


@pytest.mark.parametrize("name", ["BYOL", "MoCoV3", "DINO"])
def test_a_teacher_starts_as_its_student(name):
    model = build(name)
    student = [*model.backbone.parameters(), *model.projector.parameters()]
    torch.testing.assert_close(list(model.teacher.parameters()), student, rtol=0, atol=0)


@pytest.mark.parametrize("stable", [True, False])
def test_stable_vit_holds_the_patch_embedding_and_the_positions(stable, images):
    model = build("MoCoV3", stable_vit=stable, patch_size=4)
    patches = model.backbone.patch_embed.proj.weight.detach().clone()
    trainer(max_steps=2).fit(model, ImageData(images, image_size=16, batch_size=8))
    positions = model.backbone.pos_embed.detach()[0].numpy()
    assert torch.equal(model.backbone.patch_embed.proj.weight, patches) == stable
    assert np.allclose(positions, [np.zeros(96), *reference.sincos(4, 96)], atol=1e-6) == stable


def test_maes_positions_are_fixed_sines_and_cosines():
    model = build("MAE", patch_size=4)
    assert_allclose(model.decoder_positions[0], reference.sincos(4, 16), atol=1e-6)
    assert_allclose(model.backbone.pos_embed[0, 1:], reference.sincos(4, 96), atol=1e-6)
    assert not model.backbone.pos_embed.requires_grad


@pytest.mark.parametrize(
    ("name", "metric"),
    [("Supervised", "top1"), ("LinearEvaluation", "probe_top1"), ("SimCLR", "probe_top1")],
)
def test_accuracy_is_the_share_whose_highest_logit_is_the_label(name, metric, images):
    model = build(name, Quadrants())
    model.optimization = Optimization(partial(torch.optim.Adam, lr=0.05))
    data = ImageData(
        images, None, 16, [Augment(copies=model.view_count or 2, grey=0)], batch_size=4
    )
    (runner := trainer(max_epochs=5)).fit(model, data)
    inputs, labels = map(torch.cat, zip(*data.val_dataloader(), strict=True))
    logits = model.eval().classifier(model(inputs)).tolist()
    right = [row.index(max(row)) == label for row, label in zip(logits, labels, strict=True)]
    assert runner.callback_metrics[f"val/{metric}"] == pytest.approx(np.mean(right))
    assert np.mean(right) > 0.5


HIDDEN = ["0.weight", "1.weight", "1.bias"]  # no bias before a BatchNorm


@pytest.mark.parametrize(
    ("name", "settings", "head", "parameters"),
    [
        ("SimCLR", {}, "projector", [*HIDDEN, "3.weight", "3.bias"]),
        ("BYOL", {}, "predictor", [*HIDDEN, "3.weight", "3.bias"]),
        ("MoCoV3", {}, "projector", [*HIDDEN, "3.weight"]),
        ("MoCoV3", {}, "predictor", [*HIDDEN, "3.weight"]),
        ("MoCoV3", {"predictor_end": "bias"}, "predictor", [*HIDDEN, "3.weight", "3.bias"]),
        ("MoCoV3", {"predictor_end": "plain"}, "predictor", [*HIDDEN, "3.weight"]),
        ("MAE", {}, "decoder.0.attn.qkv", ["weight", "bias"]),
    ],
)
def test_which_parameters_a_head_has(name, settings, head, parameters):
    """The reference takes whichever it finds."""
    assert list(dict(build(name, **settings).get_submodule(head).named_parameters())) == parameters


def test_how_the_heads_start():
    probe = dict(build("SimCLR").make_classifier(50).named_parameters())
    assert list(probe) == ["1.weight", "1.bias"] and not any(map(torch.any, probe.values()))
    spreads = [
        build("LinearEvaluation").make_classifier(50)[1].weight.std(),
        build("DINO").projector.mlp[0].weight.std(),
        build("MAE", decoder_dim=256).mask_token.std(),
    ]
    assert [spread.item() for spread in spreads] == pytest.approx([0.01, 0.02, 0.02], rel=0.15)


def test_accuracy_counts_every_class_and_no_unlabelled_image():
    write_splits("d")
    write_image("d/val/green/mistaken.png", COLOURS["red"])
    write_image("d/val/loose.png")
    model = build("Supervised", Quadrants())
    model.optimization = Optimization(partial(torch.optim.Adam, lr=0.05))
    data = ImageData("d", None, 16, [Augment(jitter_probability=0, grey=0)], batch_size=8)
    (runner := trainer(max_epochs=10)).fit(model, data)
    assert runner.callback_metrics["val/top1"] == pytest.approx(9 / 10)
