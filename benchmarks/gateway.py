"""What the gateway adds to a job, beside calling Paddler directly. Run it with `make bench-gateway`.

One real agent answers from a scorer with no delay, so all that is measured is the way there
and back. Everything shares this machine, so jobs a second are a floor; jobs a second per core
divide the jobs by the CPU time that the gateway's process alone used. The manual's figures are with a
debug build of the balancer.
"""

import argparse
import http.client
import json
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import psutil

from benchmarks.fleet_rig import Fleet
from benchmarks.fleet_rig_worker import result_of
from nimble_worker import FleetClassifier
from nimble_worker.core.job import job_from

LABELS = ["billing", "shipping", "returns", "account"]
JOB = {
    "state": "My card was charged twice for one invoice, and nobody has answered my mail. " * 8,
    "questions": {
        f"question_{n}": {"type": "choice", "instructions": "Which team is this for?", "criteria": LABELS}
        for n in range(4)
    },
}
EXPECTED = result_of(job_from(JOB), "instant").to_json()

# Sends the job once, and returns its result as JSON text.
Call = Callable[[], str]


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


def run(paddler: str, clients: int, seconds: float) -> dict:
    with Fleet(paddler) as fleet, FleetClassifier(fleet.inference) as client:
        worker, front = fleet.add_worker(model="instant", slots=clients), fleet.add_gateway()
        fleet.await_serving(1)
        processes = {
            "client": psutil.Process(),
            "gateway": front,
            "balancer": fleet.balancer,
            "worker": worker,
        }
        calls = {
            # The fair baseline: on a kept connection, 4.0.0 waits for a delayed TCP acknowledgement.
            "Paddler's HTTP, a connection a job": through_paddlers_http(fleet.inference, "close"),
            "Paddler's HTTP, kept alive": through_paddlers_http(fleet.inference, "keep-alive"),
            "FleetClassifier": lambda: client.submit(JOB).result().to_json(),
            "gateway": through_the_gateway(front.address),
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
    options = parser.parse_args()
    if options.json:
        print(json.dumps(run(options.paddler, options.clients, options.seconds), indent=2))
    else:
        show(run(options.paddler, options.clients, options.seconds))


if __name__ == "__main__":
    main()
