"""Serves folders over loopback the way Hugging Face serves repositories."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self._reply(with_body=False)

    def do_GET(self):
        self._reply(with_body=True)

    def _reply(self, with_body):
        hub = self.server
        repository, _, rest = self.path.lstrip("/").partition("/resolve/")
        name = rest.partition("/")[2]
        hub.requests.append((self.command, name))
        folder = hub.repositories.get(repository)
        found = folder is not None and (folder / name).is_file()
        body = (folder / name).read_bytes() if found else b""
        self.send_response(200 if found else 404)
        if not found:
            self.send_header("X-Error-Code", "EntryNotFound" if folder else "RepoNotFound")
        self.send_header("X-Repo-Commit", hub.commit)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if with_body and name == hub.stall_on:
            self.wfile.write(body[: len(body) // 2])
            hub.stalled.set()
            hub.finished.wait()
        elif with_body:
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving(repositories):
    hub = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    hub.repositories, hub.requests, hub.commit, hub.stall_on = repositories, [], "a" * 40, None
    hub.stalled, hub.finished = threading.Event(), threading.Event()
    hub.url = f"http://127.0.0.1:{hub.server_port}"
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield hub
    finally:
        hub.finished.set()
        hub.shutdown()
        hub.server_close()
