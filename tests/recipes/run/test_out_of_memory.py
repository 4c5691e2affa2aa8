"""Wherever memory runs out, one line names the setting to change."""

import numpy as np
import pytest
import torch
from torch import nn

from recipes.augment import view
from recipes.cli import main
from recipes.data.loaders import resident
from tests.images import tiny

pytestmark = pytest.mark.usefixtures("no_report")


def too_much(*_, **__):
    return torch.empty(1 << 55)


class GreedyInEvalMode(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 4)

    def forward(self, images):
        if not self.training and len(images) > 1:
            too_much()
        return self.layer(images.mean(dim=(2, 3)))


GREEDY = f"{__name__}.GreedyInEvalMode"


@pytest.fixture
def error_of(capsys):
    def last_line(*arguments):
        with pytest.raises(SystemExit, match="2"):
            main(list(map(str, arguments)))
        return capsys.readouterr().err.splitlines()[-1].removeprefix("layerwise: error: ")

    return last_line


def test_in_validation(images, error_of):
    arguments = tiny(images, f"--model.backbone={GREEDY}", "--model.backbone_args=null")
    assert error_of("fit", *arguments) == "the run ran out of memory. Lower --data.batch_size"


def test_in_augmentation_with_a_global_batch(images, error_of, monkeypatch):
    monkeypatch.setattr(view, "render", too_much)
    arguments = [word.replace("data.batch", "data.global_batch") for word in tiny(images)]
    assert "Raise trainer.accumulate_grad_batches" in error_of("fit", *arguments)


@pytest.mark.parametrize("allocate", [too_much, lambda *_: np.empty(1 << 55)])
def test_for_resident_images(allocate, images, error_of, monkeypatch):
    monkeypatch.setattr(resident, "blank", allocate)
    assert error_of("fit", *tiny(images)).endswith("memory. Set data.storage to stream")


@pytest.mark.parametrize("command", ["embed", "evaluate"])
def test_in_inference(command, images, error_of):
    torch.save(GreedyInEvalMode().state_dict(), "own.pth")
    more = [*["out.npz"] * (command == "embed"), f"--backbone={GREEDY}", "--image_size=16"]
    line = error_of(command, "own.pth", images, *more)
    assert line == "computing features ran out of memory. Lower --batch_size"
