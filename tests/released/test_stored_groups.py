"""A stored run keeps its groups and each tensor's step, whatever today's rules would choose."""

from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import set_state_dict

from tests.modules import SaveAt
from tests.processes import last_json, on_two_ranks
from tests.released import grouped_runs as runs

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
HERE = Path(__file__).parent


def load(folder, name):
    model, optimizer, train = runs.plain_loop(name)
    dcp.load(state := runs.loop_state(model, optimizer), checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    return model, optimizer, train


def assert_reaches(model, folder):
    reached = torch.load(folder / "reached.pt")
    torch.testing.assert_close(model.state_dict(), reached, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", runs.OPTIMIZERS)
@pytest.mark.parametrize("number", [2, 3])
def test_a_plain_loop_loads_its_distributed_checkpoint_and_then_its_own_again(number, name):
    folder = HERE / f"format-{number}/grouped" / name
    model, optimizer, train = load(folder, name)
    train(2)
    dcp.save(runs.loop_state(model, optimizer), checkpoint_id="again")
    model, _, train = load("again", name)
    train(runs.STEPS - runs.STOPPED_AT - 2)
    assert_reaches(model, folder)


@pytest.mark.parametrize("name", runs.OPTIMIZERS)
def test_a_new_runs_distributed_checkpoint_is_whole(name):
    unbroken, optimizer, train = runs.plain_loop(name)
    train(3)
    dcp.save(runs.loop_state(unbroken, optimizer), checkpoint_id="new")
    train(3)
    model, optimizer, train = load("new", name)
    train(3)
    torch.testing.assert_close(model.state_dict(), unbroken.state_dict(), atol=0, rtol=0)
    assert ("exp_avg" in optimizer.state[model[3].weight]) == (name != "lars")


@pytest.mark.parametrize("name", ["marked", "endless"])
def test_the_mixin_keeps_them_through_two_resumes(name, changes):
    folder, endless = HERE / "format-3/grouped" / name, name == "endless"
    assert_reaches(
        runs.train_marked(SaveAt(5), ckpt_path=folder / "3.ckpt", endless=endless), folder
    )
    assert_reaches(runs.train_marked(ckpt_path="5.ckpt", endless=endless), folder)
    assert changes == []
    with pytest.raises(AssertionError):  # a new run has other groups
        assert_reaches(runs.train_marked(endless=endless), folder)


@pytest.mark.slow
def test_and_under_fsdp2():
    output = on_two_ranks(HERE / "sharded_groups.py", HERE / "format-3/grouped/sharded", "resume")
    first, second, new_run, plain_loop = last_json(output)["distances"]
    assert max(first, second) < 1e-4 < new_run and plain_loop == 0
