"""The routes of OpenAI's decisions, text-embeddings-inference and vLLM, through their real clients."""

import gzip
import json
import math
from contextlib import contextmanager

import httpx
import huggingface_hub
import openai
import pytest
from huggingface_hub.errors import HfHubHTTPError

from nimble_worker import Classifier, HttpClassifier, InvalidJobError
from nimble_worker.core.errors import DeadlineError, OverloadedError, ScoringError, UnavailableError
from nimble_worker.core.job import Truncation
from nimble_worker.server.bodies import MAX_BODY_BYTES
from tests.rigs.own_models import MOOD, TICKETS
from tests.server.rig import PATIENCE, PIXEL, Running, image_part
from tests.support import command
from tests.tiny_encoders import LABELS, write_encoder

TEXT, OTHER = TICKETS[0][0], TICKETS[-1][0]
PREDICATE = {"type": "predicate", "name": "q", "instructions": "Is it so?"}
IMAGE = {"type": "input_image", "image_url": image_part()["image_url"]["url"]}
BODIES = {
    "/v1/decisions": {"input": "hello", "questions": [PREDICATE]},
    "/v1/systemone/batch": {"states": ["hello"], "questions": {"q": {"type": "noul"}}},
    "/predict": {"inputs": "hello"},
    "/": {"inputs": "hello"},
    "/classify": {"input": "hello"},
}


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)


@pytest.fixture
def api(serve):
    return serve(questions="sentiment")


@contextmanager
def serving(model):
    """The server, and the same model for a reference."""
    with Classifier(model, threads=1) as reference:
        running = Running(lambda: Classifier(model, threads=1)._pipelines).when_ready()
        try:
            yield running, reference
        finally:
            running.stop()


@pytest.fixture(scope="module")
def tasks(catalogue):
    with serving(catalogue) as both:
        yield both


def decide(url, **request):
    options = {"api_key": "unused", "max_retries": 0, "_strict_response_validation": True}
    with openai.OpenAI(base_url=f"{url}/v1", **options) as client:
        return client.decisions.create(**{"model": "jev-latest", "input": TEXT} | request)


def predict(url, text=TEXT, key="unused", **options):
    found = huggingface_hub.InferenceClient(url, api_key=key).text_classification(text, **options)
    return [(each.label, each.score) for each in found]


def post(url, body):
    return httpx.post(url, json=body, timeout=PATIENCE, trust_env=False)


def ranked(scores):
    return sorted(scores.items(), key=lambda pair: -pair[1])


def choices(*values):
    return {"type": "choice", "choices": [{"value": value} for value in values]}


