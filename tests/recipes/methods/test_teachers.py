"""Moving averages follow their equations, and a teacher needs only a projector."""

from functools import partial

import pytest
import torch
from lightning.pytorch import Callback
from torch import nn

from recipes.data import ImageData
from recipes.fit import fit
from recipes.methods import BYOL, TeacherMethod
from tests.images import tiny
from tests.modules import SaveAt, trainer
from tests.optimizer_cases import assert_same
from tests.recipes.method_cases import HEADS, build
from toolkit import Optimization, Refusal
from toolkit.optim import LaProp

OPTIMIZATION = Optimization(partial(LaProp, lr=1e-3))


def data(images, batch_size=4):
    return ImageData(images, None, 16, batch_size=batch_size)


@pytest.mark.parametrize("accumulation", [1, 3])
def test_dinos_centre_moves_once_a_step_towards_the_whole_batchs_mean(accumulation, images):
    model, logits = build("DINO", centre_momentum=0.6), []
    model.teacher[1].register_forward_hook(lambda *call: logits.append(call[-1]))
    trainer(max_steps=2, accumulate_grad_batches=accumulation).fit(model, data(images))
    first, second = torch.cat(logits).unflatten(0, (2, -1)).mean(dim=1)
    torch.testing.assert_close(model.running_centre, 0.6 * 0.4 * first + 0.4 * second)


def flat(module):
    return torch.cat([weight.detach().double().flatten() for weight in module.parameters()])


def test_a_bfloat16_teacher_is_the_rounded_exact_average_and_resumes(images):
    class Exact(Callback):
        def on_train_start(self, trainer, method):
            self.average = flat(method.teacher[0])

        def on_train_batch_end(self, trainer, method, *_):
            self.average.lerp_(flat(method.backbone), 0.01)

    def train(*callbacks, ckpt_path=None):
        torch.manual_seed(0)
        model = BYOL(OPTIMIZATION, "resnet_mini", momentum=(0.99, 0.99), **HEADS)
        runner = trainer(max_steps=20, precision="bf16-true", callbacks=list(callbacks))
        runner.fit(model, data(images), ckpt_path=ckpt_path)
        return flat(model.teacher[0])

    teacher = train(exact := Exact(), SaveAt(9))
    assert (teacher == exact.average.bfloat16()).double().mean() > 0.99
    assert torch.equal(train(ckpt_path="9.ckpt"), teacher)


class Plain(TeacherMethod):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.projector = nn.Linear(self.width, 8)

    def loss(self, views, labels):
        features = self(views[0])
        self.log("train/<spread>", features.std())
        return (self.projector(features) - self.teach(views[1])).square().mean(), features


def test_the_teacher_is_added_if_the_constructor_has_not(images):
    model = Plain(OPTIMIZATION, "resnet_mini")
    trainer(max_steps=2, callbacks=[SaveAt(2)]).fit(model, data(images))
    assert not torch.equal(model.teacher[1].weight, model.projector.weight)
    assert_same(
        Plain.load_from_checkpoint("2.ckpt").teacher.parameters(), model.teacher.parameters()
    )
    with pytest.raises(Refusal, match=r"needs `self\.projector`"):
        trainer().fit(TeacherMethod(OPTIMIZATION, "resnet_mini"), data(images))


def test_what_a_method_logs_is_in_the_report(images):
    run = fit(tiny(images, f"--model={__name__}.Plain", "--trainer.log_every_n_steps=1"))
    assert 'alt="Also logged: train/&lt;spread&gt;"' in (run.folder / "report.html").read_text()


@pytest.mark.parametrize(
    ("device", "version", "width", "is_safe"),
    [
        ("cpu", "2.14.0", 4, False),
        ("cuda", "2.10.0", 4, True),
        ("mps", "2.13.1", 16, False),
        ("mps", "2.14.0", 4, True),
    ],
)
def test_channels_last_depends_on_the_device_and_the_version(
    device, version, width, is_safe, monkeypatch
):
    model = build(
        "BYOL", "resnet_mini", backbone_args={"channels": [width] * 4}, channels_last=True
    )
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion(version))
    assert (model.lay_out_for(torch.device(device)) is None) == is_safe
    assert model.backbone.conv1.weight.is_contiguous() != is_safe


def test_a_fit_says_if_channels_last_is_off(images):
    model = build("BYOL", "resnet_mini", backbone_args={"channels": [4] * 4}, channels_last=True)
    with pytest.warns(UserWarning, match=r"channels_last is off.*on a CPU"):
        trainer(max_steps=1).fit(model, data(images))


def test_the_momentum_follows_its_schedule_under_another_optimizer(images):
    class WithSGD(Plain):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

        def move_average(self, name, averages, values, momentum):
            seen.append(momentum)

    seen = []
    trainer(max_steps=3).fit(WithSGD(None, "resnet_mini", momentum=(0.6, 1)), data(images))
    assert seen == pytest.approx([0.6, 0.7, 0.9])
