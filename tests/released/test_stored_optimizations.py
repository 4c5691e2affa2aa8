"""Stored runs with several optimizers. `python -m tests.released.test_stored_optimizations FOLDER`
stores them for the installed version."""

import sys
from pathlib import Path

import pytest
import torch

from tests.modules import trainer
from tests.released.test_stored_runs import assert_reaches_the_stored_weights
from tests.toolkit.optimization.by_hand import EPOCHS, SCENARIOS, share

STORED = {"muon": "Muon with AdamW", "gan": "GAN at its own pace", "rules": "betas and schedules"}
FOLDERS = sorted(Path(__file__).parent.glob("*/optimizations/*"))


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda path: f"{path.parts[-3]} {path.name}")
def test_they_resume_from_the_checkpoint_alone(folder):
    scenario, path = SCENARIOS[STORED[folder.name]], folder / "last.ckpt"
    model = type(scenario.module()).load_from_checkpoint(path, weights_only=True)
    runner = trainer(max_epochs=EPOCHS, **scenario.settings)
    runner.fit(model, share(0, 1), ckpt_path=path, weights_only=True)
    assert_reaches_the_stored_weights(model.state_dict(), folder)


def store(scenario, folder):
    def save_after_one_epoch():
        if model.current_epoch == 0:
            model.trainer.save_checkpoint(folder / "last.ckpt")

    model = scenario.module()
    model.on_train_epoch_end = save_after_one_epoch
    trainer(max_epochs=EPOCHS, **scenario.settings).fit(model, share(0, 1))
    torch.save({"weights": model.state_dict()}, folder / "reached.pt")


if __name__ == "__main__":
    for name, title in STORED.items():
        store(SCENARIOS[title], Path(sys.argv[1], "optimizations", name))
