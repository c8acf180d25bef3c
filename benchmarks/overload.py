"""`serve` at ten times its capacity: goodput, how fast the excess is refused, and memory.

    python -m benchmarks.overload [--trained ENCODER] [--seconds 60] [flags for serve, such as --model]

Capacity is what clients get that never leave the device idle; it is measured before and after.
In between, jobs arrive at random whatever becomes of the others, and each client gives up after
ten seconds, as TypeSafe's SDK does. Goodput counts answers that arrived in time and equal the
solo answer. The load has one core of this machine, and the server the others. Linux only.
"""

import argparse
import gc
import json
import os
import statistics
import sys
import tempfile
from collections import Counter
from pathlib import Path
from time import perf_counter

from benchmarks.http_load import TEXT, Ask, Clients, at_random, milliseconds, serving, train

QUESTIONS = {
    "team": {"type": "choice", "instructions": "What is this about?", "criteria": ["billing", "shipping"]}
}


def cpu_seconds(process):
    return sum(process.cpu_times()[:2])


def capacity(url, process, ask, options):
    """Answers a second, and the server's CPU seconds for each."""
    started, cpu, answered = perf_counter(), cpu_seconds(process), 0
    with Clients(url, keeps_connections=not options.new_connections) as clients:
        for _ in range(options.clients or (64 if options.trained else 4)):
            clients.send(ask)
        while clients.open:
            for reply in [*clients.replies(1)]:
                if reply.outcome != "answered":
                    sys.exit("a job failed below capacity; use fewer --clients")
                answered += 1
                if reply.ended < started + options.seconds / 3:
                    clients.send(ask)
    return answered / (perf_counter() - started), (cpu_seconds(process) - cpu) / answered


def overload(url, process, ask, rate, options):
    """The first two spans of patience are not counted: a queue collapses only once clients give up."""
    start, counted, memory, failed = perf_counter() + 2 * options.patience, [], [], 0
    with Clients(url, options.patience, keeps_connections=not options.new_connections) as clients:
        for reply in at_random(clients, ask, rate, 2 * options.patience + options.seconds):
            failed += reply.outcome == "failed"
            if reply.ended >= start + len(memory):
                if not memory:
                    cpu = cpu_seconds(process)
                memory.append(process.memory_info().rss / 2**20)
            if reply.ended >= start:
                counted.append(reply)
        cpu = cpu_seconds(process) - cpu
    outcomes = Counter(reply.outcome for reply in counted)
    return {
        "offered_per_second": len(counted) / options.seconds,
        "goodput_per_second": outcomes["answered"] / options.seconds,
        "cpu_ms_per_answer_overloaded": 1000 * cpu / max(1, outcomes["answered"]),
        **{outcome: outcomes[outcome] for outcome in ("answered", "refused", "gave_up")},
        "failed": failed,
        **{
            f"{outcome}_{name}": time
            for outcome in ("refused", "answered")
            for name, time in milliseconds([r for r in counted if r.outcome == outcome], 50, 99).items()
        },
        "memory_first_mib": memory[0],
        "memory_peak_mib": max(memory),
        "memory_last_mib": memory[-1],
    }


def measure(url, process, options):
    ask = Ask.of(url, {"state": TEXT} if options.trained else {"state": TEXT, "questions": QUESTIONS})
    before, cpu_before = capacity(url, process, ask, options)
    idle_memory = process.memory_info().rss / 2**20
    figures = overload(url, process, ask, options.factor * before, options)
    while process.cpu_percent(1) > 5:
        pass
    after, cpu_after = capacity(url, process, ask, options)
    return {
        "capacity_before_per_second": before,
        "capacity_after_per_second": after,
        "goodput_share": figures["goodput_per_second"] / statistics.mean((before, after)),
        "cpu_ms_per_answer": 1000 * statistics.mean((cpu_before, cpu_after)),
        **figures,
        "memory_before_mib": idle_memory,
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--trained", metavar="ENCODER", help="serve a task trained on it, such as minilm")
    parser.add_argument("--seconds", type=float, default=60, help="of overload that are counted")
    parser.add_argument("--factor", type=float, default=10, help="offered load over capacity")
    parser.add_argument("--patience", type=float, default=10, help="seconds until a client gives up")
    parser.add_argument("--clients", type=int, help="that measure capacity; 4, or 64 for a trained task")
    parser.add_argument("--new-connections", action="store_true", help="one for each request")
    options, flags = parser.parse_known_args()
    *cores, own_core = sorted(os.sched_getaffinity(0))
    # A collection among a million replies would pause the load.
    gc.disable()
    with tempfile.TemporaryDirectory() as folder:
        if options.trained:
            train(task := Path(folder, "task"), options.trained)
            flags += "--model", task
        with serving(*flags, cores=cores) as (url, process):
            os.sched_setaffinity(0, [own_core])
            figures = measure(url, process, options)
    print(json.dumps({key: value and round(value, 3) for key, value in figures.items()}, indent=2))
    if figures["offered_per_second"] < 0.9 * options.factor * figures["capacity_before_per_second"]:
        sys.exit("this machine could not offer that load")
    if figures["failed"] or figures["goodput_share"] < 0.95 or figures["gave_up"] > figures["refused"]:
        sys.exit("a job failed, goodput fell below 95% of capacity, or most of the excess was kept waiting")


if __name__ == "__main__":
    main()
