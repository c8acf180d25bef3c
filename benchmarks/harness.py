"""What the benchmarks share: our engine and the peers behind one call, on the same token rows."""

import base64
import json
import multiprocessing
import statistics
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

from nimble_worker.checkpoints.files import ignore_progress
from nimble_worker.checkpoints.sources import require, weight_files
from nimble_worker.core.settings import model_settings
from nimble_worker.engine.cpu import usable_cores
from nimble_worker.engine.devices import choose_device
from nimble_worker.engine.floor import Floor
from nimble_worker.engine.lanes import Engine
from nimble_worker.store.recipe import recipe_for
from nimble_worker.store.resolve import open_model

PEERS = Path(__file__).with_name("peers")
SMOL = "HuggingFaceTB/SmolLM2-360M-Instruct"


class Ours:
    def __init__(self, model, device="cpu", cached_prefixes=None, **options):
        settings = model_settings(model=model, device=device, **options)
        self.device = choose_device(device)
        self.model = open_model(settings, self.device.kind, ignore_progress)
        self.layout = self.model.layout
        spec = (
            replace(self.model.spec, cached_prefixes=cached_prefixes) if cached_prefixes else self.model.spec
        )
        self.engine = Engine(spec, self.device, lanes=settings.lanes, tunings=settings.tunings)

    def score(self, plan):
        started = time.perf_counter()
        readings = self.engine.run(plan)
        return time.perf_counter() - started, readings

    def close(self):
        self.engine.close()


class Products:
    """The floor of one of our models."""

    def __init__(self, ours):
        self._floor = Floor(ours.model.spec, ours.device, usable_cores())

    def score(self, plan):
        multiply = self._floor.prepare(plan)
        started = time.perf_counter()
        multiply()
        return time.perf_counter() - started, None

    def close(self):
        del self._floor


class Peer:
    """A process in its own environment. It times itself, so the pipe costs it nothing."""

    def __init__(self, python, script, folder, **options):
        arguments = [python, PEERS / script, folder, json.dumps({"threads": usable_cores(), **options})]
        self._process = subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.version = self._reply()

    def score(self, plan):
        return self.ask([_for_a_peer(tree) for tree in plan.trees])

    def ask(self, request):
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return self._reply()

    def close(self):
        self._process.communicate()

    def _reply(self):
        if line := self._process.stdout.readline():
            return json.loads(line)
        raise ChildProcessError(f"the peer exited with {self._process.wait()}")


def _for_a_peer(tree):
    tiles = [[tile.pixels.shape, base64.b64encode(tile.pixels.tobytes()).decode()] for tile in tree.tiles]
    return [tree.prefix, tree.branches, *tiles]


def race(contestants, plans, warm_ups=1):
    """Each plan goes to each in turn, so that a slow spell of the machine falls on all alike.

    Returns each contestant's median in milliseconds, and what it read for the timed plans.
    """
    runs = {name: [] for name in contestants}
    for plan in plans:
        for name, contestant in contestants.items():
            runs[name].append(contestant.score(plan))
            if len(contestants) > 1:
                time.sleep(0.05)  # for threads that spin a little after their work
    medians = {name: 1000 * statistics.median(s for s, _ in run[warm_ups:]) for name, run in runs.items()}
    return medians, {name: [readings for _, readings in run[warm_ups:]] for name, run in runs.items()}


def in_own_process(function, *arguments):
    """So that its memory is its own, and all of it is given back."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def rows_of(readings):
    return [row for plan in readings for tree in plan for row in tree]


def largest_gap(found, expected):
    rows = zip(rows_of(found), rows_of(expected), strict=True)
    return max(abs(a - b) for ours, theirs in rows for a, b in zip(ours, theirs, strict=True))


def checkpoint_folder(model):
    source = recipe_for(model_settings(model=model)).files.weights
    weight_files(source)
    require(source, "tokenizer.json")
    return require(source, "config.json").parent


def labelled_jobs(folder, name):
    with (Path(folder) / f"{name}.jsonl").open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def emit(**row):
    rounded = {
        key: float(f"{value:.4g}") if isinstance(value, float) else value for key, value in row.items()
    }
    print(json.dumps(rounded), flush=True)
