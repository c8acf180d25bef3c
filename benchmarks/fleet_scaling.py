"""Throughput from 1 to 32 workers, and where one balancer saturates. Run it with `make bench-fleet`.

Real agents answer after a fixed delay, one job at a time, so n of them should answer n / delay
jobs a second. Then the delay is dropped, to load the balancer as hard as this machine can. The
workers and the client share its cores, so the balancer's limit is also given as jobs a second for
each core that it used itself. The manual's figures are with a release build of the balancer, and
hold for 32 workers and short jobs: Paddler looks at every agent for each job.
"""

import argparse
import asyncio
import json
import time
from collections.abc import Iterator

import psutil

from benchmarks.fleet_rig import Fleet
from benchmarks.fleet_rig_worker import result_of
from benchmarks.gateway import JOB
from nimble_worker import AsyncFleetClassifier
from nimble_worker.core.job import job_from

MODEL, SLOTS = "fixed-delay", 2
# Paddler wakes every queued request whenever a slot frees, so a deep queue costs it more.
QUEUED = 256
_WARM_UP_SECONDS = 1.5


async def measure(fleet: Fleet, delay: float, queued: int, seconds: float) -> dict:
    """Closed loops fill every slot and `queued` places in the queue; each answer is checked."""
    expected, clients = result_of(job_from(JOB), MODEL), SLOTS * len(fleet.workers) + queued
    groups = {"balancer": [fleet.balancer], "workers": fleet.workers, "client": [psutil.Process()]}
    answered, running = 0, True

    async def loop(client: AsyncFleetClassifier) -> None:
        nonlocal answered
        while running:
            if await client.classify(JOB["state"], JOB["questions"]) != expected:
                raise RuntimeError("a worker gave a wrong answer")
            answered += 1

    def reading() -> dict[str, float]:
        cpu = {name: sum(sum(p.cpu_times()[:2]) for p in group) for name, group in groups.items()}
        return {"seconds": time.perf_counter(), "jobs": answered, **cpu}

    async with (
        AsyncFleetClassifier(fleet.inference, max_in_flight=clients) as client,
        asyncio.TaskGroup() as tasks,
    ):
        for _ in range(clients):
            tasks.create_task(loop(client))
        while answered < clients:
            await asyncio.sleep(0.05)
        await asyncio.sleep(_WARM_UP_SECONDS)
        before = reading()
        await asyncio.sleep(seconds)
        spent = {name: value - before[name] for name, value in reading().items()}
        running = False
    rate = spent["jobs"] / spent["seconds"]
    return {
        "workers": len(fleet.workers),
        "delay_ms": 1000 * delay,
        "queued": queued,
        "jobs_per_second": rate,
        "share_of_ideal": rate * delay / len(fleet.workers) if delay else None,
        "cpu_ms_per_job": {name: 1000 * spent[name] / spent["jobs"] for name in groups},
        "balancer_cores": spent["balancer"] / spent["seconds"],
        "balancer_jobs_per_core_second": spent["jobs"] / spent["balancer"] if spent["balancer"] else None,
    }


def run(paddler: str, most: int, delay: float, seconds: float) -> Iterator[dict]:
    counts = sorted({min(2**power, most) for power in range(most.bit_length() + 1)})
    plans = {delay: [(count, 0) for count in counts], 0.0: [(min(4, most), 0), (most, 0), (most, QUEUED)]}
    for delay, steps in plans.items():
        flags = "--max-buffered-requests", 4 * QUEUED, "--buffered-request-timeout", 60_000
        with Fleet(paddler, *flags) as fleet:
            for count, queued in dict.fromkeys(steps):
                while len(fleet.workers) < count:
                    fleet.add_worker(delay=delay, model=MODEL, slots=SLOTS)
                fleet.await_serving(count)
                yield asyncio.run(measure(fleet, delay, queued, seconds))


def show(rows: Iterator[dict]) -> None:
    print(f"Everything on {psutil.cpu_count()} shared cores.\n")
    print(
        "| Workers | Delay ms | Queued | Jobs/s | Of ideal | CPU ms a job: balancer | workers | client "
        "| Balancer's cores | Its jobs/s a core |"
    )
    print("|---" * 10 + "|")
    for row in rows:
        ideal, per_core = row["share_of_ideal"], row["balancer_jobs_per_core_second"]
        cells = [
            *(f"{row[key]:.0f}" for key in ("workers", "delay_ms", "queued")),
            f"{row['jobs_per_second']:.1f}",
            f"{ideal:.0%}" if ideal else "",
            *(f"{spent:.2f}" for spent in row["cpu_ms_per_job"].values()),
            f"{row['balancer_cores']:.2f}",
            f"{per_core:.0f}" if per_core else "",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--paddler", default="paddler", help="the balancer's binary: a release build")
    parser.add_argument("--workers", type=int, default=32, help="the most to start")
    parser.add_argument("--delay", type=float, default=0.1, help="the seconds that a job takes")
    parser.add_argument("--seconds", type=float, default=10, help="for each measurement")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if min(options.workers, options.delay, options.seconds) <= 0:
        parser.error("--workers, --delay and --seconds must be above 0")
    rows = run(options.paddler, options.workers, options.delay, options.seconds)
    if options.json:
        print(json.dumps(list(rows), indent=2))
    else:
        show(rows)


if __name__ == "__main__":
    main()
