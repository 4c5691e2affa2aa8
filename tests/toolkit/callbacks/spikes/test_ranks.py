from contextlib import chdir
from pathlib import Path

import pytest
import torch

from tests.processes import last_json, on_two_ranks
from tests.toolkit.callbacks.spikes.runs import Net

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("spikes on two ranks")]
every_kind = pytest.mark.parametrize("kind", ["ddp", "zero", "fsdp2", "fsdp2 in one file"])


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("spikes")):
        return last_json(on_two_ranks(Path(__file__).with_name("two_ranks.py")))


@every_kind
def test_trouble_on_one_rank_is_undone_on_all(ranks, kind):
    assert ranks[0][kind] == ranks[1][kind]
    assert ranks[0][kind]["guarded"] == ranks[0][kind]["oracle"]


@every_kind
def test_the_rank_with_the_bad_data_is_named(ranks, kind):
    first, *_, last = ranks[0][kind]["events"]
    assert (first["step"], first["batches"], first["ranks"]) == (12, [12], [1])
    assert "net.3.weight had reached" in last["outcome"]


@every_kind
def test_a_resume_decides_as_the_unbroken_run(ranks, kind):
    found = ranks[0][kind]
    assert found["resumed"] == [found["guarded"]] * 6


def test_copies_that_are_sharded_in_another_way_are_made_afresh(ranks):
    assert torch.tensor(ranks[0]["zero"]["as ddp"]).abs().max() < 10


@every_kind
def test_a_stop_saves_good_weights_from_all_ranks(ranks, kind):
    found = ranks[0][kind]
    assert "Stopped with the weights of step 0" in found["stop"] and "rank 1" in found["stop"]
    start = Net(norm=torch.nn.LayerNorm).parameters()
    assert found["after the stop"] == torch.cat([param.flatten() for param in start]).tolist()


def test_a_rank_whose_gradient_alone_is_wrong_is_named(ranks):
    assert ranks[0]["gradient alone"]["ranks"] == [1]
    assert set(ranks[0]["gradient alone"]["layers"]) <= {
        "net.0.weight",
        "net.0.bias",
        "net.1.weight",
        "net.1.bias",
    }
    message = ranks[0]["infinite gradient"]
    assert "gradient of net.1.bias and of 3 earlier tensors (epoch 0, batch 30, rank 1)" in message
