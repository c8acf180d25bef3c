import gzip
import json
import logging
import random
import tracemalloc
from contextlib import ExitStack

import pytest

from nimble_worker import InvalidJobError, ScoringError, SettingsError
from nimble_worker.core.settings import Settings
from nimble_worker.core.strict_json import parse_json
from nimble_worker.server import bodies
from nimble_worker.server.access import Access
from nimble_worker.server.compression import decompressed, zstd
from nimble_worker.server.errors import RequestError
from tests.server.rig import PIXEL, eventually, image_part, job, refusal, status_on

LIMIT = 40 * 2**20
BODY = json.dumps(job()).encode()
PACKERS = {"identity": bytes, "gzip": gzip.compress, "zstd": zstd.compress}
SECRET = "my-card-is-4242"


@pytest.mark.parametrize("encoding", PACKERS)
def test_the_size_limit_is_exact_and_counts_decompressed_bytes(api, encoding):
    def post(size):
        return api.post(content=PACKERS[encoding](BODY.ljust(size)), headers={"content-encoding": encoding})

    assert post(8 * 2**20).status_code == 200
    assert "not counting images; the limit is 8388608" in post(LIMIT).text
    assert refusal(too_large := post(LIMIT + 1)) == (413, "body_too_large")
    assert str(LIMIT) in too_large.text


@pytest.mark.parametrize(
    "route", ["/v1/systemone/batch", "/v1/decisions", "/v1/chat/completions", "/predict", "/classify"]
)
def test_every_route_refuses_a_text_in_the_images_room_before_it_is_parsed(api, route):
    refused = api.http.post(route, content=b'{"unfinished": "' + "😀".encode() * 2**21)
    assert refused.is_client_error
    assert "not counting images; the limit is 8388608" in refused.text


def test_a_large_image_is_not_counted_as_text_in_any_route_s_shape(api, scorer):
    data = PIXEL.ljust(7 * 2**20)
    part = image_part(data)
    url = part["image_url"]["url"]
    quoted = json.dumps(job() | {"images": [url, "AAAA"]}, indent="\t")
    chats = [{"content": [part]}, {"content": "hello", "images": [url]}, {"content": quoted}]
    for message in chats:
        request = {"model": "fake", "messages": [{"role": "user"} | message]}
        shape = {} if message is chats[-1] else {"guided_choice": ["a", "b"]}
        assert api.http.post("/v1/chat/completions", json=request | shape).status_code == 200
    decision = {
        "model": "fake",
        "input": [{"role": "user", "content": [{"type": "input_image", "image_url": url}]}],
        "questions": [{"type": "predicate", "instructions": "Is it so?"}],
    }
    assert api.http.post("/v1/decisions", json=decision).status_code == 200
    assert [each.images[0].data == data for each in scorer.jobs] == [True] * 4


def test_a_body_of_no_stated_length_meets_the_limit_too(api):
    assert refusal(api.post(content=(b" " * 2**20 for _ in range(41)))) == (413, "body_too_large")


def test_a_length_past_the_limit_is_refused_before_the_body_comes(api):
    assert status_on(api.begin(job(), unsent=LIMIT)) == 413


@pytest.mark.parametrize("encoding", ["gzip", "zstd"])
def test_a_gigabyte_that_compresses_well_is_never_unpacked(encoding):
    packed = PACKERS[encoding](bytes(2**22)) * 256
    tracemalloc.start()
    try:
        assert decompressed(packed, encoding, LIMIT) is None
        assert tracemalloc.get_traced_memory()[1] < 2 * LIMIT
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("encoding", ["gzip", "zstd"])
def test_a_body_may_have_many_members_but_not_countless_ones(api, encoding):
    def post(members):
        pack = PACKERS[encoding]
        packed = pack(BODY[:9]) + pack(b"") * (members - 2) + pack(BODY[9:])
        return api.post(content=packed, headers={"content-encoding": encoding})

    assert post(4096).status_code == 200
    assert refusal(refused := post(4097)) == (400, "invalid_request")
    assert "limit of 4096" in refused.text


@pytest.mark.parametrize(
    ("encoding", "header", "empty_block"),
    [("gzip", gzip.compress(b"")[:10], b"\0\0\0\xff\xff"), ("zstd", b"\x28\xb5\x2f\xfd\0\0", b"\0\0\0")],
    ids=["gzip", "zstd"],
)
def test_one_member_of_empty_blocks_is_not_read_to_its_end(encoding, header, empty_block):
    with pytest.raises(RequestError, match="hold next to nothing"):
        decompressed(header + empty_block * 2**17, encoding, LIMIT)


@pytest.mark.parametrize("encoding", ["gzip", "zstd"])
def test_data_that_does_not_compress_comes_out_whole(encoding):
    data = random.Random(0).randbytes(2**20)
    padding = bytes(2**15) if encoding == "gzip" else b""
    assert decompressed(PACKERS[encoding](data) + padding, encoding, len(data)) == data


