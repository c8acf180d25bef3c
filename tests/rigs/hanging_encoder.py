"""The `nimble-worker` command over a real encoder, whose run never ends if it holds a text marked "hang".

Each such run adds a line to the file `hangs`.
"""

import threading
from functools import partial
from pathlib import Path

from nimble_worker.cli.main import main
from nimble_worker.engine.session import Session
from nimble_worker.prompts.windows import TextReader
from nimble_worker.worker import loaded_model, supervisor
from nimble_worker.worker.watchdog import Watchdog, WatchdogTiming

if __name__ == "__main__":
    plan_for, run, marked = TextReader.plan, Session.run, []

    def marking(reader, job, *limit):
        plan = plan_for(reader, job, *limit)
        if job.state == "hang":
            marked.extend(plan.trees)
        return plan

    def hanging(session, feed, interrupt):
        if any(tree is each for tree in interrupt.running for each in marked):
            with Path("hangs").open("a") as hangs:
                print(len(interrupt.running), file=hangs)
            threading.Event().wait()
        return run(session, feed, interrupt)

    TextReader.plan, Session.run, Watchdog.deadline = marking, hanging, lambda *_: 2
    loaded_model.WatchdogTiming = supervisor.WatchdogTiming = partial(WatchdogTiming, tick=0.02, hung_after=1)
    main()
