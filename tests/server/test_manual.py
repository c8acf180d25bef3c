import re
import shutil
import subprocess
from pathlib import Path

import pytest

from nimble_worker.server.errors import STATUSES
from tests.rigs.fakes import Borrowed
from tests.server.rig import Running

MANUAL = (Path(__file__).parents[2] / "docs" / "api.md").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def examples(real_model):
    model = Borrowed(real_model()._pipeline)
    api = Running(lambda: model).when_ready()

    def in_language(language):
        blocks = re.findall(rf"```{language}\n(.*?)```", MANUAL, re.DOTALL)
        assert blocks
        assert all("http://127.0.0.1:8070" in block for block in blocks)
        return [block.replace("http://127.0.0.1:8070", api.url) for block in blocks]

    yield in_language
    api.stop()


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_the_curl_example_is_answered(examples):
    (code,) = examples("sh")
    assert '"choice":"billing"' in subprocess.run(["sh", "-c", code], capture_output=True, text=True).stdout


def test_the_manual_lists_every_error_and_metric(api):
    for code, status in STATUSES.items():
        assert re.search(rf"{status} (`\w+`, )*`{code}`", MANUAL), code
    served = set(re.findall(r"# TYPE (nimble_\w+)", api.http.get("/metrics").text))
    assert set(re.findall(r"`(nimble_\w+)", MANUAL)) == served
