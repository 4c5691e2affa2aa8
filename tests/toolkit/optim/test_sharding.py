from pathlib import Path

import pytest
import torch

from tests.modules import SaveAt
from tests.optimizer_cases import KERNEL_CASES
from tests.processes import last_json, on_two_ranks
from tests.toolkit.optim.shared_muon_runs import MATRICES, Model, fit
from toolkit.optim import Muon
from toolkit.optim.engine.owners import assign
from toolkit.optim.engine.sharding import for_group


@pytest.mark.slow
def test_fsdp2_and_zero_equal_one_process():
    output = on_two_ranks(Path(__file__).with_name("sharded_runs.py"))
    results = last_json(output)
    assert len(results) >= 3 * len(KERNEL_CASES)
    for name, (distance, collectives) in results.items():
        assert distance < 1e-6, name
        elementwise = name.split()[0] in ("laprop", "adamax")
        whole = 2 if "muon" in name else 1  # to the owners, and back
        assert collectives == (0 if elementwise or "zero" in name else whole), name


@pytest.mark.slow
def test_two_ranks_share_muons_products_and_resume_on_one():
    alone = fit(Model(), callbacks=[SaveAt(1)])
    results = last_json(on_two_ranks(Path(__file__).with_name("shared_muon_runs.py")))
    for name, exchanges in {"by hand": 1, "bfloat16": 1, "mixin": 1, "FSDP2": 2}.items():
        collectives, counts, *distance = results.pop(name)
        assert collectives == exchanges and sum(counts) == MATRICES and min(counts) >= 2, name
        assert max(distance, default=0) < 1e-6, name
    assert len(results) == 3 and max(results.values()) < 1e-6, results
    for model in (alone, fit(Model(), ckpt_path="2.ckpt")):
        torch.testing.assert_close(model.state_dict(), torch.load("reached.pt"), rtol=0, atol=1e-6)


def test_owners_get_equal_costs_and_not_equal_counts():
    assert assign([1, 6, 1, 2, 2], 2) == [1, 0, 1, 1, 1]
    assert assign([5, 5], 4) == [0, 1]


def test_a_process_group_of_the_wrong_kind_is_an_error():
    with pytest.raises(TypeError, match=r"group\.WORLD"):
        Muon(Model().parameters(), process_group=True)


@pytest.mark.parametrize(
    ("served", "device"), [("meta:nccl", "meta"), ("meta:nccl,cpu:gloo", "cpu")]
)
def test_offloaded_sums_go_to_a_device_that_the_group_serves(served, device, monkeypatch):
    """`meta` stands in for a GPU."""
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda group: served)
    assert for_group(torch.ones(2), None).device.type == device
