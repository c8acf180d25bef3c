"""The bodies of the batch route and of the peers' routes, as calls."""

import json
import time
from collections.abc import Sequence
from dataclasses import replace

from starlette.responses import Response

from nimble_worker.chat.conversations import Notes
from nimble_worker.core.errors import NimbleError
from nimble_worker.core.job import MAX_JOB_SIZE, Question, check_size, size_outside_images
from nimble_worker.core.many_jobs import parse_jobs
from nimble_worker.core.result import Result
from nimble_worker.core.strict_json import parse_json
from nimble_worker.peers.classes import Asked
from nimble_worker.peers.openai import Decision
from nimble_worker.peers.tei import Predict
from nimble_worker.peers.vllm import Classify
from nimble_worker.server.bodies import Body
from nimble_worker.server.errors import RequestError
from nimble_worker.server.jobs import Call, ManyCall

WARNINGS_HEADER = "X-Nimble-Warnings"
# Proxies refuse a reply whose headers pass a few kilobytes.
_LONGEST_WARNINGS = 2048


def json_of(body: Body) -> bytes:
    if body.is_multipart:
        raise RequestError("unsupported_media_type", "this route takes JSON, with any images as data URIs")
    if len(body.data) > MAX_JOB_SIZE:
        check_size(size_outside_images(body.data), (), "bytes")
    return body.data


def batch_call(body: Body) -> ManyCall:
    def encode(outcomes: Sequence[Result | NimbleError]) -> Response:
        each = (
            one.to_json() if isinstance(one, Result) else json.dumps(one.to_document()) for one in outcomes
        )
        return Response(f'{{"results":[{",".join(each)}]}}', media_type="application/json")

    return ManyCall(parse_jobs(json_of(body)), encode)


def decision_call(body: Body) -> Call:
    decision = Decision(parse_json(json_of(body)))
    call = Call(decision.job, lambda result: _response(decision.reply(result)), decision.explain)

    def named(own: Sequence[Question]) -> Call:
        decision.name_after(own)
        return replace(call, job=decision.job)

    return replace(call, named=named) if decision.has_unnamed else call


def predict_call(body: Body, asked: Asked, task: str | None = None) -> ManyCall:
    return _call_for_classes(Predict(parse_json(json_of(body)), asked, task), Notes())


def classify_call(body: Body, asked: Asked, request_id: str) -> ManyCall:
    request = Classify(parse_json(json_of(body)), asked, request_id, int(time.time()))
    return _call_for_classes(request, request.notes)


def _call_for_classes(request: Predict | Classify, notes: Notes) -> ManyCall:
    """These peers' replies have no place for a warning, so it goes in a header."""

    def encode(outcomes: Sequence[Result | NimbleError]) -> Response:
        response = _response(request.reply(outcomes))
        results = (notes.added_to(each) for each in outcomes if isinstance(each, Result))
        if warnings := [*dict.fromkeys(warning for result in results for warning in result.warnings)]:
            shown = warnings[:8]
            while len(json.dumps(shown)) > _LONGEST_WARNINGS:
                shown.pop()
            rest = [f"and {len(warnings) - len(shown)} more"] * (shown != warnings)
            response.headers[WARNINGS_HEADER] = json.dumps(shown + rest)
        return response

    return ManyCall(request.jobs, encode)


def _response(document: object) -> Response:
    return Response(json.dumps(document), media_type="application/json")
