"""The `nimble-worker` command over the fake scorer, whose held jobs never end.

The model /stuck never loads. Timers are shortened through the variable TIMING, a JSON object.
"""

import json
import os
import threading
from functools import partial

from nimble_worker.cli import agent, main
from nimble_worker.core import timing
from tests.rigs.fakes import FakeScorer


def load(settings, choice, report):
    never = threading.Event()
    if choice.name == "/stuck":
        never.wait()
    return FakeScorer(choice.name, never)


if __name__ == "__main__":
    agent._load = load
    timing.Timing = partial(timing.Timing, **json.loads(os.environ["TIMING"]))
    main.main()
