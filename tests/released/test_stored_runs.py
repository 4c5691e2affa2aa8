"""A run that a release stopped goes on as it would have then."""

import shutil
from pathlib import Path

import pytest
import torch

from tests.images import run
from tests.modules import Regressor, loader, trainer
from tests.recipes.run.test_resume import TerminateAt
from tests.released.runs import COMMANDS, STEPS, STOPPED_AT, Inputs, own_module

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/own_module"))
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def assert_reaches_the_stored_weights(weights, folder, fraction=0.01):
    """To within a fraction of the way that they moved, as processors round differently."""
    start = torch.load(folder / "last.ckpt", weights_only=True)["state_dict"]
    reached = torch.load(folder / "reached.pt", weights_only=True)["weights"]
    assert weights.keys() == reached.keys()
    # A bias that a softmax or a BatchNorm cancels has only rounding errors for a gradient.
    names = [name for name in reached if not name.endswith(("qkv.bias", "backbone.norm.bias"))]
    start, reached, ours = (
        torch.cat([side[name].flatten() for name in names if side[name].ndim])
        for side in (start, reached, weights)
    )
    assert (ours - reached).norm() < fraction * (reached - start).norm()


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("command", ["the old command", "only the checkpoint"])
@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.slow
def test_recipes_resume_on_the_same_data(release, name, command, changes):
    """The file that the fine-tuned model started from is gone."""
    arguments = COMMANDS[name] if command == "the old command" else []
    cli = run([*arguments, f"--ckpt_path={release / name / 'last.ckpt'}"], inputs := Inputs())
    stored = torch.load(release / name / "reached.pt", weights_only=True)["inputs"]
    torch.testing.assert_close(inputs.seen, {s: stored[s] for s in range(STOPPED_AT, STEPS)})
    assert changes == []
    assert_reaches_the_stored_weights(cli.model.state_dict(), release / name)


@pytest.mark.parametrize("built", ["anew", "from the checkpoint"])
def test_a_users_module_resumes(release, built):
    path = release / "own_module/last.ckpt"
    anew = built == "anew"
    model = own_module() if anew else Regressor.load_from_checkpoint(path, weights_only=True)
    trainer(max_steps=STEPS).fit(model, loader(), ckpt_path=path, weights_only=True)
    assert_reaches_the_stored_weights(model.state_dict(), path.parent)


@pytest.mark.usefixtures("no_report")
@pytest.mark.slow
def test_the_old_command_holds_through_further_stops(release):
    shutil.copytree(release / "simclr", "run")
    arguments = [*COMMANDS["simclr"], "--run_dir=run"]
    with pytest.raises(SystemExit):
        run(arguments, TerminateAt(STOPPED_AT + 1))
    assert_reaches_the_stored_weights(run(arguments).model.state_dict(), release / "simclr")
