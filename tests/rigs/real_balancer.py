"""A Paddler balancer process on loopback, driven as its operators and clients drive it."""

import json
import os
import subprocess
from contextlib import suppress

import httpx
from websockets.sync.client import connect

from benchmarks.fleet_rig import free_addresses
from tests.rigs.fakes import PATIENCE, eventually


class RealBalancer:
    def __init__(self, binary, log_path, flags):
        self.management, self.inference, self.openai = free_addresses(3)
        self.log_path = log_path
        self.http = httpx.Client(
            timeout=PATIENCE, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0)
        )
        self._command = [
            *(binary, "balancer", *flags),
            *("--management-addr", self.management),
            *("--inference-addr", self.inference),
            *("--compat-openai-addr", self.openai),
        ]

    def start(self):
        with self.log_path.open("a") as log:
            environment = os.environ | {"RUST_LOG": "warn"}
            self._process = subprocess.Popen(self._command, stdout=log, stderr=log, env=environment)
        eventually(self._is_up)
        with connect(f"ws://{self.management}/api/v1/agent_socket/probe", proxy=None) as probe:
            self.version = json.loads(probe.recv())["Notification"]["Version"]["version"]

    def terminate(self):
        self._process.terminate()

    def kill(self, after_seconds=0):
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(after_seconds)
        self._process.kill()
        self._process.wait()

    def get(self, route):
        return self.http.get(f"http://{self.management}/api/v1/{route}").raise_for_status().json()

    def get_from_agent(self, agent_id, route):
        """Paddler asks before it listens, so it can lose a quick reply and answer 504."""
        for _ in range(5):
            reply = self.http.get(f"http://{self.management}/api/v1/agent/{agent_id}/{route}")
            if reply.status_code != 504:
                break
        return reply.raise_for_status().json()

    def put_state(self, state):
        return self.http.put(f"http://{self.management}/api/v1/balancer_desired_state", json=state)

    def desire(self, model, **parameters):
        state = self.get("balancer_desired_state")
        state["model"] = model
        state["inference_parameters"] |= parameters
        self.put_state(state).raise_for_status()

    def agent(self, seconds=PATIENCE, **expected):
        """The one agent's status, once it has these fields."""
        seen = []

        def matches():
            seen[:] = self.get("agents")["agents"]
            return len(seen) == 1 and expected.items() <= seen[0].items()

        with suppress(AssertionError):
            eventually(matches, seconds)
            return seen[0]
        raise AssertionError(f"expected one agent with {expected}, but last saw {seen}")

    def await_slots(self, total):
        eventually(lambda: sum(agent["slots_total"] for agent in self.get("agents")["agents"]) == total)

    def busy_slots(self):
        return sum(agent["slots_processing"] for agent in self.get("agents")["agents"])

    def post(self, route, body):
        reply = self.http.post(f"http://{self.inference}/api/v1/{route}", json=body).raise_for_status()
        return [json.loads(line) for line in reply.content.splitlines()]

    def stream(self, raw_prompt):
        return self.post("continue_from_raw_prompt", {"max_tokens": 1, "raw_prompt": raw_prompt})

    def ask(self, raw_prompt):
        return document_in(self.stream(raw_prompt))

    def client_socket(self):
        return connect(f"ws://{self.inference}/api/v1/inference_socket", proxy=None)

    def _is_up(self):
        assert self._process.poll() is None, self.log_path.read_text()
        with suppress(httpx.TransportError):
            addresses = self.management, self.inference, self.openai
            return all(self.http.get(f"http://{address}/health").is_success for address in addresses)


def document_in(messages):
    """The joined tokens of a stream that ended with its only `Done`."""
    assert all("Response" in message for message in messages), messages[-1]
    *tokens, last = (message["Response"]["response"]["GeneratedToken"] for message in messages)
    assert last == "Done" or list(last) == ["Done"]
    return json.loads("".join(token.get("Token", token.get("ContentToken")) for token in tokens))
