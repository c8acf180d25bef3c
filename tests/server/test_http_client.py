import subprocess
import sys

import httpx
import pytest

from nimble_worker import (
    DeadlineError,
    FingerprintMismatchError,
    HttpClassifier,
    InvalidJobError,
    ScoringError,
    SettingsError,
    UnavailableError,
    http_client,
)
from nimble_worker.core import errors
from tests.server.rig import PIXEL, QUESTIONS


@pytest.fixture(autouse=True)
def delays(monkeypatch):
    waited = []
    monkeypatch.setattr(http_client, "sleep", waited.append)
    return waited


def failing(scorer, faults):
    """Each state in `faults` gets its errors, one for each sending, and then an answer."""
    enqueue = scorer.enqueue

    def with_faults(job):
        due = faults.get(job.state)
        scorer.error = due.pop(0) if due else None
        return enqueue(job)

    scorer.enqueue = with_faults


def behind(reply):
    """A client that reaches something other than a server."""
    client = HttpClassifier("http://127.0.0.1:8070")
    client._http = httpx.Client(base_url=client._http.base_url, transport=httpx.MockTransport(reply))
    return client


def test_it_gives_the_librarys_results_and_errors(tiny_api, classifier):
    texts = ["It came late.", " ", "late parcel " * 30_000, {"subject": "Grüße"}, "\ud83d"]

    def outcome(classify, text):
        try:
            return classify(text, "sentiment", threshold=0.9, logits=True)
        except InvalidJobError as error:
            return type(error), error.field, str(error)

    expected = [outcome(classifier.classify, text) for text in texts]
    assert [isinstance(each, tuple) for each in expected] == [False, True, True, False, True]
    with HttpClassifier(tiny_api.url) as client:
        assert [outcome(client.classify, text) for text in texts] == expected
        many = client.classify_many(iter(texts), "sentiment", threshold=0.9, logits=True)
        assert client.classify_many([], "sentiment") == []
    assert [(type(e), e.field, str(e)) if isinstance(e, Exception) else e for e in many] == expected


def test_it_sends_the_task_images_key_and_pin(serve, scorer):
    url = serve(api_key="secret").url
    with HttpClassifier(f"{url}/", api_key="secret", fingerprint=scorer.fingerprint.id) as client:
        client.classify("hello", QUESTIONS, images=[PIXEL], task="fake")
    assert (scorer.jobs[0].model, scorer.jobs[0].images[0].data) == ("fake", PIXEL)
    with HttpClassifier(url, api_key="secret", fingerprint="0" * 16) as client:
        assert isinstance(client.classify_many(["hello"], QUESTIONS)[0], FingerprintMismatchError)
    with HttpClassifier(url, api_key="other") as client, pytest.raises(SettingsError, match="key is wrong"):
        client.classify_many(["hello"], QUESTIONS)


def test_only_the_texts_with_retryable_errors_are_sent_again(api, scorer, delays):
    away = UnavailableError("away")
    failing(scorer, {"twice": [away] * 2, "never": [away] * 9, "broken": [ScoringError("no")]})
    with HttpClassifier(api.url, retries=3) as client:
        fine, twice, never, broken = client.classify_many(["fine", "twice", "never", "broken"], QUESTIONS)
    assert fine == twice
    assert (type(never), type(broken)) == (UnavailableError, ScoringError)
    sent = [job.state for job in scorer.jobs]
    assert [sent.count(state) for state in ("fine", "twice", "never", "broken")] == [1, 3, 4, 1]
    assert [most / 2 <= delay <= most for delay, most in zip(delays, (0.5, 1, 2), strict=True)] == [True] * 3


def test_a_list_beyond_a_requests_limits_is_answered_in_order(api, scorer):
    states = [[0] * 150_000, [1] * 150_000, *map(str, range(1100))]
    with HttpClassifier(api.url) as client:
        assert all(each.answers for each in client.classify_many(states, QUESTIONS))
    assert [job.state for job in scorer.jobs] == states


def test_a_timeout_is_not_sent_again(api, delays):
    with HttpClassifier(api.url, timeout_seconds=1) as client, pytest.raises(DeadlineError):
        client.classify("hold", QUESTIONS)
    assert delays == []


def refuse(request):
    raise httpx.ConnectError("refused")


@pytest.mark.parametrize("reply", [refuse, lambda _: httpx.Response(502, text="<html>")])
def test_a_server_that_is_away_costs_one_round_of_retries(reply, delays):
    outcomes = behind(reply).classify_many(["hello"] * 200, QUESTIONS)
    assert ([type(each) for each in outcomes], len(delays)) == ([UnavailableError] * 200, 4)


def test_the_url_of_openais_clients_is_named_as_wrong(api):
    with (
        HttpClassifier(f"{api.url}/v1") as client,
        pytest.raises(SettingsError, match=r"^url: .*without /v1"),
    ):
        client.classify("hello", QUESTIONS)


@pytest.mark.parametrize("status", [200, 301, 404])
def test_another_kind_of_server_is_a_wrong_url(status):
    with pytest.raises(SettingsError, match="url: the reply is not a nimble-worker's"):
        behind(lambda _: httpx.Response(status, text="<html>")).classify("hello", QUESTIONS)


@pytest.mark.parametrize(
    "wrong",
    [
        {"url": "127.0.0.1:8070"},
        {"url": "http://[:x"},
        {"api_key": "a\n"},
        {"retries": -1},
        {"fingerprint": "f"},
    ],
)
def test_a_bad_argument_is_named(wrong):
    with pytest.raises(SettingsError, match=f"^{next(iter(wrong))}: "):
        HttpClassifier(**{"url": "http://127.0.0.1:8070"} | wrong)


def test_one_text_is_not_taken_for_a_list_of_letters(api):
    with HttpClassifier(api.url) as client, pytest.raises(InvalidJobError, match="call classify"):
        client.classify_many("hello", QUESTIONS)


@pytest.mark.parametrize(
    "error",
    [
        errors.QuarantinedError((), "kills"),
        errors.PromptTooLongError(("questions", 'a.b["é\n\x7f', "criteria", 12), "is long"),
        errors.OverloadedError("full"),
        errors.ScoringError("NaN", retryable=True),
    ],
)
def test_an_error_survives_its_document(error):
    again = errors.error_from(error.to_document()["error"])
    assert (type(again), again.args, again.retryable) == (type(error), error.args, error.retryable)


def test_it_loads_no_runtime_and_no_server():
    code = "import sys; from nimble_worker import HttpClassifier; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert loaded & {"httpx", "onnxruntime", "numpy", "fastapi", "websockets"} == {"httpx"}
