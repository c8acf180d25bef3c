import subprocess
import sys


def test_schemathesis_finds_no_5xx_and_no_mismatch(tiny_api, tmp_path):
    answered = tiny_api.metric("nimble_jobs_total", outcome="ok")
    options = "--seed 1 --max-examples 20 --phases examples,coverage,fuzzing --generation-database none"
    # A body can fit the document and still break a rule, such as the model's token limit.
    checks = "--checks all --exclude-checks positive_data_acceptance --suppress-health-check all"
    done = subprocess.run(
        [sys.executable, "-m", "schemathesis.cli", "run", f"{tiny_api.url}/openapi.json", *options.split(),
         *checks.split()],
        cwd=tmp_path, capture_output=True, text=True,
    )  # fmt: skip

    assert done.returncode == 0, done.stdout + done.stderr
    assert tiny_api.metric("nimble_jobs_total", outcome="ok") > answered + 10