def check_every_peer_on_the_catalogue(url, reference):
    routing, refunds, mood = (
        reference.classify(TEXT, task=task).answers for task in ("routing", "refunds", "mood")
    )
    team = routing["team"].probabilities

    asked = choices("shipping", "billing") | {"name": "team", "instructions": "Who takes it?"}
    (answer,) = decide(url, model="routing", questions=[asked]).answers
    assert (answer.choice, answer.confidence) == ("billing", routing["team"].confidence)
    assert [(each.value, each.probability) for each in answer.probabilities] == ranked(team)[::-1]
    asked = {"type": "predicate", "name": "angry", "instructions": MOOD["angry"]["instructions"]}
    assert decide(url, model="mood", questions=[asked]).answers[0].probability == mood["angry"].noul
    unnamed = [{"type": "predicate", "instructions": "Money back?"}, choices("billing", "shipping")]
    refund, chosen = decide(url, model="routing", questions=unnamed).answers
    assert (refund.name, refund.probability, chosen.choice) == (None, routing["refund"].noul, "billing")
    chat = {"model": "routing", "messages": [{"role": "user", "content": TEXT}]}
    guided = post(f"{url}/v1/chat/completions", chat | {"guided_choice": ["shipping", "billing"]})
    assert guided.json()["choices"][0]["message"]["content"] == "billing"
    angry, tone = decide(url, model="mood", questions=[]).answers
    assert (angry.name, angry.probability, tone.choice) == ("angry", mood["angry"].noul, mood["tone"].choice)
    with pytest.raises(openai.BadRequestError, match="worded otherwise") as refused:
        decide(url, model="mood", questions=[asked | {"instructions": "Is the writer glad?"}])
    assert (refused.value.type, refused.value.param) == ("invalid_request_error", "questions[0]")

    yes = refunds["refund"].noul
    assert predict(f"{url}/tasks/refunds/predict") == [("true", yes), ("false", 1 - yes)]
    assert predict(f"{url}/tasks/routing/predict?question=team") == ranked(team)
    assert predict(f"{url}/tasks/mood/predict?question=tone") == ranked(mood["tone"].probabilities)
    with pytest.raises(HfHubHTTPError, match=r'question: is needed.*"team", "refund"'):
        predict(f"{url}/tasks/routing/predict")
    for path, hint in [("/predict", ", in the URL /tasks/NAME"), ("/tasks/spam/predict", "")]:
        with pytest.raises(HfHubHTTPError, match=f'name one of "mood", "refunds", "routing"{hint}'):
            predict(url + path)

    reply = post(f"{url}/classify?question=team", {"model": "routing", "input": [TEXT, OTHER]}).json()
    assert reply["data"][0] == {"index": 0, "label": "billing", "probs": [*team.values()], "num_classes": 2}
    assert (reply["model"], reply["data"][1]["label"]) == ("routing", "shipping")

    with HttpClassifier(url) as client:
        assert client.classify(TEXT, task="mood") == reference.classify(TEXT, task="mood")
        many = client.classify_many([TEXT, OTHER] * 40, task="routing")
        assert many == [reference.classify(text, task="routing") for text in (TEXT, OTHER)] * 40


def test_every_peer_gets_the_bits_of_trained_and_packed_tasks(tasks):
    api, reference = tasks
    check_every_peer_on_the_catalogue(api.url, reference)


@pytest.mark.paddler
def test_every_peer_gets_the_same_bits_through_a_gateway(balancer, spawn, start_gateway, catalogue, tasks):
    spawn(command("agent", "--management-addr", balancer.management, "--model", catalogue, "--threads", 1))
    gateway = start_gateway("--balancer", balancer.inference)
    balancer.agent(state_application_status="Applied")
    check_every_peer_on_the_catalogue(gateway.url, tasks[1])


@pytest.mark.parametrize("role", ["system", "developer", "assistant"])
def test_instructions_that_a_task_reads_as_text_are_warned_of(tasks, tiny_api, role):
    messages = [{"role": role, "content": "Sort this."}, {"role": "user", "content": TEXT}]
    chat = {"model": "routing", "messages": messages}
    guided = chat | {"guided_choice": ["shipping", "billing"]}
    api, _ = tasks
    replies = [
        decide(api.url, model="routing", input=messages, questions=[]).nimble,
        api.http.post("/v1/chat/completions", json=guided).json()["nimble"],
        api.http.post("/classify?question=team", json=chat).headers.get("x-nimble-warnings"),
    ]
    assert ["read as part of the text" in str(each) for each in replies] == [role != "assistant"] * 3
    assert "warnings" not in decide(tiny_api.url, input=messages, questions=[PREDICATE]).nimble


def test_an_unnamed_question_is_told_which_of_a_trained_tasks_it_was_taken_for(tasks):
    def warnings(model, **question):
        asked = [{"type": "predicate"} | question]
        return decide(tasks[0].url, model=model, questions=asked).nimble.get("warnings")

    expected = 'questions[0]: was answered as "refund", and its instructions were not read'
    assert warnings("routing", instructions="Is it raining?") == [expected]
    assert warnings("routing", instructions="Money back?", name="refund") is None
    assert warnings("mood", instructions=MOOD["angry"]["instructions"]) is None


def test_a_refusal_names_what_the_client_or_the_operator_gave(tasks, api, scorer):
    body = {"model": "mood", "input": TEXT, "truncate_prompt_tokens": 2}
    assert tasks[0].http.post("/classify", json=body).json()["error"]["param"] == "truncate_prompt_tokens"
    scorer.error = InvalidJobError(("questions", "sentiment"), "is not one of this model's questions")
    assert "the server's --questions" in api.http.post("/predict", json={"inputs": "a"}).json()["error"]


