import pytest

from tests.released.rig import tiny_hub


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    """A cache folder, with the hub up. For one module only, as other tests need the real hub."""
    with tiny_hub(tmp_path_factory.mktemp("hub")):
        yield tmp_path_factory.mktemp("cache")
