"""The mixin against loops written by hand, across a stop and a resume, on one process and two."""

from pathlib import Path

import pytest

from tests.processes import last_json, on_two_ranks
from tests.toolkit.optimization.by_hand import SCENARIOS, cosine, errors


def two_processes(test):
    return pytest.mark.slow(pytest.mark.xdist_group("optimization on two ranks")(test))


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("two_ranks"))
        return last_json(on_two_ranks(Path(__file__).with_name("two_ranks.py")))


@pytest.mark.parametrize("name", SCENARIOS)
def test_on_one_process(name):
    unbroken, resumed, untrained = errors(SCENARIOS[name])
    assert unbroken < 1e-6 and resumed < 1e-6 and untrained > 1e-2


@two_processes
@pytest.mark.parametrize("name", SCENARIOS)
def test_on_two_processes(ranks, name):
    for unbroken, resumed, untrained in (results[name] for results in ranks):
        assert unbroken < 1e-6 and resumed < 1e-6 and untrained > 1e-2


@two_processes
@pytest.mark.parametrize(
    "how", ["zero", "zero, resumed", "zero, regrouped", "fsdp2", "fsdp2, resumed"]
)
def test_two_optimizers_when_sharded(ranks, how):
    expected = pytest.approx(ranks[0]["two"]["weights"], abs=1e-6)
    assert [results[f"two under {how}"]["weights"] for results in ranks] == [expected] * 2


@two_processes
def test_muon_finds_the_embeddings_under_zero(ranks):
    expected = pytest.approx(ranks[0]["Muon"]["weights"], abs=1e-6)
    assert [results["Muon under zero"]["weights"] for results in ranks] == [expected] * 2


@two_processes
def test_a_subclass_with_only_a_foreach_rule_shards(ranks):
    expected = ranks[0]["own"]["weights"]
    assert ranks[1]["own under fsdp2"]["weights"] == pytest.approx(expected, abs=1e-6)


@two_processes
def test_the_step_that_a_sharded_save_takes_is_not_counted(ranks):
    expected = [0.1 * cosine(step, warmup=0) for step in range(12)]
    assert ranks[0]["manual fsdp2"] == pytest.approx(expected)


@two_processes
def test_a_resumed_epoch_has_the_unbroken_runs_order(ranks):
    for unbroken, resumed in (results["orders"] for results in ranks):
        assert resumed["2"] == unbroken["2"] != unbroken["0"]


@two_processes
def test_ranks_keep_one_lr_under_their_own_metrics_and_clocks(ranks):
    assert ranks[1]["plateau"] == pytest.approx([1e-2] * 8 + [1e-3] * 4)
    assert ranks[0]["timed"] == ranks[1]["timed"]
