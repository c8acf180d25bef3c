"""A whole fleet as processes on loopback: a real balancer, agents and the gateway.

    with Fleet(paddler_binary) as fleet:
        workers = [fleet.add_worker(delay=0.02, metrics=True) for _ in range(3)]
        gateway = fleet.add_gateway()
        fleet.await_serving(3)
        httpx.post(f"{gateway.url}/v1/systemone", json=job)

`fleet_rig_worker.result_of` says what a fixed-delay worker must answer.
"""

import os
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self, TypeVar

import httpx
import psutil

PATIENCE = 120
_ROOT = Path(__file__).resolve().parents[1]

T = TypeVar("T")


def free_addresses(count: int) -> list[str]:
    with ExitStack() as held:
        listeners = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]


class Process(psutil.Popen):
    """`terminate` drains a worker, `kill` kills it, `suspend` freezes it and `resume` thaws it."""

    # The gateway's address, or a worker's --metrics-addr.
    address: str | None = None

    def __init__(self, label: str, command: Sequence[object], log_path: Path, env: Mapping[str, str]) -> None:
        self.label, self.log_path = label, log_path
        with log_path.open("a") as log:
            super().__init__(list(map(str, command)), stdout=log, stderr=log, env=env, cwd=_ROOT)

    @property
    def url(self) -> str:
        return f"http://{self.address}"

    def cpu_seconds(self) -> float:
        return sum(self.cpu_times()[:2])

    def end(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self.kill()
        self.wait()


class Fleet:
    """Entering starts the balancer, and leaving ends every process. Logs go to `folder`."""

    def __init__(self, paddler: str, *balancer_flags: object, folder: Path | None = None) -> None:
        self.management, self.inference = free_addresses(2)
        self._paddler, self._balancer_flags = paddler, balancer_flags
        self._stack = ExitStack()
        self.folder = folder or Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        self.http = self._stack.enter_context(
            httpx.Client(timeout=30, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))
        )
        self.processes: list[Process] = []
        self.workers: list[Process] = []

    def __enter__(self) -> Self:
        with ExitStack() as unless_started:
            unless_started.push(self)
            self.start_balancer()
            unless_started.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def start(self, label: str, *command: object) -> Process:
        """Any program, to end with the fleet."""
        quiet = {"RUST_LOG": "warn", "NIMBLE_LOG_LEVEL": "warning"}
        process = Process(label, command, self.folder / f"{len(self.processes)}.log", os.environ | quiet)
        self._stack.callback(process.end)
        self.processes.append(process)
        return process

    def start_balancer(self, *flags: object) -> None:
        """Once `balancer` has ended, this restarts it on the same addresses; `flags` replace its first."""
        addresses = "--management-addr", self.management, "--inference-addr", self.inference
        self.balancer = self.start(
            "balancer", self._paddler, "balancer", *addresses, *(flags or self._balancer_flags)
        )
        self.await_ok(self.balancer, f"http://{self.management}/health")
        self.await_ok(self.balancer, f"http://{self.inference}/health")

    def add_worker(
        self,
        *flags: object,
        delay: float | None = 0.0,
        model: object = "model-a",
        slots: int | None = 2,
        name: str | None = None,
        metrics: bool = False,
        main: str = "nimble_worker",
    ) -> Process:
        """Returns at once. A job takes `delay` seconds; with None, `model` is a real one, run by `main`."""
        name = name or f"worker-{len(self.workers) + 1}"
        address = free_addresses(1)[0] if metrics else None
        program = (main, "agent") if delay is None else ("benchmarks.fleet_rig_worker", delay)
        worker = self.start(
            name,
            *(sys.executable, "-m", *program, "--management-addr", self.management),
            *("--name", name, "--model", model, *flags),
            *(("--slots", slots) if slots else ()),
            *(("--metrics-addr", address) if address else ()),
        )
        worker.address = address
        self.workers.append(worker)
        return worker

    def add_gateway(self, *flags: object) -> Process:
        """Returns once it listens."""
        (address,) = free_addresses(1)
        serve = (sys.executable, "-m", "nimble_worker", "serve")
        gateway = self.start("gateway", *serve, "--addr", address, "--balancer", self.inference, *flags)
        gateway.address = address
        self.await_ok(gateway, f"{gateway.url}/health")
        return gateway

    def get(self, route: str) -> Any:
        url = f"http://{self.management}/api/v1/{route}"
        # A starved balancer times out a request that it has not got round to reading.
        while (reply := self.http.get(url)).status_code == httpx.codes.REQUEST_TIMEOUT:
            pass
        return reply.raise_for_status().json()

    def agents(self) -> list[dict[str, Any]]:
        return self.get("agents")["agents"]

    def desire(self, model: object) -> None:
        """Ask every worker for this model name or folder."""
        state = self.get("balancer_desired_state") | {"model": {"LocalToAgent": str(model)}}
        url = f"http://{self.management}/api/v1/balancer_desired_state"
        self.http.put(url, json=state).raise_for_status()

    def await_serving(self, count: int, model: object = None) -> None:
        """Until exactly `count` agents offer slots, all of them with `model` if one is given."""

        def is_so() -> bool:
            models = [agent["model_path"] for agent in self.agents() if agent["slots_total"]]
            return len(models) == count and (model is None or set(models) == {str(model)})

        self.until(is_so, f"{count} workers serve {model or 'a model'}")

    def await_ok(self, process: Process, url: str) -> None:
        def is_ok() -> bool:
            if process.poll() is not None:
                raise ChildProcessError(f"{process.label} exited:\n{process.log_path.read_text()}")
            with suppress(httpx.TransportError):
                return self.http.get(url).is_success
            return False

        self.until(is_ok, f"{url} answers")

    def until(self, probe: Callable[[], T], what: str, seconds: float = PATIENCE) -> T:
        """The first true value of `probe()`."""
        deadline = time.monotonic() + seconds
        while not (value := probe()):
            if time.monotonic() > deadline:
                logs = "".join(f"\n{p.label}: {p.log_path.read_text()[-1000:]}" for p in self.processes)
                raise TimeoutError(f"waited {seconds:g} seconds in vain until {what}. The logs end:{logs}")
            time.sleep(0.05)
        return value
