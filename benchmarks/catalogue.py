"""A catalogue on real models: the memory of twenty trained tasks, and a fast task beside a slow one.

    python -m benchmarks.catalogue memory|neighbours [--paddler BINARY]

`memory` is `serve`'s resident memory once each task has answered. Each task is trained on other rows.
`neighbours` sends a trained task's jobs at random: alone, and then while more clients than a queue holds
keep a slow task on the default model busy. With `--paddler` they go through a gateway to one worker.
Each answer must equal the one that its job gets alone.
"""

import argparse
import csv
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter

from benchmarks.fleet_rig import Fleet
from benchmarks.harness import emit
from benchmarks.http_load import (
    LABELLED,
    TEXT,
    Ask,
    Clients,
    at_random,
    command,
    milliseconds,
    serving,
    train,
)


def memory(folder, options):
    with LABELLED.open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    names = [f"task-{number}" for number in range(options.tasks)]
    for number, name in enumerate(names):
        with (labelled := folder / f"{name}.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([header, *rows[:number], *rows[number + 1 :]])
        train(folder / "tasks" / name, options.encoder, labelled)
    for model, asked in ((folder / "tasks" / names[0], names[:1]), (folder / "tasks", names)):
        with serving("--model", model) as (url, process):
            # As many jobs in both cases.
            for name in (asked * options.tasks)[: options.tasks]:
                Ask.of(url, {"model": name, "state": TEXT})
            emit(encoder=options.encoder, tasks=len(asked), resident_mib=process.memory_info().rss / 2**20)


@contextmanager
def served(catalogue, paddler):
    if not paddler:
        with serving("--model", catalogue) as (url, _):
            yield url
        return
    with Fleet(paddler) as fleet:
        agent = "-m", "nimble_worker", "agent", "--management-addr", fleet.management, "--model", catalogue
        fleet.start("worker", sys.executable, *agent)
        fleet.await_serving(1)
        yield fleet.add_gateway().url


def neighbours(folder, options):
    train(folder / "fast", options.encoder)
    command("pack", "--questions", "triage", "--output", folder / "slow")
    with served(folder, options.paddler) as url:
        fast = Ask.of(url, {"model": "fast", "state": TEXT})
        started = perf_counter()
        slow = Ask.of(url, {"model": "slow", "state": " ".join([TEXT] * options.repeats)})
        emit(slow_job_alone_seconds=perf_counter() - started)
        outcomes = [beside(url, fast, slow, clients, options) for clients in (0, options.slow_clients)]
    if any(set(each) != {"answered"} for each in outcomes):
        sys.exit("a job of the fast task was not answered as it is alone")


def beside(url, fast, slow, slow_clients, options):
    replies, slow_outcomes = [], Counter()
    with Clients(url) as clients:
        for _ in range(slow_clients):
            clients.send(slow)
        for reply in at_random(clients, fast, options.rate, options.seconds):
            if reply.ask is fast:
                replies.append(reply)
                continue
            slow_outcomes[reply.outcome] += 1
            if reply.outcome == "answered":
                clients.send(slow)
        # Or the slowest would be left out.
        while any(ask is fast for ask, *_ in clients.open.values()):
            replies += [reply for reply in clients.replies(1) if reply.ask is fast]
    outcomes = Counter(reply.outcome for reply in replies)
    emit(slow_clients=slow_clients, fast=outcomes, **milliseconds(replies, 50, 95, 99), slow=slow_outcomes)
    return outcomes


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=["memory", "neighbours"])
    parser.add_argument("--encoder", default="minilm", help="of the trained tasks")
    parser.add_argument("--tasks", type=int, default=20)
    parser.add_argument("--seconds", type=float, default=30, help="alone, and again beside the slow task")
    parser.add_argument("--rate", type=float, default=20, help="fast jobs a second")
    parser.add_argument("--slow-clients", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=48, help="of one sentence, in the slow job's text")
    parser.add_argument("--paddler", metavar="BINARY")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        {"memory": memory, "neighbours": neighbours}[options.part](Path(folder), options)


if __name__ == "__main__":
    main()
