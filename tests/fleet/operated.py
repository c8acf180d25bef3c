"""A stand-in for a balancer's management routes, whose replies a test writes."""

import asyncio
import json
from functools import partial
from pathlib import Path

import httpx

from nimble_worker.fleet.operations.survey import survey
from nimble_worker.paddler.endpoint import Endpoint
from nimble_worker.paddler.management import Management

STATES = Path(__file__).parents[2] / "agent_config" / "desired_states"
RELEASES = {"3.0.0": "paddler-3.0", "3.1.2": "paddler-3.1", "4.1.0": "paddler-4"}


def example_state(release="4.1.0", model="flan-t5-base"):
    return json.loads((STATES / RELEASES[release] / f"{model}.json").read_text())


def agent(name, model="a", canary="1", metadata=None, fingerprint=None, **status):
    """A serving worker's entry in /api/v1/agents. `metadata` may be an HTTP status instead."""
    parts = {"weights": model, "device": "cpu", **(fingerprint or {})}
    parts["id"] = "-".join(map(str, parts.values()))
    own = {"agent": "nimble-worker"}
    if model:
        own |= {"canary.answer": canary, **{f"fingerprint.{key}": value for key, value in parts.items()}}
    return {
        "id": f"id-{name}",
        "name": name,
        "model_path": model,
        "state_application_status": "Applied",
        "slots_processing": 0,
        "slots_total": 2,
        "download_current": 0,
        "download_filename": None,
        "download_total": 0,
        "issues": [],
        "metadata": own if metadata is None else metadata,
        **status,
    }


class Routes(Management):
    """The real client, with no socket under it."""

    def __init__(self, *agents):
        super().__init__(Endpoint.at("127.0.0.1:1"))
        self.entries, self.state, self.sent = list(agents), example_state(), None
        self._http = httpx.AsyncClient(base_url="http://balancer", transport=httpx.MockTransport(self.reply))

    async def release(self):
        return "4.1.0"

    def reply(self, request):
        ok = partial(httpx.Response, 200)
        match request.url.path.split("/")[3:]:
            case ["agents"]:
                return ok(json={"agents": self.entries})
            case ["buffered_requests"]:
                return ok(json={"buffered_requests_current": 7})
            case ["balancer_desired_state"]:
                return ok(json=self.state)
            case ["balancer_applicable_state"] if self.sent:
                return ok(json=self.sent)
            case ["agent", agent_id, "model_metadata"]:
                own = next((entry["metadata"] for entry in self.entries if entry["id"] == agent_id), 404)
                if isinstance(own, int):
                    return httpx.Response(own)
                return ok(json={"metadata": own}) if own else ok(content="null")
        return httpx.Response(404)


def workers_of(*agents):
    return asyncio.run(survey(Routes(*agents)))
