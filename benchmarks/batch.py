"""`batch`: memory as the input grows, throughput beside `bench`, and live latency beside a run.

    python -m benchmarks.batch memory [--rows 10000 1000000]
    python -m benchmarks.batch throughput [--rows 30] [--rounds 2] [flags for both, such as --model]
    python -m benchmarks.batch live --paddler BINARY [--seconds 12]

Memory is the command's peak over a scorer that answers at once. Throughput alternates the two
commands on the same jobs, and leaves out loading the model for both. Live jobs arrive at random,
each timed from when it was due, at a real balancer whose workers take a fixed time.
"""

import argparse
import csv
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.fleet_rig import Fleet
from benchmarks.harness import emit
from nimble_worker import FleetClassifier
from nimble_worker.bench.loads import Loads
from nimble_worker.bench.workload import TextWorkload
from nimble_worker.core.question_sets import load_questions

COMMAND = (sys.executable, "-m", "nimble_worker")
WORKERS, SLOTS, DELAY = 2, 4, 0.1


def write_input(path, texts):
    rows = ({"id": f"{number:07}", "text": text} for number, text in enumerate(texts))
    if path.suffix == ".parquet":
        with pq.ParquetWriter(path, pa.schema({"id": pa.string(), "text": pa.string()})) as writer:
            # One row group of 2**20, as pandas and pyarrow write them.
            while group := list(islice(rows, 2**20)):
                writer.write_table(pa.Table.from_pylist(group))
        return path
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["id", "text"])
            writer.writeheader()
            writer.writerows(rows)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def short_texts(count):
    return (f"Order {number} was charged twice; please refund one payment." for number in range(count))


def run(*arguments):
    done = subprocess.run(list(map(str, arguments)), capture_output=True, text=True)
    if done.returncode:
        raise ChildProcessError(done.stderr)
    return done


def rate_in(summary, rows):
    assert f"{rows:,} rows answered\n" in summary, summary
    return float(re.search(r"([\d,.]+) rows a second", summary)[1].replace(",", ""))


def memory(folder, options, _):
    def measure(ending, rows):
        source = write_input(folder / f"{rows}.{ending}", short_texts(rows))
        trivial = sys.executable, "-m", "benchmarks.batch_trivial"
        done = run(*trivial, "batch", source, "-q", "sentiment", "-o", folder / f"{rows}-out.{ending}")
        return int(done.stdout) / 1e6, rate_in(done.stderr, rows)

    def compare(ending):
        (small, _), (large, rate) = (measure(ending, rows) for rows in options.rows)
        emit(format=ending, rows=options.rows, small_mb=small, large_mb=large, ratio=large / small, rate=rate)

    with ThreadPoolExecutor() as pool:
        list(pool.map(compare, ("csv", "jsonl", "parquet")))


def throughput(folder, options, flags):
    workload = TextWorkload(load_questions("triage"), 50)
    source = write_input(folder / "in.csv", (workload.job(number).state for number in range(options.rows)))
    ours, benched = [], []
    for _ in range(options.rounds):
        done = run(*COMMAND, "batch", source, "-q", "triage", "-o", folder / "out.csv", "--overwrite", *flags)
        ours.append(rate_in(done.stderr, options.rows))
        done = run(*COMMAND, "bench", "--json", "--seconds", 0.01, "--jobs", options.rows, *flags)
        benched.append(json.loads(done.stdout)["jobs_per_second"])
    emit(
        batch=ours,
        bench=[round(rate, 3) for rate in benched],
        ratio=statistics.mean(ours) / statistics.mean(benched),
    )


def live(folder, options, _):
    source = write_input(folder / "in.csv", short_texts(20_000))
    capacity = WORKERS * SLOTS / DELAY
    with Fleet(options.paddler) as fleet, FleetClassifier(fleet.inference) as client:
        for _ in range(WORKERS):
            fleet.add_worker("--lanes", SLOTS, delay=DELAY, slots=SLOTS)
        fleet.await_serving(WORKERS)
        cases = {
            "alone": None,
            "default": (),
            "--max-in-flight 64": ("--max-in-flight", 64),
            "--management-addr": ("--management-addr", fleet.management),
        }
        for share in (0.25, 0.6):
            for case, flags in cases.items():
                output = folder / f"{share} {case}.jsonl"
                point, rate = _beside(fleet, client, source, output, flags, share * capacity, options.seconds)
                if flags is None:
                    alone = point.latency_ms.p95
                emit(
                    live_load=share,
                    batch=case,
                    live_p50_ms=point.latency_ms.p50,
                    live_p95_ms=point.latency_ms.p95,
                    p95_over_alone=point.latency_ms.p95 / alone,
                    live_failed=point.failed,
                    batch_share_of_capacity=rate / capacity,
                )


def _beside(fleet, client, source, output, flags, live_rate, seconds):
    """The live jobs' latencies, and the run's rows a second meanwhile."""

    def written():
        return output.read_bytes().count(b"\n") if output.exists() else 0

    if flags is not None:
        arguments = "batch", source, "-q", "sentiment", "-o", output, "--balancer", fleet.inference
        process = fleet.start("batch", *COMMAND, *arguments, *flags)
        fleet.until(lambda: written() >= 30, "the run is under way")
    before, started = written(), time.perf_counter()
    loads = Loads(seconds, 1, lambda *_: None)
    point = loads.at_rate(lambda number: lambda: client.classify(f"Live {number}", "sentiment"), live_rate)
    rate = (written() - before) / (time.perf_counter() - started)
    if flags is not None:
        assert process.poll() is None, process.log_path.read_text()
        process.end()
        fleet.until(
            lambda: not any(agent["slots_processing"] for agent in fleet.agents()), "the fleet is idle"
        )
    return point, rate


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    parts = {
        part: commands.add_parser(part.__name__, allow_abbrev=False) for part in (memory, throughput, live)
    }
    for part, command in parts.items():
        command.set_defaults(part=part)
    parts[memory].add_argument("--rows", type=int, nargs=2, default=[10_000, 1_000_000])
    parts[throughput].add_argument("--rows", type=int, default=30)
    parts[throughput].add_argument("--rounds", type=int, default=2)
    parts[live].add_argument("--paddler", required=True, help="a balancer's binary")
    parts[live].add_argument("--seconds", type=float, default=12)
    options, flags = parser.parse_known_args()
    if flags and options.part is not throughput:
        parser.error(f"unknown flags: {' '.join(flags)}")
    with tempfile.TemporaryDirectory() as folder:
        options.part(Path(folder), options, flags)


if __name__ == "__main__":
    main()
