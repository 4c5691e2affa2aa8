from pathlib import Path

import pytest

from tests.optimizer_cases import KERNEL_CASES
from tests.processes import last_json, on_two_ranks


@pytest.mark.slow
def test_fsdp2_and_zero_equal_one_process():
    output = on_two_ranks(Path(__file__).with_name("sharded_runs.py"))
    results = last_json(output)
    assert len(results) >= 3 * len(KERNEL_CASES)
    for name, (distance, collectives) in results.items():
        assert distance < 1e-6, name
        elementwise = name.split()[0] in ("laprop", "adamax")
        whole = 3 if "muon" in name else 1  # it gathers each matrix
        assert collectives == (0 if elementwise or "zero" in name else whole), name
