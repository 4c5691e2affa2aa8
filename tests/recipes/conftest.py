import pytest

from tests.images import write_splits


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """24 training and 9 validation images of three colours."""
    return write_splits(tmp_path_factory.mktemp("images"))
