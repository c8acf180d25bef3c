"""`nimble-worker` over a scorer that answers at once. Prints the process's peak memory as it ends.

Usage: python -m benchmarks.batch_trivial batch INPUT [batch's flags]
"""

import atexit
from concurrent.futures import Future
from contextlib import nullcontext

from benchmarks.fleet_rig_worker import fingerprint_of, result_of
from nimble_worker.batch import scoring
from nimble_worker.bench.report import peak_memory
from nimble_worker.cli.main import main

answered = []


def submit(job):
    if not answered:
        answered.append(result_of(job, "trivial"))
    ticket = Future()
    # A copy for each job, so that a run which kept its results would show it.
    ticket.set_result(answered[0].model_copy())
    return ticket


if __name__ == "__main__":
    scorer = scoring.BulkScorer("trivial", fingerprint_of("trivial"), submit, 2)
    scoring.open_scorer = lambda *_, **__: nullcontext(scorer)
    atexit.register(lambda: print(peak_memory()))
    main()
