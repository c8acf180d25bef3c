"""Runs containers' own command lines as plain processes.

Only what a container engine would supply is replaced: each address becomes a free port on loopback, and
each mount a scratch folder. A name or port on which no container listens is an error.
"""

import os
import re
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import yaml

from tests.deploy.files import DEPLOY, Container, tool
from tests.rigs.fakes import eventually
from tests.rigs.real_balancer import free_addresses

PATIENCE = 120
_ADDRESS = re.compile(r"\b([a-z][a-z-]*|0\.0\.0\.0|127\.0\.0\.1):(\d{4})\b")
_PROGRAMS = {"nimble-worker": [sys.executable, "-m", "nimble_worker"]}


@dataclass
class Replica:
    container: Container
    ports: dict[int, str]
    log_path: Path
    process: subprocess.Popen | None = None


class Stack:
    def __init__(self, folder, containers):
        self._folder = folder
        self.http = httpx.Client(timeout=PATIENCE, trust_env=False)
        listening = [
            re.findall(r"0\.0\.0\.0:(\d+)", str([each.command, each.environment])) for each in containers
        ]
        free = iter(free_addresses(sum(map(len, listening))))
        self.replicas = [
            Replica(each, {int(port): next(free) for port in ports}, folder / f"{each.names[0]}-{index}.log")
            for index, (each, ports) in enumerate(zip(containers, listening, strict=True))
        ]

    def named(self, name):
        found = [replica for replica in self.replicas if name in replica.container.names]
        assert found, f"no container has the name {name}"
        return found

    def address(self, name, port):
        return self.named(name)[0].ports[port]

    def mount(self, path):
        folder = self._folder / path.lstrip("/")
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def up(self):
        self._configure_prometheus()
        for replica in self.replicas:
            self.start(replica)
        self.await_health()

    def start(self, replica):
        program, *arguments = (self._local(replica, word) for word in replica.container.command)
        environment = {key: self._local(replica, text) for key, text in replica.container.environment.items()}
        if program == "paddler":
            program = os.environ.get("PADDLER_BINARY", program)
        with replica.log_path.open("a") as log:
            replica.process = subprocess.Popen(
                [*(_PROGRAMS.get(program) or [tool(program)]), *arguments],
                env=environment | {"RUST_LOG": "warn"},
                stdout=log,
                stderr=log,
            )

    def await_health(self):
        for replica in self.replicas:
            eventually(lambda replica=replica: self._is_running(replica) and self.passes(replica), PATIENCE)

    def passes(self, replica):
        checks = ([self._local(replica, word) for word in check] for check in replica.container.checks)
        options = {"capture_output": True, "env": {"PATH": os.environ["PATH"]}}
        return all(subprocess.run(check, **options).returncode == 0 for check in checks)

    def stop(self, replica, grace=PATIENCE):
        replica.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            replica.process.wait(grace)
        replica.process.kill()
        return replica.process.wait()

    def close(self):
        self.http.close()
        for replica in self.replicas:
            if replica.process:
                replica.process.kill()
                replica.process.wait()

    def prometheus(self, route, **parameters):
        reply = self.http.get(f"http://{self.address('prometheus', 9090)}/api/v1/{route}", params=parameters)
        assert reply.is_success, reply.text
        return reply.json()["data"]

    def values(self, query):
        """Without NaN, which a panel shows as no data."""
        samples = [series["value"][1] for series in self.prometheus("query", query=query)["result"]]
        return [float(sample) for sample in samples if sample != "NaN"]

    def _is_running(self, replica):
        assert replica.process.poll() is None, replica.log_path.read_text()
        return True

    def _local(self, replica, text):
        def address(match):
            host, port = match[1], int(match[2])
            return replica.ports[port] if host[0].isdigit() else self.address(host, port)

        for mount in replica.container.mounts:
            text = re.sub(rf"(^|=|file://){mount}\b", rf"\g<1>{self.mount(mount)}", text)
        return _ADDRESS.sub(address, text)

    def _configure_prometheus(self):
        """The real files, on a faster clock, with each DNS name resolved as the engine would."""
        files = {path.name: yaml.safe_load(path.read_text()) for path in DEPLOY.glob("prometheus/*.yml")}
        config = files["prometheus.yml"]
        config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        for group in files["records.yml"]["groups"]:
            group.pop("interval", None)
        (server,) = self.named("prometheus")
        for job in config["scrape_configs"]:
            targets = [
                self._local(server, one) for s in job.get("static_configs", []) for one in s["targets"]
            ]
            for search in job.pop("dns_sd_configs", []):
                replicas = [replica for name in search["names"] for replica in self.named(name)]
                targets += [replica.ports[search["port"]] for replica in replicas]
            job["static_configs"] = [{"targets": targets}]
        for name, content in files.items():
            (self.mount("/etc/prometheus") / name).write_text(yaml.safe_dump(content))
