"""A sample of the seeded set-ups. `python -m tests.toolkit.resume.set_ups 0 1000` runs more."""

import pytest

from tests.processes import last_json, on_two_ranks
from tests.toolkit.resume.set_ups import check

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("seed", [*range(40), 97, 160])
def test_it_trains_as_plain_lightning_and_resumes_to_the_unbroken_weights(seed):
    assert check(seed) in ("exact", "started over", "never stopped")


@pytest.mark.slow
def test_on_two_ranks():
    outcomes = last_json(on_two_ranks("-m", "tests.toolkit.resume.set_ups", 1008, 10))
    assert "failed" not in outcomes and outcomes["exact"] >= 6
