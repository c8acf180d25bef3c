"""The `nimble-worker` command over a model that goes wrong, under a watchdog with short timers.

A state that starts with "hold" never ends. After one that starts with "drift", every answer is another.
"""

import threading
from functools import partial

from nimble_worker.cli.main import main
from nimble_worker.core.result import NoulAnswer
from nimble_worker.worker import loaded_model, pipeline, pipelines
from tests.rigs.fakes import FakePipeline


class FailingPipeline(FakePipeline):
    def __init__(self, *_, **__):
        super().__init__("failing", threading.Event())

    def _score(self, job):
        result = super()._score(job)
        if any(state.startswith("drift") for state in self.started):
            return result.model_copy(update={"answers": dict.fromkeys(result.answers, NoulAnswer(noul=0.5))})
        return result


if __name__ == "__main__":
    pipeline.Pipeline = FailingPipeline
    pipelines.open_pipelines = lambda *_, **__: pipelines.Pipelines.of(FailingPipeline())
    loaded_model.WatchdogTiming = partial(
        loaded_model.WatchdogTiming, tick=0.02, hung_after=1, canary_interval=0.05
    )
    main()
