"""The `nimble-worker` command over the fake pipeline, whose held jobs never end.

The model /stuck never loads. Timers are shortened through the variable TIMING, a JSON object.
"""

import json
import os
import threading
from functools import partial

from nimble_worker.agent import timing
from nimble_worker.cli import agent, main
from nimble_worker.worker.pipelines import Pipelines
from tests.rigs.fakes import FakePipeline


def load(settings, pool, choice, report):
    never = threading.Event()
    if choice.name == "/stuck":
        never.wait()
    return Pipelines.of(FakePipeline(choice.name, never))


if __name__ == "__main__":
    agent._load = load
    timing.Timing = partial(timing.Timing, **json.loads(os.environ["TIMING"]))
    main.main()
