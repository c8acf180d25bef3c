import os
import shutil
import signal
import subprocess
from contextlib import suppress

import httpx
import pytest

from tests.rigs.fakes import FakeWorker, eventually
from tests.rigs.listener import Listener
from tests.rigs.real_balancer import RealBalancer, free_addresses
from tests.support import command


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
def listener():
    listener = Listener()
    yield listener
    listener.close()


@pytest.fixture
def start_worker():
    started = []

    def start(balancer, **options):
        started.append(FakeWorker(balancer.management, **options))
        return started[-1]

    yield start
    for worker in started:
        worker.close(at_once=True)


@pytest.fixture
def spawn(tmp_path):
    """Starts processes that end with the test. Each one's standard error is in its `log_path`."""
    started = []
    # A shell starts its background jobs with SIGINT ignored, and children inherit that.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)

    def start(arguments, **options):
        log_path = tmp_path / f"process-{len(started)}.log"
        with log_path.open("w") as log:
            started.append(subprocess.Popen(arguments, stderr=log, **options))
        started[-1].log_path = log_path
        return started[-1]

    yield start
    signal.signal(signal.SIGINT, inherited)
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def start_gateway(spawn):
    def start(*flags, **options):
        (address,) = free_addresses(1)
        gateway = spawn(command("serve", "--addr", address, *flags), **options)
        gateway.url = f"http://{address}"

        def is_up():
            assert gateway.poll() is None, gateway.log_path.read_text()
            with suppress(httpx.TransportError):
                return httpx.get(f"{gateway.url}/health", trust_env=False).is_success

        eventually(is_up)
        return gateway

    return start


@pytest.fixture
def paddler_client_python():
    """An interpreter that has `paddler-client`, whose pins clash with this project's packages."""
    python = shutil.which(os.environ.get("PADDLER_CLIENT_PYTHON", ""))
    if python is None:
        pytest.fail("PADDLER_CLIENT_PYTHON names no program; `make test-paddler` makes its environment")
    return python
