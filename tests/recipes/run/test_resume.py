"""A resumed recipe ends on the unbroken run's weights."""

import os
import signal

import pytest
import torch
from lightning.pytorch import Callback

from tests.images import folder_of, run, runner_for, tiny
from tests.modules import Record, SaveAt
from tests.optimizer_cases import assert_same

pytestmark = pytest.mark.usefixtures("no_report")
# A teacher, a centre and random depth; and random masks.
DINO = ["--model.backbone=vit_mini", "--model.hidden_dim=8", "--model.prototypes=8"]
DINO += ["--model.backbone_args={drop_path_rate: 0.3}", "--model.patch_size=8"]
MAE = ["--model.backbone=vit_mini", "--model.decoder_dim=16", "--model.decoder_depth=1"]


class TerminateAt(Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step + 1 == self.step:
            os.kill(os.getpid(), signal.SIGTERM)


def assert_ends_alike(resumed, unbroken):
    assert resumed.trainer.global_step == unbroken.trainer.global_step
    assert_same(resumed.model.state_dict().values(), unbroken.model.state_dict().values())


@pytest.mark.parametrize(
    ("config", "more"),
    [
        ("quickstart", ["--trainer.check_val_every_n_epoch=1"]),
        ("quickstart", ["--data.storage=stream", "--data.num_workers=1"]),
        ("quickstart", ["--trainer.max_epochs=-1", "--trainer.max_steps=6"]),
        ("cifar10/dino_vit", [*DINO, "--data.batch_size=4", "--trainer.accumulate_grad_batches=2"]),
        ("cifar10/mae_vit", [*MAE, "--data.batch_size=4", "--trainer.limit_train_batches=3"]),
    ],
)
@pytest.mark.slow
def test_from_any_step(images, config, more):
    arguments = tiny(images, "--trainer.max_epochs=2", *more, config=config)
    unbroken = run(arguments)
    assert unbroken.trainer.global_step == 6
    for step in (2, 3, 4):  # within an epoch, at its end, and within the next
        broken = runner_for(arguments)
        broken.trainer.callbacks.append(TerminateAt(step))
        with pytest.raises(SystemExit):
            broken.fit()
        path = folder_of(broken) / "last.ckpt"
        assert torch.load(path, weights_only=True)["global_step"] == step
        assert_ends_alike(run(["--ckpt_path", str(path)]), unbroken)


@pytest.mark.parametrize(
    "limit", ["--trainer.max_steps=2", "--trainer.max_steps=3", "--trainer.max_epochs=1"]
)
@pytest.mark.slow
def test_a_finished_run_goes_on_when_it_is_given_longer(images, limit):
    arguments = tiny(images, "--trainer.max_epochs=2", "--model.optimization.total_steps=6")
    path = folder_of(run([*arguments, limit])) / "last.ckpt"
    for longer in (["--trainer.max_steps=-1"], ["--trainer.max_steps=6"]):
        assert_ends_alike(run([*arguments, *longer, f"--ckpt_path={path}"]), run(arguments))


@pytest.mark.slow
def test_from_a_checkpoint_that_another_callback_wrote(images):
    arguments = tiny(images, "--trainer.max_epochs=2", "--trainer.check_val_every_n_epoch=1")
    unbroken = run(arguments, SaveAt(1, 3))
    for step in (1, 3):
        assert_ends_alike(run([*arguments, f"--ckpt_path={step}.ckpt"]), unbroken)


def test_the_command_line_wins_and_the_earlier_run_stays(images):
    path = folder_of(run(tiny(images))) / "last.ckpt"
    before, record = path.read_bytes(), Record()
    changes = [
        "--model.optimization.optimizer.lr=8",
        "--data.batch_size=4",
        "--model.temperature=0.5",
        "--model.optimization.schedule=WarmupConstant",
    ]
    cli = run(tiny(images, *changes, "--trainer.max_epochs=2", "--ckpt_path", path), record)
    assert len(record.first) == 6 and record.first[0] == 8 * (4 / 256) ** 0.5
    assert cli.model.temperature == 0.5
    assert folder_of(cli) != path.parent and path.read_bytes() == before
