"""Format 2 gave an untied head Muon's step and flattened experts, and its runs go on so."""

from pathlib import Path

import pytest
import torch

from tests.processes import on_two_ranks
from tests.released import language_runs
from tests.released.test_stored_runs import assert_reaches_the_stored_weights

STORED = Path(__file__).parent / "format-2/language"


def test_a_run_keeps_its_grouping_and_its_order():
    reached = language_runs.resume(STORED / "whole")
    assert_reaches_the_stored_weights(reached["weights"], STORED / "whole")
    with pytest.raises(AssertionError):  # a new one differs
        assert_reaches_the_stored_weights(language_runs.run(3)["weights"], STORED / "whole")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sharded", "gathered", "zero"])
def test_and_so_does_one_on_two_ranks(kind):
    on_two_ranks(language_runs.__file__, STORED / kind, "resume")
    torch.testing.assert_close(torch.load("reached.pt"), torch.load(STORED / kind / "reached.pt"))
