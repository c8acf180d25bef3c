import pytest

from tests.images import cases


@pytest.fixture(scope="package")
def layout(tmp_path_factory):
    return cases.layout_in(cases.write_processor_files(tmp_path_factory.mktemp("lfm2-vl")))
