"""The `nimble-worker` command over a real encoder, whose run never ends if it holds a text marked "hang".

Each such run adds a line to the file `hangs`.
"""

import threading
from functools import partial
from pathlib import Path

from nimble_worker.cli.main import main
from nimble_worker.engine.session import Session
from nimble_worker.worker import loaded_model
from nimble_worker.worker.pipeline import Pipeline
from nimble_worker.worker.watchdog import Watchdog

if __name__ == "__main__":
    prepare, run, marked = Pipeline._prepare, Session.run, []

    def marking(pipeline, job):
        plan, finish = prepare(pipeline, job)
        if job.state == "hang":
            marked.extend(plan.trees)
        return plan, finish

    def hanging(session, feed, interrupt):
        if any(tree is each for tree in interrupt.running for each in marked):
            with Path("hangs").open("a") as hangs:
                print(len(interrupt.running), file=hangs)
            threading.Event().wait()
        return run(session, feed, interrupt)

    Pipeline._prepare, Session.run, Watchdog.deadline = marking, hanging, lambda *_: 2
    loaded_model.WatchdogTiming = partial(loaded_model.WatchdogTiming, tick=0.02, hung_after=1)
    main()
