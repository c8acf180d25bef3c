import threading
import weakref
from queue import Queue

from nimble_worker.aio import in_daemon_thread
from tests.rigs.fakes import PATIENCE


def test_a_thread_lets_go_of_its_work_before_it_gives_the_result():
    go, seen = threading.Event(), Queue()

    class Model:
        def close(self):
            go.wait(PATIENCE)

    model = Model()
    reference, outcome = weakref.ref(model), in_daemon_thread(model.close)
    del model
    outcome.add_done_callback(lambda _: seen.put(reference()))
    go.set()
    assert seen.get(timeout=PATIENCE) is None