def test_a_plain_classifier_gives_its_classes_in_each_peers_shape(tmp_path):
    with serving(write_encoder(tmp_path / "model", labels=LABELS)) as (api, reference):
        results = [reference.classify(text, logits=True) for text in (TEXT, OTHER)]
        first, second = (result.answers["label"] for result in results)
        rows = [[{"score": p, "label": key} for key, p in ranked(a.probabilities)] for a in (first, second)]

        assert predict(api.url) == predict(f"{api.url}/predict") == ranked(first.probabilities)
        assert predict(api.url, function_to_apply="softmax") == ranked(first.probabilities)
        assert predict(api.url, top_k=2, function_to_apply="none") == ranked(first.logits)[:2]
        for inputs, expected in [(TEXT, rows[0]), ([TEXT], rows[0]), ([[TEXT], [OTHER]], rows)]:
            assert api.http.post("/predict", json={"inputs": inputs}).json() == expected
        assert decide(api.url, questions=[choices(*LABELS)]).answers[0].confidence == first.confidence
        raw = api.http.post("/predict", json={"inputs": TEXT, "raw_scores": True}).json()
        assert {each["label"]: each["score"] for each in raw} == first.logits

        body = {"input": [TEXT, OTHER], "use_activation": False, "request_id": "mine"}
        reply = api.http.post("/classify", json=body).json()
        assert [each["probs"] for each in reply["data"]] == [
            [answer.logits[label] for label in LABELS] for answer in (first, second)
        ]
        tokens = sum(result.usage.input_tokens for result in results)
        assert (reply["id"], reply["object"]) == ("classify-mine", "list")
        assert reply["usage"] == {"prompt_tokens": tokens, "total_tokens": tokens, "completion_tokens": 0}
        defaults = {"add_generation_prompt": False, "continue_final_message": False, "padding": "do_not_pad"}
        body = {"messages": [{"role": "user", "content": TEXT}]} | defaults
        chat = api.http.post("/classify", json=body).json()
        assert chat["data"][0]["probs"] == [first.probabilities[label] for label in LABELS]


@pytest.mark.parametrize(
    ("labels", "config"), [(LABELS, {"problem_type": "multi_label_classification"}), (["toxic"], {})]
)
def test_independent_labels_each_get_the_sigmoid_of_their_logit(tmp_path, labels, config):
    with serving(write_encoder(tmp_path / "model", labels=labels, **config)) as (api, reference):
        scores, logits = dict(predict(api.url)), dict(predict(api.url, function_to_apply="none"))
        assert scores == {label: answer.noul for label, answer in reference.classify(TEXT).answers.items()}
        assert dict(predict(api.url, function_to_apply="sigmoid")) == scores
        with pytest.raises(HfHubHTTPError, match='own, "sigmoid"'):
            predict(api.url, function_to_apply="softmax")
    assert scores == pytest.approx({label: 1 / (1 + math.exp(-logits[label])) for label in labels})


@pytest.mark.parametrize(
    ("path", "field", "option", "status"),
    [
        ("/predict", "inputs", {"truncate": True}, 422),
        ("/classify", "input", {"truncate_prompt_tokens": -1}, 400),
    ],
)
def test_a_long_text_is_cut_only_on_request_and_then_with_a_warning(tiny_api, path, field, option, status):
    body = {field: "late parcel " * 30_000}
    refused, cut = (tiny_api.http.post(path, json=each) for each in (body, body | option))
    assert (refused.status_code, cut.status_code) == (status, 200)
    assert "tokens" in refused.text
    assert "cut" in json.loads(cut.headers["x-nimble-warnings"])[0]


@pytest.mark.parametrize(
    ("path", "options", "expected"),
    [
        ("/predict", {"truncate": None, "truncation_direction": "Left"}, None),
        ("/predict", {"truncate": True, "truncation_direction": "Left"}, Truncation("left")),
        ("/predict", {"truncate": True}, Truncation("right")),
        ("/classify", {"truncate_prompt_tokens": 9}, Truncation("right", 9)),
        ("/classify", {"truncate_prompt_tokens": -1, "truncation_side": "left"}, Truncation("left")),
    ],
)
def test_each_peers_truncation_becomes_the_jobs(api, scorer, path, options, expected):
    assert api.http.post(path, json=BODIES[path] | options).is_success
    assert scorer.jobs[-1].truncation == expected


