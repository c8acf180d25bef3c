"""A trained task beside sentence-transformers, a plain ONNX export and CTranslate2: `make bench-encoders`.

Our times run from a text or a file to the answers, and a command's include its start. A peer's run
from texts in memory to their vectors, once its model is loaded, and for `train` on to one logistic
regression. Each peer takes the best of its tried settings. Give `ARGS='--data banking77-train.csv'`.
The manual's medians are of 169 single texts, and three rounds of a command (on Zen 3, two of `batch`).

Without VNNI, integer products take about two thirds of the encoder's time, which leaves little to gain
on CTranslate2. Our start, and the Python that makes and writes each answer, put `batch` behind it.
With VNNI they take half, and ONNX Runtime's runs alone take about as long as all of CTranslate2's work.

With `--parts fleet`, one agent serves the task through a balancer, and a client keeps every slot full
for five seconds. The manual's figures are with a debug build of Paddler 4.0.0.
"""

import argparse
import asyncio
import csv
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from itertools import cycle
from pathlib import Path

import numpy as np

from benchmarks.fleet_rig import Fleet
from benchmarks.harness import Peer, emit, race
from nimble_worker import AsyncFleetClassifier, Classifier
from nimble_worker.core.job import Job
from nimble_worker.engine.cpu import cpu_model, usable_cores
from nimble_worker.store.cards import find_card

MODEL = "minilm"
_PACKED_MKL = {"CT2_USE_MKL": "1", "CT2_USE_EXPERIMENTAL_PACKED_GEMM": "1"}
CTRANSLATE2 = [
    {"environment": environment, "workers": workers, "batch": batch}
    for environment in ({"CT2_USE_MKL": "0"}, _PACKED_MKL)
    for workers in sorted({1, usable_cores()})
    for batch in (16, 64)
]


class Encoder(Peer):
    def __init__(self, python, engine, **options):
        repository = find_card(MODEL).weights.repository
        super().__init__(python, "with_encoders.py", repository, engine=engine, **options)

    def score(self, texts, labels=None):
        return self.ask([texts, labels])


class Task:
    def __init__(self, classifier):
        self._classifier = classifier

    def score(self, texts):
        started = time.perf_counter()
        for text in texts:
            self._classifier.classify(text)
        return time.perf_counter() - started, None


class OneByOne:
    """Some texts in a row, so that the engine's weights and threads are as warm as under traffic."""

    def __init__(self, peer):
        self._peer = peer

    def score(self, texts):
        return sum(self._peer.score([text])[0] for text in texts), None


def at_its_best(python, engine, candidates, trial):
    seconds = []
    for settings in candidates:
        with closing(Encoder(python, engine, **settings)) as peer:
            seconds.append(min(peer.score(trial)[0] for _ in range(2)))
            emit(trial=peer.version, **settings, seconds=seconds[-1])
    return Encoder(python, engine, **candidates[seconds.index(min(seconds))])


def run_command(*arguments):
    started = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "nimble_worker", *map(str, arguments)], check=True, capture_output=True
    )
    return time.perf_counter() - started


def in_turn(work, rounds, ours, peer, theirs):
    times = [(ours(number), theirs()) for number in range(rounds)]
    own, other = (statistics.median(column) for column in zip(*times, strict=True))
    emit(work=work, rounds=rounds, seconds=own, peer=peer.version, its_seconds=other, over_ours=other / own)


def train(options, scratch, texts, labels):
    def ours(number):
        return run_command("train", options.data, "--model", MODEL, "--output", scratch / f"timed-{number}")

    candidates = [{"batch": batch} for batch in (32, 128)]
    with closing(at_its_best(options.python, "st", candidates, texts[::20])) as peer:
        in_turn("train", options.rounds, ours, peer, lambda: peer.score(texts, labels)[0])


def batch(options, scratch, texts, _):
    def ours(number):
        output = scratch / f"out-{number}.csv"
        return run_command("batch", options.data, "--model", scratch / "task", "--output", output)

    with closing(at_its_best(options.python, "ct2", CTRANSLATE2, texts[::10])) as peer:
        in_turn("batch", options.rounds, ours, peer, lambda: peer.score(texts)[0])


def single(options, scratch, texts, _):
    with Classifier(scratch / "task", device="cpu") as classifier:
        chosen = [text for text in texts[::4] if classifier.classify(text).usage.input_tokens == 15]
        threads = [{"own_threads": count} for count in sorted({1, usable_cores()})]
        peers = [Encoder(options.python, "st"), at_its_best(options.python, "onnx", threads, chosen)]
        ours = classifier._pipeline.embed(Job(chosen[0], ())).result()
        contestants = {"ours": Task(classifier), **{peer.version: OneByOne(peer) for peer in peers}}
        medians, _ = race(contestants, [chosen[at : at + 10] for at in range(0, len(chosen) - 9, 10)] * 3)
    emit(work="one text", runner="ours", ms=medians["ours"] / 10, texts=len(chosen))
    for peer in peers:
        ms, cosine = medians[peer.version], float(np.dot(ours, peer.score(chosen[:1])[1]))
        emit(work="one text", runner=peer.version, ms=ms / 10, over_ours=ms / medians["ours"], cosine=cosine)
        peer.close()


def fleet(options, scratch, texts, _):
    async def measure(address, clients):
        waits, source, ending = [], cycle(texts), time.perf_counter() + 6

        async def loop(client):
            while (started := time.perf_counter()) < ending:
                await client.classify(next(source))
                if started > ending - 5:
                    waits.append(time.perf_counter() - started)

        async with AsyncFleetClassifier(address, max_in_flight=clients) as client:
            await asyncio.gather(*(loop(client) for _ in range(clients)))
        return waits

    for slots in (2, 5, 9, 17, 33, 65):
        with Fleet(options.paddler) as running:
            running.add_worker(delay=None, model=scratch / "task", slots=slots)
            running.await_serving(1)
            waits = asyncio.run(measure(running.inference, slots))
        emit(
            work="fleet", slots=slots, jobs_per_second=len(waits) / 5, p50_ms=1000 * statistics.median(waits)
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (single, batch, train, fleet)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a CSV file of texts and labels")
    parser.add_argument("--python", help="the peers' interpreter")
    parser.add_argument("--paddler", default="paddler", help="the balancer's binary")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--parts", nargs="+", choices=parts, default=["single", "batch", "train"])
    arguments = parser.parse_args()
    with arguments.data.open(encoding="utf-8", newline="") as file:
        columns = [list(column) for column in zip(*[*csv.reader(file)][1:], strict=True)]
    emit(cpu=cpu_model(), cores=usable_cores(), rows=len(columns[0]))
    with tempfile.TemporaryDirectory() as folder:
        run_command("train", arguments.data, "--model", MODEL, "--output", Path(folder, "task"))
        for name in arguments.parts:
            parts[name](arguments, Path(folder), *columns)
