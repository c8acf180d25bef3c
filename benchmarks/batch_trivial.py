"""`nimble-worker` over a scorer that answers at once. Prints the process's peak memory as it ends.

Usage: python -m benchmarks.batch_trivial batch INPUT [batch's flags]
"""

import atexit
from contextlib import nullcontext

from benchmarks.fleet_rig_worker import fingerprint_of, result_of
from nimble_worker.batch import scoring
from nimble_worker.bench.report import peak_memory
from nimble_worker.cli.main import main
from nimble_worker.core.scorer import Health, ModelInfo


class TrivialScorer:
    capacity = 2
    _result = None

    async def score(self, job):
        self._result = self._result or result_of(job, "trivial")
        # A copy for each job, so that a run which kept its results would show it.
        return self._result.model_copy()

    async def health(self):
        return Health([ModelInfo("trivial", fingerprint_of("trivial"))])


if __name__ == "__main__":
    scoring.open_scorer = lambda *_, **__: nullcontext(TrivialScorer())
    atexit.register(lambda: print(peak_memory()))
    main()
