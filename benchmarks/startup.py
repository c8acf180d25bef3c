"""How soon `serve` is ready and what memory it takes, as JSON lines: `python -m benchmarks.startup`.

Readiness is the median of five starts from a warm cache, until /ready says so. The peak is that of a
server that has answered 20 `triage` jobs. `bounds` gives the largest job's working memory.
"""

import argparse
import socket
import statistics
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from benchmarks.harness import SMOL, emit, in_own_process
from nimble_worker.bench.workload import TextWorkload
from nimble_worker.checkpoints.files import ignore_progress
from nimble_worker.core.question_sets import load_questions
from nimble_worker.core.settings import model_settings
from nimble_worker.engine.cpu import cpu_model
from nimble_worker.engine.devices import choose_device
from nimble_worker.engine.lanes import Engine
from nimble_worker.store.resolve import open_model

COMMAND = [sys.executable, "-m", "nimble_worker"]
STARTS, JOBS = 5, 20


def peak_bytes(pid="self"):
    """Linux's own high-water mark, which unlike getrusage's starts anew in a new program."""
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(fields["VmHWM"].split()[0]) * 1024


@contextmanager
def served(flags):
    """A client, the server's process id, and the seconds from starting it until /ready says so."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=300) as client:
        started = time.perf_counter()
        with subprocess.Popen(
            [*COMMAND, "serve", "--addr", address, *flags], stderr=subprocess.DEVNULL
        ) as server:
            try:
                while server.poll() is None:
                    with suppress(httpx.TransportError):
                        if client.get("/ready").is_success:
                            break
                    time.sleep(0.05)
                else:
                    raise ChildProcessError(f"serve exited with {server.returncode}")
                yield client, server.pid, time.perf_counter() - started
            finally:
                server.terminate()


def serving():
    workload = TextWorkload(load_questions("triage"), words=50)
    for flags in ([], ["--precision", "fp32"], ["--lanes", "2"]):
        subprocess.run([*COMMAND, "pull", *flags], check=True, capture_output=True)
        taken = []
        for start in range(STARTS):
            with served(flags) as (client, pid, seconds):
                taken.append(seconds)
                for number in range(JOBS if start == 0 else 0):
                    client.post("/v1/systemone", json=workload.job(number).to_document()).raise_for_status()
                if start == 0:
                    peak = peak_bytes(pid)
        emit(part="serving", flags=flags, ready_seconds=statistics.median(taken), peak_mb=peak / 1e6)


def bounds():
    """A start skips the largest job where its bound is free, so no job may take more than that."""
    models = [("flan-t5-base", "w8a8"), ("flan-t5-base", "fp32"), (SMOL, "w8a8"), (SMOL, "fp16")]
    for model, precision in models:
        bound, used = in_own_process(largest_job, model, precision)
        emit(part="bounds", model=model, precision=precision, bound_mb=bound / 1e6, used_mb=used / 1e6)


def largest_job(model, precision):
    device = choose_device("cpu")
    spec = open_model(model_settings(model=model, precision=precision), "cpu", ignore_progress).spec
    with closing(Engine(spec, device)) as engine:
        engine.warm_up()
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak of the load
        loaded = psutil.Process().memory_info().rss
        engine.run_largest()
        return spec.working_bytes(device), peak_bytes() - loaded


if __name__ == "__main__":
    parts = {part.__name__: part for part in (serving, bounds)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    names = parser.parse_args().parts
    emit(cpu=cpu_model())
    for name in names or parts:
        parts[name]()