def test_decisions_keep_the_order_names_and_types_of_the_request(api, scorer):
    levels = [{"label": "low"}, {"label": "high", "description": "today"}]
    decision = decide(
        api.url,
        questions=[
            PREDICATE,
            choices("true", True) | {"instructions": "Which?"},
            {"type": "score", "name": "q", "instructions": "How soon?", "levels": levels},
        ],
        prompt_cache_key="any",
    )
    # The fake's logits are 0 and 1.
    high = pytest.approx(1 / (1 + 1 / math.e))
    predicate, choice, score = decision.answers
    assert [answer.name for answer in decision.answers] == ["q", None, "q"]
    assert (predicate.probability, choice.probabilities[1].probability, score.score) == (high, high, high)
    assert choice.choice is True
    assert [each.value for each in choice.probabilities] == ["true", True]
    assert [(each.value, each.label) for each in score.probabilities] == [(0, "low"), (1, "high")]
    assert [option.description for option in scorer.jobs[-1].questions[2].options] == ["low", "high: today"]
    assert (decision.model, decision.usage.input_tokens, decision.usage.total_tokens) == ("fake", 7, 7)


def test_a_decision_reads_every_kind_of_input(api, scorer):
    data = {"type": "input_json", "data": {"sum": 5}}
    items = [
        {"role": "developer", "content": "Be fair."},
        {"role": "user", "content": [{"type": "input_text", "text": "Refund?"}, data]},
        {"type": "function_call", "call_id": "1", "name": "find", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "paid"},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Yes."}]},
    ]
    decide(api.url, input=items, questions=[PREDICATE])
    decide(api.url, input=[{"role": "user", "content": [data]}], questions=[PREDICATE])
    like = PREDICATE | {"instructions": [{"type": "input_text", "text": "Is it like this?"}, IMAGE]}
    decide(api.url, input=[{"role": "user", "content": [IMAGE]}], questions=[like])

    conversation, structured, pictures = scorer.jobs
    assert conversation.state.splitlines() == [
        "developer: Be fair.",
        "user: Refund?",
        '{"sum": 5}',
        'assistant: {"name": "find", "arguments": "{}"}',
        "tool: paid",
        "assistant: Yes.",
    ]
    assert structured.state == {"sum": 5}
    assert [image.data for image in pictures.images] == [PIXEL, PIXEL]
    assert pictures.questions[0].instructions == f"Is it like this?\n{pictures.images[1].placeholder}"


