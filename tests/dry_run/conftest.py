import json
import os
import subprocess
import sys

import pytest

from tests.dry_run.libraries import HERE, Libraries


@pytest.fixture(scope="session")
def libraries(tmp_path_factory):
    return Libraries.build(tmp_path_factory.mktemp("cuda"))


@pytest.fixture(scope="session")
def on_card(libraries):
    """Makes calls of rehearsal.py, each a name and its arguments, on a machine with such a card."""

    def run(calls, **machine):
        done = subprocess.run(
            [sys.executable, "-m", "tests.dry_run.rehearsal", json.dumps(calls)],
            env=os.environ | libraries.environment(**machine),
            cwd=HERE.parents[1],
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run
