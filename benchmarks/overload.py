"""`serve` at ten times its capacity: goodput, how fast the excess is refused, and memory.

    python -m benchmarks.overload [--seconds 60] [flags for serve, such as --model]

Capacity is what clients get that never leave the device idle; it is measured before and after.
In between, jobs arrive at random whatever becomes of the others, and each client gives up after
ten seconds, as TypeSafe's SDK does. Goodput counts answers that arrived in time and equal the
solo answer. The load comes from this machine, so it takes a little of the server's CPU.
"""

import argparse
import asyncio
import json
import random
import statistics
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from urllib.parse import urlsplit

import httpx
import psutil

JOB = {
    "state": "My card was charged twice for one invoice, and nobody has answered my mail.",
    "questions": {
        "team": {"type": "choice", "instructions": "What is this about?", "criteria": ["billing", "shipping"]}
    },
}
BODY = json.dumps(JOB).encode()
REQUEST = b"POST /v1/systemone HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
REQUEST += b"Content-Length: %d\r\n\r\n%s" % (len(BODY), BODY)


@dataclass(frozen=True)
class Reply:
    outcome: str
    sent: float
    ended: float


@dataclass(frozen=True)
class Target:
    port: int
    solo_answer: bytes
    process: psutil.Process

    async def send(self, patience=None):
        """On a bare socket, as an HTTP library would cost more CPU than the refusal it measures."""
        sent = time.perf_counter()
        try:
            async with asyncio.timeout(patience):
                reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
                try:
                    writer.write(REQUEST)
                    outcome = self._outcome(await reader.read())
                finally:
                    writer.close()
        except TimeoutError:
            outcome = "gave_up"
        except OSError:
            outcome = "failed"
        return Reply(outcome, sent, time.perf_counter())

    def _outcome(self, reply):
        head, _, body = reply.partition(b"\r\n\r\n")
        if head.startswith(b"HTTP/1.1 200") and body == self.solo_answer:
            return "answered"
        return "refused" if head.startswith(b"HTTP/1.1 503") and b"retry-after" in head else "failed"


@contextmanager
def serving(flags):
    command = [sys.executable, "-m", "nimble_worker", "serve", "--addr", "127.0.0.1:0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr:
                sys.stderr.write(line)
                if '"event": "started"' in line:
                    break
            else:
                sys.exit("the server did not start")
            threading.Thread(target=sys.stderr.writelines, args=[process.stderr], daemon=True).start()
            url = json.loads(line)["playground"]
            solo = httpx.post(f"{url}/v1/systemone", content=BODY, timeout=None).raise_for_status()
            yield Target(urlsplit(url).port, solo.content, psutil.Process(process.pid))
        finally:
            process.terminate()
            process.wait()


async def capacity(target, clients, seconds):
    started = time.perf_counter()

    async def keep_asking():
        answered = 0
        while time.perf_counter() < started + seconds:
            if (await target.send()).outcome != "answered":
                raise RuntimeError("a job failed below capacity; use fewer --clients")
            answered += 1
        return answered

    counts = await asyncio.gather(*(keep_asking() for _ in range(clients)))
    return sum(counts) / (time.perf_counter() - started)


async def overload(target, rate, seconds, patience):
    """The first two spans of patience are not counted: a queue collapses only once clients give up."""
    chance, sending, memory = random.Random(0), [], []
    due = time.perf_counter()
    start = due + 2 * patience
    while (due := due + chance.expovariate(rate)) < start + seconds:
        await asyncio.sleep(due - time.perf_counter())
        sending.append(asyncio.create_task(target.send(patience)))
        if due >= start + len(memory):
            memory.append(target.process.memory_info().rss / 2**20)
    replies = await asyncio.gather(*sending)
    counted = [reply for reply in replies if start <= reply.ended < start + seconds]
    outcomes = Counter(reply.outcome for reply in counted)
    return {
        "offered_per_second": sum(start <= reply.sent < start + seconds for reply in replies) / seconds,
        "goodput_per_second": outcomes["answered"] / seconds,
        **{outcome: outcomes[outcome] for outcome in ("answered", "refused", "gave_up")},
        "failed": sum(reply.outcome == "failed" for reply in replies),
        **percentiles("refused", counted),
        **percentiles("answered", counted),
        "memory_first_mib": memory[0],
        "memory_peak_mib": max(memory),
        "memory_last_mib": memory[-1],
    }


def percentiles(outcome, replies):
    times = [1000 * (reply.ended - reply.sent) for reply in replies if reply.outcome == outcome]
    cuts = statistics.quantiles(times, n=100, method="inclusive") if len(times) > 1 else [None] * 99
    return {f"{outcome}_p50_ms": cuts[49], f"{outcome}_p99_ms": cuts[98]}


async def measure(target, options):
    before = await capacity(target, options.clients, options.seconds / 4)
    idle_memory = target.process.memory_info().rss / 2**20
    figures = await overload(target, options.factor * before, options.seconds, options.patience)
    after = await capacity(target, options.clients, options.seconds / 4)
    return {
        "capacity_before_per_second": before,
        "capacity_after_per_second": after,
        "goodput_share": figures["goodput_per_second"] / statistics.mean((before, after)),
        **figures,
        "memory_before_mib": idle_memory,
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--seconds", type=float, default=60, help="of overload that are counted")
    parser.add_argument("--factor", type=float, default=10, help="offered load over capacity")
    parser.add_argument("--patience", type=float, default=10, help="seconds until a client gives up")
    parser.add_argument("--clients", type=int, default=4, help="that measure capacity; at least two a lane")
    options, flags = parser.parse_known_args()
    with serving(flags) as target:
        figures = asyncio.run(measure(target, options))
    print(json.dumps({key: value and round(value, 3) for key, value in figures.items()}, indent=2))
    if figures["failed"] or figures["goodput_share"] < 0.9 or figures["gave_up"] > figures["refused"]:
        sys.exit("a job failed, goodput fell below 90% of capacity, or most of the excess was kept waiting")


if __name__ == "__main__":
    main()
