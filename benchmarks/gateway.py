"""What the gateway adds to a job, beside calling Paddler directly. Run it with `make bench-gateway`.

One real agent answers from a scorer that takes no time, so all that is measured is the way there
and back. Everything shares this machine, so jobs a second are a floor; jobs a second per core
divide the jobs by the CPU time that the gateway's process alone used.
"""

import argparse
import asyncio
import http.client
import json
import os
import socket
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import psutil

from nimble_worker import ChoiceAnswer, Fingerprint, FleetClassifier, Result
from nimble_worker.decisions.result import Usage
from nimble_worker.paddler.agent import Agent
from nimble_worker.paddler.model_choice import ModelChoice
from nimble_worker.paddler.timing import Timing

LABELS = ["billing", "shipping", "returns", "account"]
JOB = {
    "state": "My card was charged twice for one invoice, and nobody has answered my mail. " * 8,
    "questions": {
        f"question_{n}": {"type": "choice", "instructions": "Which team is this for?", "criteria": LABELS}
        for n in range(4)
    },
}
ANSWER = ChoiceAnswer(choice=LABELS[0], confidence=0.0, probabilities=dict.fromkeys(LABELS, 0.25))
RESULT = Result(
    model="instant",
    answers=dict.fromkeys(JOB["questions"], ANSWER),
    usage=Usage(input_tokens=0),
    fingerprint=Fingerprint(**dict.fromkeys(Fingerprint.model_fields, "instant")),
)
EXPECTED = RESULT.to_json()

# Sends the job once, and returns its result as JSON text.
Call = Callable[[], str]


class InstantScorer:
    name, fingerprint, lanes = RESULT.model, RESULT.fingerprint, 1

    def submit(self, job, *, max_prompt_tokens=None) -> Future[Result]:
        done: Future[Result] = Future()
        answers = {question.id: ANSWER for question in job.questions}
        done.set_result(RESULT.model_copy(update={"answers": answers}))
        return done

    def close(self) -> None:
        pass


def run_worker(management: str, slots: int) -> None:
    agent = Agent(
        management,
        load=lambda *_: InstantScorer(),
        model=ModelChoice("instant"),
        slots=slots,
        name=None,
        timing=Timing(),
    )
    asyncio.run(agent.run())


def poster(address: str, path: str, document: object, connection: str) -> Callable[[], bytes]:
    """`connection` is "close", or "keep-alive" for one in each thread where the server allows it."""
    own, body = threading.local(), json.dumps(document).encode()
    headers = {"Content-Type": "application/json", "Connection": connection}

    def post() -> bytes:
        if not hasattr(own, "connection"):
            own.connection = http.client.HTTPConnection(address, timeout=30)
        own.connection.request("POST", path, body, headers)
        return own.connection.getresponse().read()

    return post


def through_paddlers_http(address: str, connection: str) -> Call:
    request = {"max_tokens": 1, "raw_prompt": json.dumps(JOB)}
    post = poster(address, "/api/v1/continue_from_raw_prompt", request, connection)

    def call() -> str:
        *tokens, _ = (
            json.loads(line)["Response"]["response"]["GeneratedToken"] for line in post().splitlines()
        )
        return "".join(text for token in tokens for text in token.values())

    return call


def through_the_gateway(address: str) -> Call:
    post = poster(address, "/v1/systemone", JOB, "keep-alive")
    return lambda: post().decode()


def timed(call: Call, clients: int, seconds: float) -> list[float]:
    """The latency in milliseconds of each job that `clients` closed loops send."""
    until = time.perf_counter() + seconds

    def loop(_: int) -> list[float]:
        latencies = []
        while (started := time.perf_counter()) < until:
            if (reply := call()) != EXPECTED:
                raise SystemExit(f"a job was not answered: {reply[:200]}")
            latencies.append(1000 * (time.perf_counter() - started))
        return latencies

    with ThreadPoolExecutor(clients) as pool:
        return [latency for latencies in pool.map(loop, range(clients)) for latency in latencies]


