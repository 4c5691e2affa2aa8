import base64
import io
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from PIL import Image

from tests.images import run, runner_for, tiny
from toolkit import Refusal
from toolkit.callbacks import SpikeGuard
from toolkit.support.lightning_internals import find_callback


class Corrupt(Callback):
    def on_train_batch_start(self, trainer, module, *_):
        if trainer.global_step == 6:
            next(module.backbone.parameters()).data[0] = torch.nan


class Interrupt(Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 8:
            raise KeyboardInterrupt


def pixels_of(colour, page):
    curves = Image.open(io.BytesIO(base64.b64decode(re.search(r'base64,([^"]+)', page)[1])))
    loss_panel = np.asarray(curves.convert("RGB"), int)[: curves.height // 2, : curves.width // 3]
    return (np.abs(loss_panel - colour).sum(axis=2) < 20).sum()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:step")
@pytest.mark.renders_charts
def test_a_run_survives_and_its_report_shows_the_events(images):
    arguments = tiny(images, "--trainer.max_epochs=5", "--run_dir=run", "--spike_guard=true")
    model = run(arguments, Corrupt()).model
    assert all(weight.isfinite().all() for weight in model.state_dict().values())
    page = Path("run/report.html").read_text()
    assert "step 10: went back to the weights of step 0" in page
    assert pixels_of((0xB9, 0x1C, 0x1C), page) > 100 and pixels_of((0xE0, 0x8A, 0x1E), page) > 20
    assert "Also logged" not in page


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:step")
@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_a_method_with_a_teacher_goes_on_after_a_stop_in_the_trouble(images, precision):
    more = "--spike_guard=true", "--trainer.max_epochs=5", f"--trainer.precision={precision}"
    more += "--model=BYOL", "--model.backbone=resnet_mini", "--model.hidden_dim=16"
    more += ("--model.optimization={optimizer: {class_path: LARS, init_args: {lr: 0.1}}}",)
    whole = run(tiny(images, *more, "--run_dir=whole"), Corrupt()).model
    assert all(weight.isfinite().all() for weight in whole.state_dict().values())
    with pytest.raises((KeyboardInterrupt, SystemExit)):
        run(tiny(images, *more, "--run_dir=parts"), Corrupt(), Interrupt())
    resumed = run(tiny(images, *more, "--run_dir=parts")).model
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_it_is_off_unless_asked_for_and_takes_its_arguments():
    def guard(*arguments):
        return find_callback(runner_for(["--config=quickstart", *arguments]).trainer, SpikeGuard)

    assert guard() is None
    assert guard("--spike_guard.sigmas=7.5", "--spike_guard.patience=3").limits[:2] == (7.5, 3)
    assert guard("--spike_guard=true", "--spike_guard.patience=3").limits[:2] == (6, 3)
    with pytest.raises(Refusal, match=r"no setting sigma\. It has sigmas"):
        guard("--spike_guard.sigma=7")
