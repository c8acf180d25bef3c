"""Serves folders over loopback the way Hugging Face serves repositories, by plain HTTP or by Xet."""

import hashlib
import json
import struct
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

XET_CHUNK = 2**16


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        if self.server.refusal:
            self._reply(*self.server.refusal)
        elif self.path.startswith("/xet/"):
            self._xet(*self.path.split("/")[2:])
        else:
            self._resolve()

    def _resolve(self):
        hub = self.server
        repository, _, rest = self.path.lstrip("/").partition("/resolve/")
        name = rest.partition("/")[2]
        hub.requests.append((self.command, name))
        folder = hub.repositories.get(repository)
        headers = {"X-Repo-Commit": hub.commit}
        if folder is None or not (folder / name).is_file():
            code = {"X-Error-Code": "EntryNotFound" if folder else "RepoNotFound"}
            self._reply(404, {} if hub.is_mirror else headers | code)
            return
        body = (folder / name).read_bytes()
        headers["ETag"] = digest = hashlib.sha256(body).hexdigest()
        if hub.uses_xet:
            hub.xet_files[digest] = name, body
            headers |= {"X-Xet-Hash": digest, "X-Xet-Refresh-Route": f"{hub.url}/xet/token"}
        self._reply(200, headers, body, name)

    def _xet(self, *route):
        """Each file is one block of uncompressed chunks, under the file's own hash."""
        hub = self.server
        if route == ("token",):
            access = {"X-Xet-Access-Token": "xet", "X-Xet-Token-Expiration": int(time.time()) + 3600}
            self._reply(200, {"X-Xet-Cas-Url": f"{hub.url}/xet", **access})
            return
        name, body = hub.xet_files[digest := route[-1]]
        chunks = [body[at : at + XET_CHUNK] for at in range(0, len(body), XET_CHUNK)]
        block = b"".join(struct.pack("<II", len(chunk) << 8, len(chunk) << 8) + chunk for chunk in chunks)
        if route[0] == "block":
            hub.requests.append(("XET", name))
            self._reply(206, {}, block, name)
        elif route[0] != "v1":
            self._reply(404, {})
        elif not self.headers.get("Range", "bytes=0-").startswith("bytes=0-"):
            self._reply(416, {})
        else:
            span = {"range": {"start": 0, "end": len(chunks)}}
            place = {"url": f"{hub.url}/xet/block/{digest}", "url_range": {"start": 0, "end": len(block) - 1}}
            plan = {
                "offset_into_first_range": 0,
                "terms": [{"hash": digest, "unpacked_length": len(body), **span}],
                "fetch_info": {digest: [span | place]},
            }
            self._reply(200, {}, json.dumps(plan).encode())

    def _reply(self, status, headers, body=b"", name=""):
        hub = self.server
        self.send_response(status)
        for header, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(header, str(value))
        self.end_headers()
        if self.command == "HEAD":
            return
        if name == hub.stall_on:
            self.wfile.write(body[: len(body) // 2])
            hub.stalled.set()
            hub.finished.wait()
        elif name in hub.slow:
            self._trickle(body)
        else:
            self.wfile.write(body)

    def _trickle(self, body):
        try:
            for at in range(0, len(body), XET_CHUNK):
                self.wfile.write(body[at : at + XET_CHUNK])
                time.sleep(0.02)
        except ConnectionError:
            self.server.hung_up.set()

    def log_message(self, *_):
        pass


@contextmanager
def serving(repositories):
    """`refusal` is a status and headers that answer every request; `slow` names files sent at 3 MB/s."""
    hub = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    hub.repositories, hub.requests, hub.commit, hub.stall_on = repositories, [], "a" * 40, None
    hub.refusal, hub.slow, hub.uses_xet, hub.xet_files = None, (), False, {}
    hub.is_mirror = False
    hub.stalled, hub.finished, hub.hung_up = threading.Event(), threading.Event(), threading.Event()
    hub.url = f"http://127.0.0.1:{hub.server_port}"
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield hub
    finally:
        hub.finished.set()
        hub.shutdown()
        hub.server_close()
