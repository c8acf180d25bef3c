import json
import logging

import httpx
import pytest

from tests.server.rig import PIXEL, QUESTIONS, job, refusal

REQUEST = ("request", (None, json.dumps(job())))
WITH_ASSET = ("request", (None, json.dumps(job() | {"assets": {"<a>": {"part": "file"}}})))


def test_parts_named_images_need_no_entry_and_no_text(api, scorer):
    request = ("request", ("job.json", json.dumps({"questions": QUESTIONS})))
    assert api.post(files=[("images", PIXEL), request, ("images", b"second")]).status_code == 200
    assert [image.data for image in scorer.jobs[0].images] == [PIXEL, b"second"]


@pytest.mark.parametrize("file_name", [None, "photo.png"])
def test_a_large_part_keeps_its_bytes_with_or_without_a_file_name(api, scorer, file_name):
    data = bytes(range(256)) * 2**13
    assert api.post(files=[REQUEST, ("images", (file_name, data))]).status_code == 200
    assert scorer.jobs[0].images[0].data == data


@pytest.mark.parametrize(
    ("parts", "status", "says"),
    [
        ([("images", PIXEL)], 400, 'no part named "request"'),
        ([REQUEST, REQUEST], 400, "two of one name"),
        ([REQUEST, ("image", PIXEL)], 422, "the request's part 'image'; a part named images needs none"),
        ([WITH_ASSET], 422, 'assets["<a>"].part: names no part'),
        ([WITH_ASSET, ("file", b"")], 422, "is an empty file"),
        ([REQUEST, *[("images", PIXEL)] * 17], 422, "the limit is 16"),
        ([("request", b"{")], 400, "not valid JSON"),
    ],
)
def test_a_part_is_never_dropped_or_guessed_at(api, scorer, parts, status, says):
    response = api.post(files=parts)
    assert (response.status_code, scorer.jobs) == (status, [])
    assert says in response.json()["error"]["message"]


def test_a_damaged_body_is_refused_and_not_logged(api, scorer, caplog):
    caplog.set_level(logging.DEBUG)
    whole = httpx.Request("POST", api.url, files=[REQUEST, ("images", PIXEL)])
    body, kind = whole.read(), whole.headers["content-type"]
    cases = [(body[:length], kind) for length in range(0, len(body) - 4, 13)]
    cases += [(body, "multipart/form-data"), (body, f"{kind}x"), (body, kind + "x" * 5000)]
    cases.append((body.replace(b"Content-Disposition", b"Content Disposition"), kind))

    for content, content_type in cases:
        response = api.post(content=content, headers={"content-type": content_type})
        assert refusal(response) == (400, "invalid_request")
    assert scorer.jobs == []
    assert not [record for record in caplog.records if "multipart" in record.name]


def test_the_chat_route_takes_json_only(api):
    assert refusal(api.http.post("/v1/chat/completions", files=[REQUEST])) == (415, "unsupported_media_type")
