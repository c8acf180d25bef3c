"""A worker process over the fake pipeline, which a state that starts with "poison" kills outright.

A state that starts with "slow" runs for half a second. Usage: mortal_worker MANAGEMENT_ADDR SLOTS
"""

import os
import sys
import time

from tests.rigs import fakes


class MortalPipeline(fakes.FakePipeline):
    def _score(self, job):
        if job.state.startswith("poison"):
            # Long enough for a job sent with it to land beside it.
            time.sleep(0.1)
            os._exit(1)
        if job.state.startswith("slow"):
            time.sleep(0.5)
        return super()._score(job)


if __name__ == "__main__":
    fakes.FakePipeline = MortalPipeline
    fakes.FakeWorker(sys.argv[1], slots=int(sys.argv[2])).ended.result()