@pytest.mark.parametrize(
    ("unit", "says"),
    [(b'""', "JSON values"), (b'"",', "JSON values"), (b"9" * 4000 + b",", "bytes outside its strings")],
    ids=["strings", "list", "numbers"],
)
def test_json_that_would_be_slow_to_parse_is_refused_unparsed(unit, says):
    text = b"[" + unit * (9 * 2**20 // len(unit))
    with pytest.raises(InvalidJobError, match=says):
        parse_json(text)


def test_what_strings_hold_is_not_counted_wherever_their_escapes_fall():
    chance = random.Random(0)
    texts = ["".join(chance.choices('\\\\",[{', k=2**18)) for _ in range(12)]
    assert parse_json(json.dumps([*texts, *[0] * (200_000 - 12)]))[:12] == texts
    with pytest.raises(InvalidJobError, match="JSON values"):
        parse_json(json.dumps([*texts, *[0] * (200_001 - 12)]))


def test_each_kind_of_bad_request_has_its_4xx_and_harms_no_other(api):
    many = {"state": "hello", "questions": {str(number): {"type": "noul"} for number in range(1025)}}
    cases = [
        (b"", "identity", 400, "invalid_json"),
        (b"\xff", "identity", 400, "invalid_json"),
        (BODY, "gzip", 400, "invalid_request"),
        (BODY, "zstd", 400, "invalid_request"),
        (gzip.compress(BODY)[:-4], "gzip", 400, "invalid_request"),
        (zstd.compress(BODY)[:-4], "zstd", 400, "invalid_request"),
        (BODY, "br", 415, "unsupported_media_type"),
        (b"[" * 100_000, "identity", 422, "invalid_job"),
        (b'{"state": "\\ud800"}', "identity", 422, "invalid_job"),
        (b'{"\\ud800": 1, "\\ud800": 2}', "identity", 422, "invalid_job"),
        (json.dumps(many).encode(), "identity", 422, "invalid_job"),
    ]
    for route in ("/v1/systemone", "/v1/chat/completions"):
        for body, encoding, *expected in cases:
            response = api.http.post(route, content=body, headers={"content-encoding": encoding})
            assert list(refusal(response)) == expected, (route, body[:40])
    assert refusal(api.http.get("/v1/systemone")) == (405, "method_not_allowed")
    assert refusal(api.http.get("/nowhere")) == (404, "not_found")
    assert api.post(job()).status_code == 200
    assert api.metric("nimble_jobs_in_flight") == 0


@pytest.mark.parametrize("encoding", ["identity", "zstd"])
def test_large_bodies_share_a_bounded_memory_and_keep_no_small_job_out(api, scorer, monkeypatch, encoding):
    monkeypatch.setattr(bodies, "MAX_HELD_BYTES", 2**20)

    def post_large():
        return api.post(
            content=PACKERS[encoding](BODY.ljust(600_000)), headers={"content-encoding": encoding}
        )

    with api.begin(job(), unsent=2**20):
        held = api.begin(job("hold".ljust(2**20 - 1000)))
        eventually(lambda: scorer.held)
        assert refusal(refused := post_large()) == (503, "overloaded")
        assert refused.headers["retry-after"]
        assert api.post(job("small" * 1000)).status_code == 200
        scorer.release()
        assert status_on(held) == 200
        assert [post_large().status_code for _ in range(3)] == [200] * 3


def test_probes_answer_head_requests(api):
    for route in ("/health", "/ready"):
        assert (reply := api.http.head(route)).status_code == 200
        assert reply.content == b""


def test_stalled_uploads_take_no_place_in_the_queue(serve):
    api = serve(max_queue=1)
    with ExitStack() as stalled:
        for _ in range(10):
            stalled.enter_context(api.begin(job(), unsent=1))
        assert [api.post(job()).status_code for _ in range(2)] == [200, 200]


def test_a_stalled_upload_gives_its_memory_up_to_a_body_that_needs_it(api, monkeypatch):
    monkeypatch.setattr(bodies, "MAX_HELD_BYTES", 2**20)
    monkeypatch.setattr(bodies, "STALLED_SECONDS", 0.2)
    monkeypatch.setattr(bodies, "UPLOAD_SECONDS", 600)
    stalled = api.begin(job("x" * 700_000), unsent=1)
    eventually(lambda: api.server._jobs._memory._held > 700_000)
    eventually(lambda: api.post(job("x" * 700_000)).is_success)
    assert status_on(stalled) == 408


def test_a_stalled_upload_times_out(api, monkeypatch):
    monkeypatch.setattr(bodies, "UPLOAD_SECONDS", 0.05)
    assert status_on(api.begin(job(), unsent=1)) == 408
    assert api.metric("nimble_jobs_in_flight") == 0


def test_any_key_in_the_file_opens_the_api_and_nothing_else_does(serve, tmp_path):
    (tmp_path / "keys").write_text("old-key\r\n\nnew-key\n")
    api = serve(api_key_file=str(tmp_path / "keys"))

    for key in ("old-key", "new-key"):
        assert api.post(job(), headers={"authorization": f"bearer {key}"}).status_code == 200
    for wrong in (b"Bearer", b"Bearer old", b"Bearer old-key2", b"Basic old-key", b"old-key", b"Bearer \xe9"):
        assert refusal(api.post(job(), headers={"authorization": wrong})) == (401, "unauthorized")
    for route in ("/v1/models", "/v1/chat/completions", "/%761/models"):
        assert refusal(api.http.get(route)) == (401, "unauthorized")
    for route in ("/", "/health", "/ready", "/metrics", "/openapi.json"):
        assert api.http.get(route).status_code == 200


def test_an_empty_key_file_does_not_leave_the_api_open(tmp_path):
    (tmp_path / "keys").write_text("\n")
    with pytest.raises(SettingsError, match="holds no key"):
        Access.from_settings(Settings(api_key_file=str(tmp_path / "keys")))


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1"])
def test_an_address_beyond_loopback_needs_a_key_or_the_flag(host):
    with pytest.raises(SettingsError, match="--allow-unauthenticated"):
        Access().check_listener(host)
    Access(keys=("key",)).check_listener(host)
    Access(allow_unauthenticated=True).check_listener(host)


def test_without_a_key_other_sites_pages_cannot_post_jobs(api, scorer):
    foreign = api.post(job(), headers={"origin": "https://site.example"})
    assert refusal(foreign) == (403, "forbidden")
    assert "access-control-allow-origin" not in foreign.headers
    assert refusal(api.post(job(), headers={"host": "site.example:8070"})) == (403, "forbidden")
    assert scorer.jobs == []
    for own in ({"origin": api.url}, {"host": "localhost:8070"}, {"host": "[::1]:8070"}):
        assert api.post(job(), headers=own).status_code == 200


def test_a_listed_origin_gets_cors_headers_even_on_a_refusal(serve):
    api = serve(cors_origins="https://app.example/", api_key="key")

    def preflight(origin):
        headers = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
        return api.http.options("/v1/systemone", headers=headers | {"origin": origin})

    assert preflight("https://app.example").status_code == 200
    assert "access-control-allow-origin" not in preflight("https://site.example").headers
    refused = api.post(job(), headers={"origin": "https://app.example"})
    assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (
        401,
        "https://app.example",
    )


def test_neither_errors_nor_logs_nor_metrics_hold_the_users_text(api, scorer, caplog):
    caplog.set_level(logging.DEBUG, "nimble_worker")
    api.post(job(SECRET))
    replies = [
        api.post({"state": SECRET, "questions": {"q": {"type": SECRET}}}),
        api.post(content=f'{{"state": {SECRET}'),
        api.http.get(f"/{SECRET}"),
        api.post(job(), headers={"x-nimble-fingerprint": SECRET}),
    ]
    scorer.error = KeyError(SECRET)
    replies += [crash := api.post(job(SECRET)), api.http.get("/metrics")]

    assert refusal(crash) == (500, "internal_error")
    logged = repr([vars(record) for record in caplog.records if not record.name.startswith("http")])
    assert "KeyError" in logged
    assert crash.headers["x-request-id"] in logged
    assert SECRET not in logged + "".join(reply.text for reply in replies)


def test_a_failure_on_the_device_says_whether_to_retry(api, scorer):
    scorer.error = ScoringError("out of memory", retryable=True)
    response = api.post(job())
    assert (refusal(response), response.headers["retry-after"]) == ((500, "scoring_failed"), "1")


def test_a_lack_of_memory_is_retryable(api, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("nimble_worker.server.jobs.parse_job", lambda _: bytes(2**62))
        assert refusal(api.post(job())) == (503, "overloaded")
    assert api.post(job()).status_code == 200


def test_only_a_plain_request_id_is_echoed(api):
    def id_for(offered):
        return api.http.get("/health", headers={"x-request-id": offered}).headers["x-typesafe-request-id"]

    assert id_for("trace-1") == "trace-1"
    assert id_for("<b>").isalnum()


def test_a_pinned_fingerprint_is_never_answered_by_another(api, scorer):
    assert refusal(api.post(job(), headers={"x-nimble-fingerprint": "0" * 16})) == (
        412,
        "fingerprint_mismatch",
    )
    assert scorer.jobs == []
    pinned = api.post(job(), headers={"x-nimble-fingerprint": scorer.fingerprint.id})
    assert (
        pinned.headers["x-nimble-fingerprint"] == pinned.json()["fingerprint"]["id"] == scorer.fingerprint.id
    )


def test_countless_assets_are_refused_by_their_number(api):
    reply = api.post(job() | {"assets": {f"<{number}>": {"part": 0} for number in range(2000)}})
    assert reply.json()["error"]["message"] == "assets: has too many images; the limit is 16 a job"
