"""A stored run keeps its groups and each tensor's step, whatever today's rules would choose."""

from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_state_dict

from tests.modules import SaveAt
from tests.processes import last_json, on_two_ranks
from tests.released import grouped_runs as runs
from toolkit import Rule, param_groups

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
HERE = Path(__file__).parent
FLAT = StateDictOptions(flatten_optimizer_state_dict=True)


def load(folder, name, options=None, marked=None):
    model, optimizer, train = runs.plain_loop(name, marked)
    dcp.load(state := runs.loop_state(model, optimizer, options), checkpoint_id=folder)
    states = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
    set_state_dict(model, optimizer, **states, options=options)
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
def test_also_with_a_flattened_state(name):
    folder = HERE / "format-3/grouped" / name
    model, optimizer, _ = load(folder, name)
    dcp.save(runs.loop_state(model, optimizer, FLAT), checkpoint_id="flat")
    model, _, train = load("flat", name, FLAT, marked=None if name == "muon" else 1)
    train(runs.STEPS - runs.STOPPED_AT)
    assert_reaches(model, folder)


@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.parametrize("marked", [0, 1, 3])
@pytest.mark.parametrize("name", ["lars", "muon"])
def test_our_optimizers_keep_a_marked_matrix_as_it_was_stored(name, marked, by_name):
    folder = HERE / "format-3/grouped" / name
    model, optimizer, train = runs.plain_loop(name, marked)
    if by_name:
        dcp_to_torch_save(folder, "whole.pt")
        state = torch.load("whole.pt")
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
    else:
        stored_model, stored_optimizer, _ = load(folder, name)
        model.load_state_dict(stored_model.state_dict())
        optimizer.load_state_dict(stored_optimizer.state_dict())
    train(runs.STEPS - runs.STOPPED_AT)
    assert_reaches(model, folder)


@pytest.mark.parametrize("marked", [0, 1])
@pytest.mark.parametrize("name", runs.OPTIMIZERS)
def test_torch_never_takes_a_stored_group_for_one_that_a_mark_has_changed(name, marked):
    with pytest.raises(CheckpointException, match="Missing key"):
        load(HERE / "format-3/grouped" / name, name, marked=marked)


def test_a_mark_changes_no_group_where_a_rule_says_the_same():
    model, _, _ = runs.plain_loop("adamw", marked=1)
    rules = [Rule("1.weight", weight_decay=0, adapt=False)]
    now, stored = (param_groups(model, rules, exclude_marked=on) for on in (True, False))
    assert [group["param_names"] for group in now] == [group["param_names"] for group in stored]


@pytest.mark.parametrize("options", [None, FLAT])
@pytest.mark.parametrize("name", runs.OPTIMIZERS)
def test_a_new_runs_distributed_checkpoint_is_whole(name, options):
    unbroken, optimizer, train = runs.plain_loop(name)
    train(3)
    dcp.save(runs.loop_state(unbroken, optimizer, options), checkpoint_id="new")
    train(3)
    model, optimizer, train = load("new", name, options)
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
