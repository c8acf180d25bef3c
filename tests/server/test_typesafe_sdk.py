import asyncio
import base64
from random import Random

import httpx2
import pytest
import typesafe_sdk as sdk

from tests.server.rig import PIXEL, QUESTIONS, eventually, job

ONCE = sdk.RetryPolicy(max_retries=0)
ASKED = {
    "bug": {"type": "noul", "instructions": "Is this a defect?", "criteria": {"true": "Something is broken"}},
    "team": {"type": "choice", "criteria": {"mobile": "App faults", "sales": None}},
    "heat": {"type": "score", "instructions": "How urgent?", "criteria": ["Later", {"when": "Soon"}, "Now"]},
}


def client(api, key="unused", **options):
    return sdk.TypeSafeClient(base_url=api.url, api_key=key, **{"retry": ONCE, "timeout": 60} | options)


def test_the_sdk_gets_the_librarys_own_answers(tiny_api, classifier):
    expected = classifier.classify("The app crashes.", ASKED)
    response = client(tiny_api).system_one("The app crashes.", ASKED)

    assert list(response.answers) == ["bug", "team", "heat"]
    assert response.answers["bug"].noul == expected.answers["bug"].noul
    assert response.answers["team"].probabilities == expected.answers["team"].probabilities
    assert response.answers["heat"].score == expected.answers["heat"].score
    assert response.answers["heat"].legend == {0: "Later", 1: {"when": "Soon"}, 2: "Now"}
    assert (response.model, response.usage.input_tokens) == (classifier.name, expected.usage.input_tokens)
    assert response.request_id


def test_concurrent_async_calls_each_get_their_solo_answer(tiny_api, classifier):
    texts = [f"ticket number {number}" for number in range(12)]

    async def ask():
        async with sdk.AsyncTypeSafeClient(base_url=tiny_api.url, api_key="unused", timeout=60) as typesafe:
            return await asyncio.gather(*(typesafe.system_one(text, QUESTIONS) for text in texts))

    found = [response.answers["q"].noul for response in asyncio.run(ask())]
    assert found == [classifier.classify(text, QUESTIONS).answers["q"].noul for text in texts]
    assert len(set(found)) > 1


def test_only_a_model_other_than_the_default_name_draws_a_warning(tiny_api):
    assert "warnings" not in tiny_api.post(job() | {"model": "jev-latest"}).json()
    assert "another model" in tiny_api.post(job() | {"model": "other"}).json()["warnings"][0]


def test_the_sdk_lists_the_model(api):
    assert [model.name for model in client(api).models.list().models] == ["fake"]


def test_a_long_body_arrives_in_zstd_and_is_read_whole(api, scorer):
    sent = []
    watched = httpx2.Client(event_hooks={"request": [sent.append]})
    client(api, http_client=watched).system_one("é" * 5000, QUESTIONS)

    assert sent[0].headers["content-encoding"] == "zstd"
    assert scorer.jobs[0].state == "é" * 5000


def test_an_invalid_job_raises_the_sdks_validation_error(api):
    with pytest.raises(sdk.TypeSafeUnprocessableEntityError, match="state: is blank") as caught:
        client(api).system_one(" ", QUESTIONS)
    assert caught.value.request_id
    assert caught.value.body["detail"] == [
        {"loc": ["body", "state"], "msg": "is blank", "type": "invalid_job"}
    ]


def test_a_text_too_long_for_the_model_is_refused_with_the_limit(tiny_api):
    with pytest.raises(sdk.TypeSafeUnprocessableEntityError, match=r"state: .* the limit is \d+"):
        client(tiny_api).system_one("word " * 20_000, QUESTIONS)


def test_a_wrong_key_raises_the_sdks_authentication_error(serve):
    api = serve(api_key="right")
    with pytest.raises(sdk.TypeSafeAuthenticationError, match="key is wrong"):
        client(api, "wrong").system_one("hello", QUESTIONS)
    assert client(api, "right").system_one("hello", QUESTIONS).model == "fake"


def test_a_text_only_model_refuses_an_attached_image(tiny_api):
    with pytest.raises(sdk.TypeSafeUnprocessableEntityError, match=r"assets\.photo: .*text"):
        client(tiny_api).system_one("See the photo", QUESTIONS, assets={"photo": sdk.Image(PIXEL)})


@pytest.mark.parametrize("compression", ["zstd", False])
def test_images_arrive_whole_with_their_placeholders(api, scorer, tmp_path, compression):
    (tmp_path / "noise").write_bytes(noise := b"\r\n--" + Random(0).randbytes(3 * 2**20) + b"\r\n")
    placed, named = sdk.Image(PIXEL), sdk.Image(tmp_path / "noise")
    client(api, compression=compression).system_one(["Compare", placed], QUESTIONS, assets={"é <b>": named})

    (arrived,) = scorer.jobs
    assert arrived.state == ["Compare", str(placed)]
    assert {image.placeholder: image.data for image in arrived.images} == {"é <b>": noise, str(placed): PIXEL}


def test_assets_arrive_in_json_too(api, scorer):
    asset = {"type": "image", "format": "png", "data_base64": base64.b64encode(PIXEL).decode()}
    client(api).system_one("", QUESTIONS, extra_body={"assets": {"<photo>": asset}})
    assert [(image.placeholder, image.data) for image in scorer.jobs[0].images] == [("<photo>", PIXEL)]


def test_thresholds_mark_answers_and_the_sdk_still_reads_them(api):
    # The fake scorer's confidence is tanh(1/2) = 0.462 for two options, and 0.363 on three levels.
    asked = ASKED | {"team": ASKED["team"] | {"threshold": 0.5}}
    response = client(api).system_one("hello", asked, extra_body={"threshold": 0.4})

    assert response.answers == client(api).system_one("hello", ASKED).answers
    marks = {name: answer["review"] for name, answer in response.raw_http_response.json()["answers"].items()}
    assert marks == {"bug": False, "team": True, "heat": True}
    with pytest.raises(sdk.TypeSafeUnprocessableEntityError, match="did you mean threshold"):
        client(api).system_one("hello", ASKED, extra_body={"treshold": 0.4})


def test_the_sdk_rides_out_an_overload(serve, scorer):
    api, replies = serve(max_queue=0), []

    def note(response):
        replies.append((response.status_code, response.headers.get("retry-after")))
        scorer.release()

    with api.begin(job("hold")), api.begin(job("hold")):
        eventually(lambda: len(scorer.held) == 2)
        watched = httpx2.Client(event_hooks={"response": [note]})
        client(api, http_client=watched, retry=sdk.RetryPolicy()).system_one("hello", QUESTIONS)
    assert replies == [(503, "1"), (200, None)]
