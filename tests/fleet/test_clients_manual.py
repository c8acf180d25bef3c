"""Every example in docs/clients.md, on the fleet that the page describes."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.agent.test_command import serving
from tests.rigs.fakes import PATIENCE
from tests.support import command

MANUAL = (Path(__file__).parents[2] / "docs" / "clients.md").read_text()


@pytest.mark.paddler
def test_each_example_prints_what_its_comment_says(balancer, spawn, start_gateway):
    (agent_line,) = re.findall(r"^\$ nimble-worker (agent .*)$", MANUAL, re.MULTILINE)
    spawn(command(*agent_line.replace("127.0.0.1:8060", balancer.management).split()))
    (flags,) = re.findall(r"^\$ nimble-worker serve (.*)$", MANUAL, re.MULTILINE)
    gateway = start_gateway(*flags.replace("127.0.0.1:8061", balancer.inference).split())
    serving(balancer, "google/flan-t5-base")
    addresses = {"1": balancer.inference, "0": gateway.url.removeprefix("http://")}
    examples = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
    assert examples

    for example in examples:
        script = re.sub(r"127\.0\.0\.1:80[67](\d)", lambda found: addresses[found[1]], example)
        ended = subprocess.run(
            [sys.executable, "-c", script], capture_output=True, text=True, timeout=PATIENCE
        )
        assert ended.returncode == 0, ended.stderr
        assert ended.stdout.splitlines() == re.findall(r"print\(.*\)  # (.*)", example), example