def measure(call: Call, processes: dict[str, psutil.Process], clients: int, seconds: float) -> dict:
    timed(call, clients, min(seconds, 1))
    alone = statistics.quantiles(timed(call, 1, seconds), n=100, method="inclusive")
    cpu_before = {name: sum(process.cpu_times()[:2]) for name, process in processes.items()}
    started = time.perf_counter()
    jobs = len(timed(call, clients, seconds))
    return {
        "p50_ms": alone[49],
        "p99_ms": alone[98],
        "jobs_per_second": jobs / (time.perf_counter() - started),
        "cpu_ms_per_job": {
            name: 1000 * (sum(process.cpu_times()[:2]) - cpu_before[name]) / jobs
            for name, process in processes.items()
        },
    }


@contextmanager
def running(*command: str) -> Iterator[psutil.Process]:
    quiet = {"RUST_LOG": "off", "NIMBLE_LOG_LEVEL": "error"}
    with subprocess.Popen(command, env=os.environ | quiet) as process:
        try:
            yield psutil.Process(process.pid)
        finally:
            process.kill()


def free_addresses(count: int) -> list[str]:
    with ExitStack() as held:
        listeners = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]


def await_ok(address: str, path: str) -> None:
    until = time.monotonic() + 60
    while time.monotonic() < until:
        with suppress(OSError):
            connection = http.client.HTTPConnection(address, timeout=5)
            connection.request("GET", path)
            if connection.getresponse().status == 200:
                return
        time.sleep(0.1)
    raise SystemExit(f"{address}{path} did not answer 200 within a minute")


def run(paddler: str, clients: int, seconds: float) -> dict:
    management, inference, front = free_addresses(3)
    with ExitStack() as stack:

        def start(*command: str) -> psutil.Process:
            return stack.enter_context(running(*command))

        balancer = start(paddler, "balancer", "--management-addr", management, "--inference-addr", inference)
        await_ok(management, "/health")
        processes = {
            "client": psutil.Process(),
            "gateway": start(
                sys.executable, "-m", "nimble_worker", "serve", "--addr", front, "--balancer", inference
            ),
            "balancer": balancer,
            "worker": start(sys.executable, __file__, "--worker", management, "--clients", str(clients)),
        }
        await_ok(front, "/ready")
        fleet = stack.enter_context(FleetClassifier(inference))
        calls = {
            # The fair baseline: on a kept connection, 4.0.0 waits for a delayed TCP acknowledgement.
            "Paddler's HTTP, a connection a job": through_paddlers_http(inference, "close"),
            "Paddler's HTTP, kept alive": through_paddlers_http(inference, "keep-alive"),
            "FleetClassifier": lambda: fleet.submit(JOB).result().to_json(),
            "gateway": through_the_gateway(front),
        }
        ways = {name: measure(call, processes, clients, seconds) for name, call in calls.items()}
    gateway = ways["gateway"]
    return {
        "cores": psutil.cpu_count(),
        "clients": clients,
        "ways": ways,
        "gateway_p50_ms_over": {name: gateway["p50_ms"] - ways[name]["p50_ms"] for name in list(ways)[:-1]},
        "gateway_jobs_per_core_second": 1000 / gateway["cpu_ms_per_job"]["gateway"],
    }


def show(report: dict) -> None:
    print(f"Latency with one client; jobs/s with {report['clients']}, on {report['cores']} shared cores.\n")
    print("| Way | p50 ms | p99 ms | jobs/s | CPU ms a job: client | gateway | balancer | worker |")
    print("|---" * 8 + "|")
    for name, way in report["ways"].items():
        cpu = " | ".join(f"{spent:.2f}" for spent in way["cpu_ms_per_job"].values())
        print(
            f"| {name} | {way['p50_ms']:.2f} | {way['p99_ms']:.2f} | {way['jobs_per_second']:.0f} | {cpu} |"
        )
    print()
    for name, added in report["gateway_p50_ms_over"].items():
        print(f"The gateway's median, over {name}: {added:+.2f} ms")
    print(f"The gateway's jobs a second per core: {report['gateway_jobs_per_core_second']:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--paddler", default="paddler", help="the balancer's binary")
    parser.add_argument("--clients", type=int, default=16, help="concurrent clients, for throughput")
    parser.add_argument("--seconds", type=float, default=10, help="for each of the eight measurements")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        run_worker(options.worker, options.clients)
    elif options.json:
        print(json.dumps(run(options.paddler, options.clients, options.seconds), indent=2))
    else:
        show(run(options.paddler, options.clients, options.seconds))


if __name__ == "__main__":
    main()
