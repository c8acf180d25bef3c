"""The faults of the chaos run, and the supervisor that replaces a worker which has exited."""

import gzip
import json
import os
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks import chaos_worker
from benchmarks.chaos_load import Load, Outcome, Send
from benchmarks.fleet_rig import PATIENCE, Fleet, Process

WORKERS = 3


@dataclass(frozen=True)
class Act:
    name: str
    # The jobs that were on the struck workers or gateways at the moment of the fault.
    jobs_struck: int
    jobs: int
    errors: list[str]
    slots_left_busy: int
    workers_lost: int
    # By process, after a third of the jobs and after all of them.
    resident_megabytes: dict[str, tuple[float, float]]
    seconds: float


class Chaos:
    """Each fault is a method, which returns once the fleet is whole again."""

    def __init__(self, fleet: Fleet, catalogues: list[Path], database: Path, cache: Path) -> None:
        self.outcomes: list[Outcome] = []
        self._fleet, self._catalogues, self._database, self._cache = fleet, catalogues, database, cache
        self._workers = [self._new_worker() for _ in range(WORKERS)]
        self.gateways = [fleet.add_gateway() for _ in range(2)]

    def play(self, fault: Callable[[], None], send: Send, numbers: Iterator[int], least: int) -> Act:
        """Send at least `least` jobs, from before the fault until after the recovery."""
        started, until, at_first = time.monotonic(), self._fleet.until, self._workers.copy()
        self._struck, self._errors = 0, list[str]()
        with Load(send, numbers) as self._load:
            outcomes = self._load.outcomes
            until(lambda: len(outcomes) >= least / 3, "the first jobs have ended", PATIENCE + least)
            before = self._resident()
            fault()
            until(self._load.open_now(), "the jobs that were open have ended")
            until(lambda: len(outcomes) >= least, "the last jobs have ended", PATIENCE + least)
        self.outcomes += outcomes
        # Now and not only at the end, since a restart would wipe out the evidence of a leak.
        with suppress(TimeoutError):
            until(lambda: not self._busy_slots(), "all slots are free", 20)
        return Act(
            fault.__name__.replace("_", " "),
            self._struck,
            len(outcomes),
            self._errors + [outcome.error for outcome in outcomes if outcome.error],
            self._busy_slots(),
            sum(worker not in self._workers for worker in at_first),
            {label: (before[label], now) for label, now in self._resident().items() if label in before},
            time.monotonic() - started,
        )

    def worker_drained(self) -> None:
        self._drain(0)

    def worker_killed(self) -> None:
        with self._holding_jobs(1) as worker:
            worker.kill()
        self._replace(1)

    def worker_frozen(self) -> None:
        with self._holding_jobs(2):
            self._fleet.until(self._load.open_now(), "other workers have answered the frozen one's jobs")
        self._fleet.await_serving(WORKERS)

    def device_failed(self) -> None:
        self._spoil(0, chaos_worker.FAIL)

    def device_gave_nan(self) -> None:
        self._spoil(1, chaos_worker.NAN)

    def device_hung(self) -> None:
        with self._holding_jobs(2) as worker:
            worker.send_signal(chaos_worker.HANG)
        self._fleet.until(lambda: worker.poll() is not None, "the hung worker has exited")
        self._restore()

    def job_killed_workers(self) -> None:
        self._poison(chaos_worker.KILLS)

    def job_hung_workers(self) -> None:
        self._poison(chaos_worker.HANGS)

    def weights_overwritten_and_cut(self) -> None:
        with self._holding_jobs(0):
            files = list(self._cache.rglob("weights.bin"))
            for path in files:
                with path.open("r+b") as file:
                    file.write(os.urandom(path.stat().st_size // 2))
                    file.truncate()
        self._expect(bool(files), "no weights were found")
        self._await_more_jobs()
        self._restore()

    def bad_clients(self) -> None:
        huge = json.dumps({"model": "team", "state": "word " * (8 * 2**20 // 5)}).encode()
        panic = json.dumps({"model": "team", "state": chaos_worker.PANICS}).encode()
        bodies = [
            (huge, "identity", 422),
            (gzip.compress(b"") * 200_000, "gzip", 400),
            (panic, "identity", 500),
        ]
        stalled = b"POST /v1/systemone HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999\r\n\r\n{"
        self._struck = self._fleet.until(self._busy_slots, "jobs are out")
        for gateway in self.gateways:
            with _connections(gateway, 130, stalled):
                for body, encoding, status in bodies:
                    reply = self._post(gateway, body, encoding)
                    self._expect(reply.status_code == status, f"a bad job got {reply.text[:200]}")
                self._await_more_jobs()

    def descriptors_ran_out(self) -> None:
        gateway = self.gateways[0]
        logged, self._struck = (
            gateway.log_path.read_text(),
            self._fleet.until(self._busy_slots, "jobs are out"),
        )
        with _limited([gateway], psutil.RLIMIT_NOFILE, gateway.num_fds() + 10), _connections(gateway, 100):
            time.sleep(2)
        lines = gateway.log_path.read_text().removeprefix(logged).count("\n")
        self._expect(0 < lines < 10, f"the gateway logged {lines} lines")

    def catalogue_swapped_on_a_full_disk(self) -> None:
        with _limited(self._workers, psutil.RLIMIT_FSIZE, 1):
            with self._holding_jobs(2):
                self._fleet.desire(self._catalogues[1])
            self._fleet.until(lambda: any(each["issues"] for each in self._fleet.agents()), "a build fails")
        self._fleet.await_serving(WORKERS, self._catalogues[1])

    def balancer_restarted(self) -> None:
        with self._holding_jobs(0):
            self._fleet.balancer.terminate()
        # As a supervisor does, once its grace period is over.
        with suppress(psutil.TimeoutExpired):
            self._fleet.balancer.wait(2)
        self._restart_balancer(remembers={"LocalToAgent": str(self._catalogues[1])})

    def balancer_killed_and_state_forgotten(self) -> None:
        with self._holding_jobs(1):
            self._fleet.balancer.kill()
        self._database.unlink()
        self._restart_balancer(remembers="None")

    def catalogue_swapped_back(self) -> None:
        with self._holding_jobs(2):
            self._fleet.desire(self._catalogues[0])
        self._fleet.await_serving(WORKERS, self._catalogues[0])

    def no_fault(self) -> None:
        """The stretch in which memory must stay level."""

    def rolling_restart(self) -> None:
        for place in range(WORKERS):
            self._drain(place)

    @contextmanager
    def _holding_jobs(self, place: int) -> Iterator[Process]:
        """Freeze a worker until Paddler counts jobs on it, so that a fault is sure to strike some."""
        worker = self._workers[place]
        worker.suspend()
        try:
            # Replies that it had already sent must first be counted off.
            time.sleep(0.1)
            self._struck += self._fleet.until(lambda: self._busy_slots(worker), f"{worker.label} has jobs")
            yield worker
        finally:
            with suppress(psutil.NoSuchProcess):
                worker.resume()

    def _spoil(self, place: int, fault: int) -> None:
        with self._holding_jobs(place) as worker:
            worker.send_signal(fault)
        self._await_more_jobs()
        self._restore()

    def _poison(self, text: str) -> None:
        """The job is sent twice, as by a client that retries."""
        body = json.dumps({"model": "team", "state": text}).encode()
        at_first, self._struck = self._workers.copy(), self._fleet.until(self._busy_slots, "jobs are out")
        with self._load.eased(), ThreadPoolExecutor(1) as client:
            replies = client.submit(lambda: [self._post(self.gateways[0], body) for _ in range(2)])
            self._fleet.until(lambda: self._is_whole() and replies.done(), "the job is given up")
        self._expect("quarantined" in replies.result()[-1].text, f"it got {replies.result()[-1].text}")
        self._restore()
        lost = sum(worker not in self._workers for worker in at_first)
        self._expect(lost > 0, "it cost no worker")

    def _post(self, gateway: Process, body: bytes, encoding: str = "identity"):
        headers = {"Content-Type": "application/json", "Content-Encoding": encoding}
        url = f"{gateway.url}/v1/systemone"
        return self._fleet.http.post(url, content=body, headers=headers, timeout=PATIENCE)

    def _expect(self, is_so: bool, otherwise: str) -> None:
        self._errors += [] if is_so else [otherwise]

    def _await_more_jobs(self) -> None:
        count = len(self._load.outcomes) + 100
        self._fleet.until(self._load.open_now(), "the jobs that were open have ended")
        self._fleet.until(lambda: len(self._load.outcomes) >= count, "more jobs have ended")

    def _resident(self) -> dict[str, float]:
        running = [each for each in self._workers + self.gateways if each.poll() is None]
        return {f"{each.label} {each.pid}": each.memory_info().rss / 1e6 for each in running}

    def _busy_slots(self, worker: Process | None = None) -> int:
        agents = [agent for agent in self._fleet.agents() if not worker or agent["name"] == worker.label]
        return sum(abs(agent["slots_processing"]) for agent in agents)

    def _drain(self, place: int) -> None:
        with self._holding_jobs(place) as worker:
            worker.terminate()
        self._replace(place)
        if status := worker.wait(PATIENCE):
            raise ChildProcessError(f"{worker.label} drained with status {status}")

    def _replace(self, place: int) -> None:
        old, self._workers[place] = self._workers[place], self._new_worker()
        self._fleet.until(lambda: old.poll() is not None, f"{old.label} has exited")
        self._restore()

    def _restore(self) -> None:
        # A newcomer's start shares the machine's cores with the load.
        with self._load.eased():
            self._fleet.until(self._is_whole, "every worker serves")

    def _is_whole(self) -> bool:
        self._workers = [each if each.poll() is None else self._new_worker() for each in self._workers]
        serving = {agent["name"] for agent in self._fleet.agents() if agent["slots_total"]}
        return serving == {worker.label for worker in self._workers}

    def _new_worker(self) -> Process:
        flags = ("--device", "cpu", "--threads", 1, "--cache-dir", self._cache)
        program = chaos_worker.__name__
        return self._fleet.add_worker(*flags, delay=None, model=self._catalogues[0], slots=None, main=program)

    def _restart_balancer(self, remembers: object) -> None:
        self._fleet.balancer.end()
        # With Paddler's own item timeout from here on: nothing retries in the rolling restart.
        self._fleet.start_balancer("--state-database", self._database.as_uri())
        if (model := self._fleet.get("balancer_desired_state")["model"]) != remembers:
            raise RuntimeError(f"the restarted balancer has the model {model}, not {remembers}")
        self._fleet.await_serving(WORKERS, self._catalogues[1])


@contextmanager
def _connections(gateway: Process, count: int, sent: bytes = b"") -> Iterator[None]:
    host, port = str(gateway.address).split(":")
    with ExitStack() as held:
        for _ in range(count):
            held.enter_context(socket.create_connection((host, int(port)))).sendall(sent)
        yield


@contextmanager
def _limited(processes: list[Process], resource: int, limit: int) -> Iterator[None]:
    with ExitStack() as lifted:
        for process in processes:
            usual = process.rlimit(resource)
            process.rlimit(resource, (limit, usual[1]))
            lifted.callback(process.rlimit, resource, usual)
        yield
