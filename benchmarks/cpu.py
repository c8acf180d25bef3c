"""nimble-worker beside CTranslate2, llama.cpp and transformers, as JSON lines.

    make bench-cpu LLAMA=/path/to/llama-server ARGS='--data SAMPLES' | tee cpu.jsonl
    make plot < cpu.jsonl

Each job goes to every engine in turn, as the same token rows: 60 jobs of each sample for flan-t5-base,
and 20 of five questions and 657 tokens for SmolLM2-360M. Each peer has its best settings:

- CTranslate2 takes the fastest of its two backends, packed matrices, and threads or workers.
- llama.cpp reuses the prefix, which is checked, and takes the fastest of flash attention on or off
  and two batch sizes. Only Q8_0 is run. The manual's figure is for the source in llama-cpp-python
  0.3.38, built with GGML_NATIVE, since conda-forge's build has no AVX2 kernels.
- transformers keeps the prefix in `past_key_values`, also from job to job, and runs the questions as
  one masked sequence. For T5 it runs the encoder once, and the options share its keys and values.

Without VNNI, ONNX Runtime multiplies bytes only about twice as fast as floats, which bounds w8a8's
gain. Our time above the floor is attention, rotating and quantizing inputs, and scaling products.
"""

import argparse

from benchmarks.harness import (
    SMOL,
    Ours,
    Peer,
    Products,
    checkpoint_folder,
    emit,
    labelled_jobs,
    largest_gap,
    race,
)
from nimble_worker.bench.workload import TextWorkload
from nimble_worker.core.job import job_from
from nimble_worker.core.question_sets import load_questions
from nimble_worker.engine.cpu import cpu_model, usable_cores

OURS, FP32, REFERENCE = "nimble-worker w8a8", "nimble-worker fp32", "transformers fp32"
FLOOR, ONE_OPTION = "floor", "CTranslate2 int8, one option only"
SAMPLES = ("intent8", "yesno")

# A peer's best settings differ by the machine and the job, so each is tried on the first few jobs.
TRIAL_JOBS = 3
_PACKED_MKL = {"CT2_USE_MKL": "1", "CT2_USE_EXPERIMENTAL_PACKED_GEMM": "1"}
CTRANSLATE2 = [
    {"environment": environment, "workers": workers}
    for environment in ({"CT2_USE_MKL": "0"}, {"CT2_USE_MKL": "1"}, _PACKED_MKL)
    for workers in sorted({1, usable_cores()})
]
LLAMA_CPP = [
    {"flags": ["--flash-attn", flash, "--ubatch-size", size]}
    for flash in ("on", "off")
    for size in ("128", "512")
]


def at_its_best(candidates, plans, *arguments, **options):
    peers = {number: Peer(*arguments, **options, **settings) for number, settings in enumerate(candidates)}
    medians, _ = race(peers, plans[: 1 + TRIAL_JOBS])
    for number, peer in peers.items():
        emit(trial=peer.version, **candidates[number], ms=medians[number])
        peer.close()
    # Started anew, so that it has no prompt of the trial in a cache.
    return Peer(*arguments, **options, **candidates[min(medians, key=medians.get)])


def decoder(options):
    ours, folder = Ours(SMOL, precision="w8a8"), checkpoint_folder(SMOL)
    workload = TextWorkload(load_questions("triage") + load_questions("sentiment"), words=50)
    plans = [ours.layout.plan(workload.job(number)) for number in range(options.jobs + 1)]
    codes, contestants = list(ours.layout.code_ids), {OURS: ours}
    for build, server in (named.split("=", 1) for named in options.llama_server):
        contestants[f"llama.cpp Q8_0, {build}"] = at_its_best(
            LLAMA_CPP, plans, options.python, "with_llama_cpp.py", folder,
            codes=codes[:2], type="Q8_0", server=server,
        )  # fmt: skip
    contestants |= {
        FP32: Ours(SMOL, precision="fp32"),
        FLOOR: Products(ours),
        REFERENCE: Peer(options.python, "with_transformers.py", folder, codes=codes, share_prefix=True),
    }
    # llama.cpp gives log-probabilities, so all are compared on B's logit less A's.
    report("SmolLM2-360M, five questions", contestants, plans, lambda row: [row[1] - row[0]])


def default_model(options, name):
    ours, folder = Ours("flan-t5-base"), checkpoint_folder("flan-t5-base")
    rows = labelled_jobs(options.data, name)[: 3 * options.jobs + 1]
    plans = [ours.layout.plan(job_from(row)) for row in rows]
    ctranslate2 = (plans, options.python, "with_ctranslate2.py", folder)
    contestants = {
        OURS: ours,
        "CTranslate2 int8": at_its_best(CTRANSLATE2, *ctranslate2),
        # Less than the job asks. No way of sharing its encoder between the options could be faster.
        ONE_OPTION: at_its_best([c for c in CTRANSLATE2 if c["workers"] == 1], *ctranslate2, only=1),
        FP32: Ours("flan-t5-base", precision="fp32"),
        "nimble-worker int8": Ours("flan-t5-base", precision="int8"),
        FLOOR: Products(ours),
        REFERENCE: Peer(options.python, "with_transformers.py", folder, share_cross_attention=True),
    }
    report(f"flan-t5-base, {name}", contestants, plans, lambda row: [sum(row)])


def report(work, contestants, plans, compared):
    medians, readings = race(contestants, plans)

    def values(name):
        return [[[compared(row) for row in tree] for tree in plan] for plan in readings[name]]

    for name, contestant in contestants.items():
        emit(
            work=work,
            tokens=plans[1].token_count,
            jobs=len(plans) - 1,
            runner=name,
            ms=medians[name],
            over_ours=medians[name] / medians[OURS],
            largest_logit_gap=None
            if name in (FLOOR, ONE_OPTION)
            else largest_gap(values(name), values(REFERENCE)),
            version=getattr(contestant, "version", None),
        )
        contestant.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True, help="of an environment with the peers")
    parser.add_argument("--llama-server", action="append", default=[], metavar="NAME=PATH")
    parser.add_argument("--data", help="a folder with intent8.jsonl and yesno.jsonl; else they are left out")
    parser.add_argument(
        "--jobs", type=int, default=20, help="timed, and three times as many of the short ones"
    )
    parser.add_argument("--only", choices=["decoder", *SAMPLES])
    arguments = parser.parse_args()
    emit(cpu=cpu_model(), threads=usable_cores())
    if arguments.only in (None, "decoder"):
        decoder(arguments)
    for sample in SAMPLES:
        if arguments.data and arguments.only in (None, sample):
            default_model(arguments, sample)
