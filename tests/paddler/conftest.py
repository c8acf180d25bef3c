import os
import shutil

import pytest

from tests.paddler.fakes import FakeWorker
from tests.paddler.real_balancer import RealBalancer


@pytest.fixture
def start_balancer(tmp_path):
    binary = shutil.which(os.environ.get("PADDLER_BINARY", ""))
    if binary is None:
        pytest.fail("PADDLER_BINARY names no program; `make test-paddler` builds one")
    started = []

    def start(*flags):
        balancer = RealBalancer(binary, tmp_path / f"balancer-{len(started)}.log", flags)
        started.append(balancer)
        balancer.start()
        return balancer

    yield start
    for balancer in started:
        balancer.kill()
        balancer.http.close()
    for balancer in started:
        # Paddler drops a frame that it cannot parse, and says so only here.
        assert "JSON-RPC" not in balancer.log_path.read_text()


@pytest.fixture
def balancer(start_balancer):
    return start_balancer()


@pytest.fixture
def start_worker():
    started = []

    def start(balancer, **options):
        started.append(FakeWorker(balancer.management, **options))
        return started[-1]

    yield start
    for worker in started:
        worker.close()
