"""A loopback websocket for the running agent, whose other end is the stand-in."""

import queue
import threading
from contextlib import suppress

from websockets.sync.server import serve

from tests.rigs.fakes import PATIENCE, eventually, job_text
from tests.rigs.stand_in import StandIn


class Peer(StandIn):
    """One connection. Frames are read on the test's thread, so a bad one fails the test."""

    def __init__(self, socket, release):
        super().__init__(release)
        self.socket, self.send = socket, socket.send
        self.slots_shown = []

    def accept(self, frame):
        super().accept(frame)
        if self.slots_shown[-1:] != [self.status["slots_total"]]:
            self.slots_shown.append(self.status["slots_total"])

    def until(self, condition):
        def read_on():
            with suppress(TimeoutError):
                while not condition():
                    self.accept(self.socket.recv(0))
            return condition()

        return eventually(read_on)

    def reply(self, request_id):
        return self.until(lambda: self.replies.get(request_id))

    def ask(self, request_id, state="hello"):
        self.send(self.prompt(request_id, job_text(state)))
        return self.reply(request_id)

    def metadata(self):
        self.replies.pop("metadata", None)
        self.send(self.request("metadata", "GetModelMetadata"))
        return self.reply("metadata")["ModelMetadata"]["metadata"]

    def until_status(self, **expected):
        self.until(lambda: expected.items() <= self.status.items())
        return self.status

    def until_serving(self):
        self.until(lambda: self.status["slots_total"])
        return self


class Listener:
    def __init__(self, **options):
        self._sockets = queue.Queue()
        self._over = threading.Event()
        self._server = serve(self._hold, "127.0.0.1", 0, max_size=None, max_queue=None, **options)
        self.management = f"127.0.0.1:{self._server.socket.getsockname()[1]}"
        threading.Thread(target=self._server.serve_forever).start()

    def next_socket(self):
        return self._sockets.get(timeout=PATIENCE)

    def greet(self, release="4.1.0", model="None"):
        peer = Peer(self.next_socket(), release)
        peer.send(peer.version())
        peer.until(lambda: peer.status)
        peer.send(peer.set_state(model))
        return peer

    def close(self):
        self._over.set()
        self._server.shutdown()

    def _hold(self, socket):
        self._sockets.put(socket)
        self._over.wait()
