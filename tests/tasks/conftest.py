import shutil

import pytest

from tests.evaluation.conftest import cli as cli


@pytest.fixture
def copied(catalogue, tmp_path):
    return shutil.copytree(catalogue, tmp_path / "tasks")
