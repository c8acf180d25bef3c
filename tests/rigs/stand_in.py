"""A stand-in for the agent-facing side of a Paddler balancer, for releases that CI cannot build.

It shares no code with the agent. It has each release's slot accounting, faults included, and is
stricter than Paddler in one way: a frame that Paddler would silently drop fails the test.
"""

import json

RELEASES = ["3.0.0", "3.1.2", "4.0.0", "4.0.1", "4.1.0"]

# In the order in which 3.x looks for the one field that it will apply.
_APPLIED_IN_TURN = {
    "desired_slots_total": int,
    "download_current": int,
    "download_total": int,
    "slots_processing": int,
    "slots_total": int,
    "state_application_status": str,
    "uses_chat_template_override": bool,
}
_ALWAYS_APPLIED = {"download_filename": str | None, "issues": list, "model_path": str | None}
_APPLICATION = {"Fresh", "Applied", "AttemptedAndRetrying", "AttemptedAndNotAppliable", "Stuck"}
_ISSUES = {
    "HuggingFaceModelDoesNotExist",
    "HuggingFacePermissions",
    "ModelCannotBeLoaded",
    "ModelFileDoesNotExist",
}
_ISSUES_4 = {"DownloadInterrupted", "ModelCacheIsCorrupted"}
_USAGE = [
    "prompt_tokens",
    "cached_prompt_tokens",
    "input_image_tokens",
    "input_audio_tokens",
    "content_tokens",
    "reasoning_tokens",
    "tool_call_tokens",
    "undeterminable_tokens",
]


def _check(value, shape):
    assert value.keys() == shape.keys()
    for key, kind in shape.items():
        assert isinstance(value[key], kind), key
        assert kind is not int or (type(value[key]) is int and value[key] >= 0), key


def _variant(value):
    if isinstance(value, str):
        return value, None
    ((name, payload),) = value.items()
    return name, payload


class StandIn:
    def __init__(self, release):
        self.release = release
        self.is_4 = release.startswith("4")
        self.status = None
        self.deregistered = False
        self.queue_wakings = 0
        # By request id: the tokens of each open request, and the end of each finished one.
        self.open, self.replies = {}, {}
        self._slots_held = set()

    def version(self):
        return json.dumps({"Notification": {"Version": {"version": self.release}}})

    def set_state(self, model="None", **parameters):
        state = {
            "chat_template_override": None,
            "inference_parameters": parameters,
            "model": model,
            "multimodal_projection": "None",
        }
        return json.dumps({"Notification": {"SetState": {"desired_state": state}}})

    def request(self, request_id, request):
        self.open[request_id] = []
        if isinstance(request, dict):
            self._slots_held.add(request_id)
            self.status["slots_processing"] += 1
        return json.dumps({"Request": {"id": request_id, "request": request}})

    def prompt(self, request_id, text):
        return self.request(request_id, {"ContinueFromRawPrompt": {"max_tokens": 1, "raw_prompt": text}})

    def stop(self, request_id):
        if self.release != "4.1.0":
            self._free_slot(request_id)
        return json.dumps({"Notification": {"StopRespondingTo": request_id}})

    def accept(self, frame):
        assert not self.deregistered
        kind, body = _variant(json.loads(frame.encode()))
        if kind == "Response":
            _check(body, {"request_id": str, "response": dict})
            self._respond(body["request_id"], *_variant(body["response"]))
            return
        assert kind == "Notification"
        match _variant(body):
            case "RegisterAgent", payload:
                _check(payload, {"name": str | None, "slot_aggregated_status_snapshot": dict})
                assert self.status is None
                self.status = self._checked_status(payload)
                assert self.status["slots_processing"] == 0
            case "UpdateAgentStatus", payload:
                _check(payload, {"slot_aggregated_status_snapshot": dict})
                self._update(self._checked_status(payload))
            case notification:
                assert notification == ("DeregisterAgent", None)
                self.deregistered = True

    def _checked_status(self, payload):
        status = payload["slot_aggregated_status_snapshot"]
        only_4 = {"download_indeterminate": bool} if self.is_4 else {}
        _check(status, _APPLIED_IN_TURN | _ALWAYS_APPLIED | only_4 | {"version": int})
        assert status["state_application_status"] in _APPLICATION
        for name, issue in map(_variant, status["issues"]):
            if name == "SlotCannotStart":
                _check(issue, {"error": str, "slot_index": int})
            else:
                assert name in _ISSUES or (self.is_4 and name in _ISSUES_4)
                _check(issue, {"model_path": str})
        return status

    def _update(self, status):
        assert self.status["version"] <= status["version"] < 2**31
        if self.release != "3.0.0":
            status["slots_processing"] = self.status["slots_processing"]
        changed = [key for key in _APPLIED_IN_TURN if status[key] != self.status[key]]
        if not self.is_4:
            status |= {key: self.status[key] for key in changed[1:]}
        self.status = status
        self.queue_wakings += bool(changed)

    def _respond(self, request_id, kind, payload):
        assert request_id in self.open, "a frame after the terminal one"
        if kind == "GeneratedToken":
            name, content = _variant(payload)
            if name == ("ContentToken" if self.is_4 else "Token"):
                assert isinstance(content, str)
                self.open[request_id].append(content)
                return
            assert name == "Done"
            if self.is_4:
                _check(content, {"usage": dict})
                _check(content["usage"], dict.fromkeys(_USAGE, int))
            else:
                assert payload == "Done"
            self.replies[request_id] = json.loads("".join(self.open[request_id]))
        else:
            assert kind in ("Embedding", "ModelMetadata", "ChatTemplateOverride")
            self.replies[request_id] = {kind: payload}
        del self.open[request_id]
        self._free_slot(request_id)

    def _free_slot(self, request_id):
        if request_id in self._slots_held and self.release != "3.0.0":
            self._slots_held.remove(request_id)
            self.status["slots_processing"] -= 1
            self.queue_wakings += self.is_4
