"""Clients of a stock balancer, with no gateway in between."""

import json
import subprocess

import openai
import pytest

from nimble_worker.core.job import questions_from
from tests.agent.test_real_balancer_jobs import receive_document
from tests.rigs.fakes import PATIENCE, job_text
from tests.rigs.real_balancer import document_in

pytestmark = pytest.mark.paddler

DEFAULT = questions_from({"default": {"type": "noul"}})
ANSWER = {"type": "noul", "noul": 0.75}

# Each request goes over every route that `paddler-client` has for it. Prints the replies.
NATIVE_CLIENT = """
import asyncio, json, sys
from paddler_client import ClientInference
from paddler_client.continue_from_conversation_history_params import ContinueFromConversationHistoryParams
from paddler_client.continue_from_raw_prompt_params import ContinueFromRawPromptParams

async def joined(stream):
    messages = [message async for message in stream]
    assert messages[-1].is_done
    return json.loads("".join(message.token or "" for message in messages))

async def main():
    async with ClientInference(sys.argv[1]) as client:
        for text, grammar in json.load(sys.stdin):
            raw = ContinueFromRawPromptParams(raw_prompt=text, grammar=grammar, max_tokens=1)
            chat = ContinueFromConversationHistoryParams(
                conversation_history=[{"role": "user", "content": text}], grammar=grammar,
                max_tokens=1, add_generation_prompt=True, enable_thinking=False,
            )
            print(json.dumps([
                await joined(await client.continue_from_raw_prompt(raw)),
                await joined(await client.continue_from_conversation_history(chat)),
                await joined(client.post_continue_from_conversation_history(chat)),
            ]))

asyncio.run(main())
"""


def grammar(**properties):
    return {"type": "json_schema", "schema": json.dumps({"type": "object", "properties": properties})}


@pytest.fixture
def worker(balancer, start_worker):
    worker = start_worker(balancer, questions=DEFAULT)
    balancer.await_slots(2)
    return worker


def test_openais_client_gets_jobs_and_plain_text_scored(balancer, worker):
    def chat(text, **options):
        messages = [{"role": "user", "content": text}]
        return client.chat.completions.create(model="any", messages=messages, **options)

    def reply(text, **options):
        return json.loads(chat(text, **options).choices[0].message.content)

    with openai.OpenAI(base_url=f"http://{balancer.openai}/v1", api_key="unused", max_retries=0) as client:
        assert reply(job_text())["answers"] == {"q": ANSWER}
        assert reply("Plain words.")["answers"] == {"default": ANSWER}
        assert reply(job_text(" "))["error"]["field"] == "state"
        # The manual warns of this: Paddler drops the schema, and the worker never learns of it.
        schema = {"name": "form", "schema": {"properties": {"late": {"type": "boolean"}}}}
        dropped = reply("Plain words.", response_format={"type": "json_schema", "json_schema": schema})
        assert dropped["answers"] == {"default": ANSWER}
        if balancer.version >= "4":
            pieces = [chunk.choices[0].delta.content or "" for chunk in chat(job_text(), stream=True)]
            assert json.loads("".join(pieces))["answers"] == {"q": ANSWER}


@pytest.mark.parametrize("thinking", [False, True])
def test_the_admin_panels_prompt_page_scores_what_was_typed_and_nothing_else(balancer, worker, thinking):
    system = "You are a helpful assistant. Give engaging, short, precise answers. Be friendly, supportive, use emojis."  # noqa: E501

    def type_in(content):
        payload = {
            "add_generation_prompt": True,
            "conversation_history": [
                {"role": "system", "content": system},
                {"role": "assistant", "content": "Hello! How can I help you today?"},
                {"role": "user", "content": content},
            ],
            "enable_thinking": thinking,
            "max_tokens": 32768,
        }
        request = {
            "id": f"V1StGXR8_Z5jdHi6B-m{len(content)}",
            "request": {"ContinueFromConversationHistory": payload},
        }
        socket.send(json.dumps({"Request": request}))
        return receive_document(socket)

    picture = [
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
        {"type": "text", "text": "Hi"},
    ]
    with balancer.client_socket() as socket:
        assert type_in("Plain words.")["answers"] == {"default": ANSWER}
        assert type_in(job_text("In a job."))["answers"] == {"q": ANSWER}
        assert type_in(picture)["answers"] == {"default": ANSWER}
    assert worker.pipeline.started[-3:] == ["Plain words.", "In a job.", "Hi"]


def test_a_grammar_on_the_native_route_is_filled_in(balancer, worker):
    if balancer.version == "3.0.0":
        pytest.skip("Paddler 3.0.0 has no grammars")
    body = {"max_tokens": 1, "raw_prompt": "Late.", "grammar": grammar(late={"type": "boolean"})}
    assert document_in(balancer.post("continue_from_raw_prompt", body)) == {"late": True}


def test_paddlers_python_client_on_each_of_its_routes(balancer, worker, paddler_client_python):
    if balancer.version < "4":
        pytest.skip("paddler-client 4 speaks only to Paddler 4")
    requests = [
        (job_text(), None),
        ("Plain words.", None),
        ("Late.", grammar(late={"type": "boolean"})),
        ("Late.", grammar(late={"type": "boolean"}, summary={"type": "string"})),
    ]
    ended = subprocess.run(
        [paddler_client_python, "-c", NATIVE_CLIENT, f"http://{balancer.inference}"],
        input=json.dumps(requests), capture_output=True, text=True, timeout=PATIENCE,
    )  # fmt: skip

    assert ended.returncode == 0, ended.stderr
    jobs, texts, forms, free_texts = map(json.loads, ended.stdout.splitlines())
    assert [reply["answers"] for reply in jobs] == [{"q": ANSWER}] * 3
    assert [reply["answers"] for reply in texts] == [{"default": ANSWER}] * 3
    assert forms == [{"late": True}] * 3
    assert [reply["error"]["field"] for reply in free_texts] == ["grammar.schema.summary"] * 3
