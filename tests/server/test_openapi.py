import subprocess
import sys

import pytest

from nimble_worker import Classifier
from tests.server.rig import Running, job
from tests.tiny_lfm2 import write_tiny_lfm2_vl


@pytest.fixture
def tiny_api(tmp_path):
    """A model that reads images, so that every field of the document can lead to an answer."""
    folder = write_tiny_lfm2_vl(tmp_path / "model")
    running = Running(lambda: Classifier(folder, device="cpu", threads=1)._pipeline, questions="sentiment")
    yield running.when_ready()
    running.stop()


def test_schemathesis_finds_no_5xx_and_no_mismatch(tiny_api, tmp_path):
    # A made-up pin would stop most jobs short of the model.
    pin = f"X-Nimble-Fingerprint: {tiny_api.post(job()).headers['x-nimble-fingerprint']}"
    answered = tiny_api.metric("nimble_jobs_total", outcome="ok")
    options = "--seed 1 --max-examples 20 --phases examples,coverage,fuzzing --generation-database none"
    # A body can fit the document and still break a rule, such as the model's token limit.
    checks = "--checks all --exclude-checks positive_data_acceptance --suppress-health-check all"
    done = subprocess.run(
        [sys.executable, "-m", "schemathesis.cli", "run", f"{tiny_api.url}/openapi.json", *options.split(),
         *checks.split(), "--header", pin],
        cwd=tmp_path, capture_output=True, text=True,
    )  # fmt: skip

    assert done.returncode == 0, done.stdout + done.stderr
    assert tiny_api.metric("nimble_jobs_total", outcome="ok") > answered + 10
