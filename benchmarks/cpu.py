"""nimble-worker beside transformers and llama.cpp on this CPU, as JSON lines: `make bench-cpu`."""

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
from nimble_worker.decisions.job import job_from
from nimble_worker.decisions.question_sets import load_questions
from nimble_worker.engine.cpu import cpu_model, usable_cores
from nimble_worker.layouts.plan import Plan, Tree

OURS, REFERENCE = "nimble-worker fp32", "transformers fp32"


class SeparateRows:
    """Our own engine with nothing shared between the questions."""

    def __init__(self, ours):
        self._ours = ours

    def score(self, plan):
        (tree,) = plan.trees
        seconds, readings = self._ours.score(Plan(tuple(Tree(tree.prefix, (b,)) for b in tree.branches)))
        return seconds, [[row for (row,) in readings]]

    def close(self):
        pass


def decoder(options):
    ours, folder = Ours(SMOL), checkpoint_folder(SMOL)
    workload = TextWorkload(load_questions("triage") + load_questions("sentiment"), words=50)
    plans = [ours.layout.plan(workload.job(number)) for number in range(options.jobs + 1)]
    codes = list(ours.layout.code_ids)
    contestants = {
        OURS: ours,
        "nimble-worker int8": Ours(SMOL, precision="int8"),
        "nimble-worker fp32, a row per question": SeparateRows(ours),
        "floor": Products(ours),
        REFERENCE: Peer(options.python, "with_transformers.py", folder, codes=codes),
    }
    for build, server in (named.split("=", 1) for named in options.llama_server):
        for kind in ("F32", "Q8_0"):
            contestants[f"llama.cpp {kind}, {build}"] = Peer(
                options.python, "with_llama_cpp.py", folder, codes=codes[:2], type=kind, server=server
            )
    # llama.cpp gives log-probabilities, so all are compared on B's logit less A's.
    report("SmolLM2-360M, five questions", contestants, plans, lambda row: [row[1] - row[0]])


def default_model(options, name):
    ours, folder = Ours("flan-t5-base"), checkpoint_folder("flan-t5-base")
    count = options.jobs * (4 if name == "intent8" else 1) + 1
    plans = [ours.layout.plan(job_from(row)) for row in labelled_jobs(options.data, name)[:count]]
    contestants = {
        OURS: ours,
        "nimble-worker int8": Ours("flan-t5-base", precision="int8"),
        "floor": Products(ours),
        REFERENCE: Peer(options.python, "with_transformers.py", folder),
        f"{REFERENCE}, cross-attention shared by hand": Peer(
            options.python, "with_transformers.py", folder, share_cross_attention=True
        ),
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
            largest_logit_gap=None if name == "floor" else largest_gap(values(name), values(REFERENCE)),
            version=getattr(contestant, "version", None),
        )
        contestant.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True, help="of an environment with transformers and gguf")
    parser.add_argument("--llama-server", action="append", default=[], metavar="NAME=PATH")
    parser.add_argument(
        "--data", help="a folder with intent8.jsonl and banking77.jsonl; else they are left out"
    )
    parser.add_argument("--jobs", type=int, default=3)
    parser.add_argument("--only", choices=["decoder", "intent8", "banking77"])
    arguments = parser.parse_args()
    emit(cpu=cpu_model(), threads=usable_cores())
    if arguments.only in (None, "decoder"):
        decoder(arguments)
    for sample in ("intent8", "banking77"):
        if arguments.data and arguments.only in (None, sample):
            default_model(arguments, sample)
