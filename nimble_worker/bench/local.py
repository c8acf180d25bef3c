"""A model on this machine as a benchmark's subject, with its own weights or random ones."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from nimble_worker.bench.loads import Prepare
from nimble_worker.bench.workload import RANDOM_PREFIX, TextWorkload, TokenWorkload
from nimble_worker.checkpoints.files import OnProgress
from nimble_worker.checkpoints.tensors import RandomCheckpoint
from nimble_worker.core.errors import SettingsError
from nimble_worker.core.job import Job
from nimble_worker.core.settings import ModelSettings
from nimble_worker.engine.cpu import usable_cores
from nimble_worker.engine.devices import choose_device
from nimble_worker.engine.floor import Floor
from nimble_worker.engine.lanes import Engine, check_tunings
from nimble_worker.engine.runner import RunnerSpec
from nimble_worker.prompts.plan import Plan, check_length
from nimble_worker.store.build import write_graphs
from nimble_worker.store.cache import cache_root
from nimble_worker.store.own_questions import own_questions
from nimble_worker.store.recipe import recipe_for
from nimble_worker.store.resolve import device_wanted, finished_folder, open_layout, open_model, target_for
from nimble_worker.worker.classifier import Classifier

# As wide as Nimble's head.
_RANDOM_CODES = range(255)


def workload_for(settings: ModelSettings, text: TextWorkload, *, is_default: bool) -> TextWorkload:
    """A model's own questions take the place of the default set."""
    if settings.model is None or not own_questions(settings):
        return text
    canary = open_layout(settings).canary
    return TextWorkload(() if is_default else text.questions, text.words, canary.images if canary else ())


@dataclass(frozen=True)
class Built:
    name: str
    precision: str
    spec: RunnerSpec
    plan: Callable[[int], Plan]


class LocalSubject:
    def __init__(self, settings: ModelSettings, workload: TextWorkload | TokenWorkload) -> None:
        self._settings, self._workload = settings, workload
        self.device = choose_device(device_wanted(settings))
        self.threads = settings.threads or usable_cores()
        check_tunings(settings.tunings, self.device.kind, settings.lanes)

    @contextmanager
    def built(self, on_progress: OnProgress, *, random_weights: bool) -> Iterator[Built]:
        with ExitStack() as scratch:
            built = self._random(scratch, on_progress) if random_weights else self._real(on_progress)
            check_length(built.plan(0).longest_row, built.spec.max_tokens, None, ("--shape",))
            yield built

    @contextmanager
    def loaded(self, built: Built) -> Iterator[tuple[Prepare, float]]:
        """With the seconds that a worker takes to be ready from a warm cache."""
        settings, workload, started = self._settings, self._workload, time.perf_counter()
        if isinstance(workload, TextWorkload):
            with Classifier(**settings.for_classifier()) as classifier:
                classifier.warm_up()
                yield lambda n: partial(_answer, classifier, workload.job(n)), time.perf_counter() - started
            return
        engine = Engine(
            built.spec, self.device, threads=self.threads, lanes=settings.lanes, tunings=settings.tunings
        )
        with closing(engine):
            engine.warm_up()
            yield lambda n: partial(engine.run, built.plan(n)), time.perf_counter() - started

    def floor(self, built: Built) -> Prepare | None:
        """None for a graph that we did not build, whose products are not marked."""
        if built.spec.is_foreign:
            return None
        floor = Floor(built.spec, self.device, self.threads)
        return lambda n: floor.prepare(built.plan(n))

    def _real(self, on_progress: OnProgress) -> Built:
        model, workload = open_model(self._settings, self.device.kind, on_progress), self._workload
        layout = model.layout

        def plan(number: int) -> Plan:
            if isinstance(workload, TextWorkload):
                return layout.plan(workload.job(number))
            return workload.plan(number, *layout.cached_prefixes[:1])

        return Built(model.name, model.precision, model.spec, plan)

    def _random(self, scratch: ExitStack, on_progress: OnProgress) -> Built:
        if finished_folder(self._settings) or not isinstance(self._workload, TokenWorkload):
            raise SettingsError("--random-weights takes a built-in model or a checkpoint, and a --shape")
        recipe = recipe_for(self._settings, on_progress)
        target = target_for(recipe, self._settings, self.device.kind)
        # Not the system's temporary folder, which is often too small for a large model.
        (root := cache_root(self._settings.cache_dir)).mkdir(parents=True, exist_ok=True)
        folder = Path(scratch.enter_context(tempfile.TemporaryDirectory(prefix="random-", dir=root)))
        spec = recipe.family.runner_spec(folder, recipe.description, [RANDOM_PREFIX])
        graphs = recipe.family.graphs(RandomCheckpoint(), target, _RANDOM_CODES, spec.max_tokens)
        write_graphs(graphs, folder, recipe.name, on_progress)
        plan = partial(self._workload.plan, cached_prefix=RANDOM_PREFIX)
        return Built(f"{recipe.name} (random weights)", target.precision, spec, plan)


def _answer(classifier: Classifier, job: Job) -> str:
    return classifier.submit(job).result().to_json()