_LINKED = [IMAGE | {"image_url": "https://example.invalid/a.png"}]


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"input": " "}, "input"),
        ({"input": []}, "input"),
        ({"input": [{"role": "user", "content": _LINKED}]}, "input[0].content[0].image_url"),
        ({"input": [{"type": "function_call_output", "output": _LINKED}]}, "input[0].output[0].image_url"),
        ({"input": [{"type": "reasoning"}]}, "input[0]"),
        ({"questions": []}, "questions"),
        ({"questions": [{"type": "noul"}]}, "questions[0].type"),
        ({"questions": [choices("a", "a")]}, "questions[0].choices"),
        ({"questions": [choices("a", 1)]}, "questions[0].choices[1].value"),
        ({"questions": [PREDICATE | {"levels": []}]}, "questions[0].levels"),
        ({"extra_body": {"temperature": 0}}, "temperature"),
    ],
)
def test_a_bad_decision_is_a_400_that_names_its_param(tiny_api, change, param):
    with pytest.raises(openai.BadRequestError) as refused:
        decide(tiny_api.url, **{"questions": [PREDICATE]} | change)
    assert (refused.value.type, refused.value.param) == ("invalid_request_error", param)


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({"inputs": []}, 400, "inputs: is empty"),
        ({"inputs": [["a"], [""]]}, 400, "inputs[1]: is empty"),
        ({"inputs": ["a", "b"]}, 422, "inputs: is a pair"),
        ({"inputs": [["a"], ["b", "c"]]}, 422, "inputs[1]: is a pair"),
        ({"inputs": ["a", "b", "c"]}, 422, "inputs: holds several"),
        ({"inputs": [["a"]] * 1025}, 422, "inputs: has 1025 texts"),
        ({"inputs": "a", "parameters": {"function_to_apply": "sigmoid"}}, 422, "parameters.function_to"),
        ({"inputs": "a", "prompt_name": "query"}, 422, "prompt_name: is not supported"),
    ],
)
def test_a_bad_prediction_is_refused_in_its_peers_shape(api, body, status, words):
    reply = api.http.post("/predict", json=body)
    kind = "Empty" if status == 400 else "Validation"
    assert (reply.status_code, reply.json()["error_type"]) == (status, kind)
    assert reply.json()["error"].startswith(words)


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"input": [1, 2]}, "input"),
        ({"input": ["a", " "]}, "input[1]"),
        ({"messages": []}, "messages"),
        ({"add_special_tokens": False}, "add_special_tokens"),
        ({"priority": 1}, "priority"),
        ({"add_generation_prompt": True}, "add_generation_prompt"),
        ({"padding": "max_length"}, "padding"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"activation": False}, "activation"),
    ],
)
def test_an_option_of_vllms_that_is_not_honoured_is_refused_by_name(api, change, param):
    reply = api.http.post("/classify", json={"input": "a"} | change)
    error = reply.json()["error"]
    assert (reply.status_code, error["code"], error["type"]) == (400, 400, "BadRequestError")
    assert error["param"] == param


def test_a_tasks_url_on_a_plain_model_points_to_the_plain_one(tiny_api):
    assert (
        tiny_api.http.post("/tasks/spam/predict", json={"inputs": "a"}).json()["error"].endswith(" /predict")
    )


def test_a_model_without_classes_says_what_to_serve(serve):
    assert "--questions" in serve().http.post("/predict", json={"inputs": "a"}).json()["error"]


@pytest.mark.parametrize(
    ("error", "teis", "status"),
    [
        (OverloadedError("full"), (429, "Overloaded"), 503),
        (UnavailableError("none"), (503, "Unhealthy"), 503),
        (ScoringError("broken"), (424, "Backend"), 500),
        (DeadlineError("late"), (504, "Backend"), 504),
    ],
)
def test_a_failure_has_each_peers_status(api, scorer, error, teis, status):
    scorer.error = error
    tei, vllm, decision = (
        api.http.post(p, json=BODIES[p]) for p in ("/predict", "/classify", "/v1/decisions")
    )
    assert (tei.status_code, tei.json()["error_type"]) == teis
    assert (vllm.status_code, vllm.json()["error"]["code"]) == (status, status)
    assert (decision.status_code, decision.json()["error"]["type"]) == (status, "server_error")
    assert ("retry-after" in tei.headers) == error.retryable


@pytest.mark.parametrize("path", [*BODIES, "/tasks/fake/predict"])
def test_the_key_and_the_host_check_guard_every_route(serve, scorer, path):
    keyed, local, body = serve(api_key="secret"), serve(), BODIES.get(path, BODIES["/predict"])
    assert keyed.http.post(path, json=body).status_code == 401
    for header in ({"host": "other.example"}, {"origin": "https://other.example"}):
        assert local.http.post(path, json=body, headers=header).status_code == 403
    assert scorer.jobs == []


def test_the_hubs_client_sends_the_key(serve):
    url = serve(api_key="secret", questions="sentiment").url
    assert predict(url, key="secret", top_k=1)[0][0] == "positive"
    with pytest.raises(HfHubHTTPError, match="the API key is wrong"):
        predict(url)


def test_the_body_limit_and_the_metrics_cover_every_route(api):
    packed = gzip.compress(b" " * (MAX_BODY_BYTES + 1), 1)
    for path, body in BODIES.items():
        assert api.http.post(path, json=body).is_success
        assert api.http.post(path, content=packed, headers={"content-encoding": "gzip"}).status_code == 413
    counts = [api.metric("nimble_jobs_total", outcome=outcome) for outcome in ("ok", "body_too_large")]
    assert counts == [len(BODIES)] * 2
