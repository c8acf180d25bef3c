"""How time and memory follow the work, as JSON lines: `python -m benchmarks.scaling`."""

import argparse
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks.harness import SMOL, Ours, checkpoint_folder, emit, in_own_process, race
from nimble_worker import Classifier
from nimble_worker.bench.report import peak_memory
from nimble_worker.bench.workload import TextWorkload
from nimble_worker.checkpoints.files import ignore_progress
from nimble_worker.core.answers import answer_job
from nimble_worker.core.calibration import Calibration
from nimble_worker.core.job import parse_job, questions_from
from nimble_worker.core.question_sets import load_questions
from nimble_worker.core.result import Fingerprint, Result, Usage
from nimble_worker.core.settings import model_settings
from nimble_worker.engine.devices import Device
from nimble_worker.engine.packing import pack_paged
from nimble_worker.engine.schedule import limits_for, schedule
from nimble_worker.paddler import incoming, outgoing
from nimble_worker.paddler.dialect import dialect_of
from nimble_worker.store.exports import export_build
from nimble_worker.store.resolve import open_layout
from tests import tiny_models

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def workload(words, questions):
    asked = {f"q{n}": {"type": "noul", "instructions": f"Is order {n} mentioned?"} for n in range(questions)}
    return TextWorkload(questions_from(asked), words)


class Sized:
    """Our engine on one size of job. A race hands it the job's number."""

    def __init__(self, ours, words, questions):
        self._ours, self._workload = ours, workload(words, questions)

    def plan(self, number):
        return self._ours.layout.plan(self._workload.job(number))

    def score(self, number):
        return self._ours.score(self.plan(number))


def eight_questions():
    """Eight questions against one, on a state of about 1,200 tokens."""
    for model in (SMOL, "flan-t5-base"):
        ours = Ours(model, precision="fp32")
        sizes = {count: Sized(ours, 1190, count) for count in (1, 8)}
        ms, _ = race(sizes, range(4))
        tokens = [size.plan(0).token_count for size in sizes.values()]
        emit(
            part="eight questions",
            model=model,
            tokens=tokens,
            one_ms=ms[1],
            eight_ms=ms[8],
            ratio=ms[8] / ms[1],
        )
        ours.close()


def growth():
    """Each size runs in a process of its own, so that its peak memory is its own."""
    for model in (SMALL, "flan-t5-base"):
        usual = None
        for words, questions in ((100, 5), (1000, 5), (100, 50)):
            found = in_own_process(one_size, model, words, questions)
            usual = usual or found
            ratios = {f"{key}_ratio": found[key] / usual[key] for key in found}
            emit(part="growth", model=model, words=words, questions=questions, **found, **ratios)


def one_size(model, words, questions):
    size = Sized(Ours(model, precision="fp32"), words, questions)
    ms, _ = race({"ours": size}, range(4))
    return {"tokens": size.plan(0).token_count, "ms": ms["ours"], "peak_mb": peak_memory() / 1e6}


def outside_the_device(tokenizer):
    """From a balancer's frame to the reply's frames, less the run."""
    layout = open_layout(model_settings(model="nimble"), tokenizer)
    jobs = TextWorkload(load_questions("triage") + load_questions("sentiment"), words=50)
    fingerprint = Fingerprint(**dict.fromkeys(Fingerprint.model_fields, "0" * 16))
    dialect, limits, taken = dialect_of("4.1.0"), limits_for(Device("cuda", ""), frozenset()), []
    read = np.random.default_rng(0).standard_normal((5, 255), np.float32)
    for number in range(1000):
        prompt = {"max_tokens": 1, "raw_prompt": json.dumps(jobs.job(number).to_document())}
        frame = json.dumps({"Request": {"id": str(number), "request": {"ContinueFromRawPrompt": prompt}}})
        started = time.perf_counter()
        request = incoming.read_frame(frame, dialect)
        job = parse_job(request.body.raw_prompt)
        plan = layout.plan(job)
        for run in schedule(plan.trees[0], limits):
            pack_paged(run, limits, range(5), 9)
        answers = answer_job(job, layout.option_logits(job, [read.tolist()]), Calibration())
        result = Result(
            model="nimble",
            answers=answers,
            usage=Usage(input_tokens=plan.token_count),
            fingerprint=fingerprint,
        )
        outgoing.document(dialect, request.id, result.to_json(), plan.token_count)
        taken.append(time.perf_counter() - started)
    emit(part="outside the device", tokens=plan.token_count, ms=1000 * statistics.median(taken))


def soak():
    """5,000 jobs of varied length on the tests' tiny Qwen3.5, whose weights are too small to hide a leak."""
    draw, process, resident = random.Random(0), psutil.Process(), {}
    with (
        tempfile.TemporaryDirectory() as scratch,
        Classifier(tiny_models.write_qwen(Path(scratch) / "tiny"), cache_dir=scratch) as classifier,
    ):
        classifier.warm_up()
        for number in range(1, 5001):
            classifier.submit(workload(draw.randint(1, 150), draw.randint(1, 4)).job(number)).result()
            if number in (100, 500) or number % 1000 == 0:
                resident[number] = round(process.memory_info().rss / 1e6)
    emit(part="soak", resident_mb_after_jobs=resident)


def conversion():
    """The peak memory of a build, the interpreter included, against the weights in 16 bits."""
    for model, bytes_each in ((SMALL, 2), (SMOL, 2), ("flan-t5-base", 4)):
        half_mb = (checkpoint_folder(model) / "model.safetensors").stat().st_size * 2 / bytes_each / 1e6
        peak_mb = in_own_process(one_build, model)
        emit(part="conversion", model=model, weights_mb=half_mb, peak_mb=peak_mb, ratio=peak_mb / half_mb)


def one_build(model):
    with tempfile.TemporaryDirectory() as scratch:
        export_build(model_settings(model=model, precision="fp32"), "cpu", Path(scratch), ignore_progress)
    return peak_memory() / 1e6


if __name__ == "__main__":
    parts = {part.__name__: part for part in (eight_questions, growth, outside_the_device, soak, conversion)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    parser.add_argument("--tokenizer", type=Path, help="Nimble's tokenizer.json, if it cannot be downloaded")
    options = parser.parse_args()
    parts["outside_the_device"] = lambda: outside_the_device(options.tokenizer)
    for name in options.parts or parts:
        parts[name]()
