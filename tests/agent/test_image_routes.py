"""Images and thresholds on every way to a model."""

import asyncio
import base64
import io
import json
from random import Random

import openai
import PIL.Image
import pytest
import typesafe_sdk as sdk

from nimble_worker import AsyncFleetClassifier, Classifier, FleetClassifier, InvalidJobError
from nimble_worker.core.question_sets import load_questions
from tests.rigs.fakes import PATIENCE, FakePipeline
from tests.rigs.real_balancer import document_in
from tests.server import rig
from tests.support import run_command
from tests.tiny_lfm2 import write_tiny_lfm2_vl

TEXT = "It came like this."
QUESTIONS = {
    "broken": {"type": "noul", "instructions": "Is it broken?", "threshold": 1},
    "thing": {"type": "choice", "criteria": {"cup": None, "lamp": None, "chair": None}},
}
SET = {"threshold": 0, "questions": QUESTIONS}


def noise(seed):
    PIL.Image.frombytes("RGB", (90, 60), Random(seed).randbytes(90 * 60 * 3)).save(
        file := io.BytesIO(), "png"
    )
    return file.getvalue()


PICTURE = noise(0)
MESSAGES = [{"role": "user", "content": [{"type": "text", "text": TEXT}, rig.image_part(PICTURE)]}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("routes")
    write_tiny_lfm2_vl(folder / "tiny-lfm2-vl")
    (folder / "picture.png").write_bytes(PICTURE)
    (folder / "set.json").write_text(json.dumps(SET))
    return folder


def load(folder):
    return Classifier(folder / "tiny-lfm2-vl", device="cpu", threads=1)


@pytest.fixture(scope="module")
def expected(folder):
    with load(folder) as classifier:
        result = classifier.classify(TEXT, SET, images=[folder / "picture.png"])
        assert classifier.classify(TEXT, SET, images=[noise(1)]).answers != result.answers
    assert [answer.review for answer in result.answers.values()] == [True, False]
    return json.loads(result.to_json())


def by_chat(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
        completion = client.chat.completions.create(model="jev-latest", messages=MESSAGES)
    return json.loads(completion.choices[0].message.content)


def by_each_route_of_the_api(url):
    encoded = base64.b64encode(PICTURE).decode()
    with sdk.TypeSafeClient(base_url=url, api_key="unused", timeout=PATIENCE) as client:

        def ask(files=None, **fields):
            response = client.system_one(TEXT, QUESTIONS, assets=files, extra_body={"threshold": 0} | fields)
            return response.raw_http_response.json()

        asset = {"type": "image", "format": "png", "data_base64": encoded}
        return {
            "multipart": ask({"<photo>": sdk.Image(PICTURE)}),
            "assets": ask(assets={"<photo>": asset}),
            "images": ask(images=[encoded]),
            "chat": by_chat(url),
        }


def test_lfm2_gives_the_same_bits_by_every_route_on_one_machine(folder, expected):
    api = rig.Running(lambda: load(folder)._pipeline, questions=str(folder / "set.json")).when_ready()
    try:
        found = by_each_route_of_the_api(api.url)
    finally:
        api.stop()
    flags = ("--model", folder / "tiny-lfm2-vl", "--threads", 1, "-q", folder / "set.json", "--json")
    found["command"] = json.loads(run_command("classify", TEXT, "--image", "-", *flags, stdin=PICTURE).stdout)

    assert found == dict.fromkeys(found, expected)


@pytest.mark.paddler
def test_lfm2_gives_the_same_bits_by_every_route_to_a_fleet(
    folder, expected, balancer, start_worker, start_gateway
):
    start_worker(
        balancer,
        make_pipeline=lambda *_: load(folder)._pipeline,
        questions=load_questions(folder / "set.json"),
    )
    gateway = start_gateway("--balancer", balancer.inference, "--questions", folder / "set.json")
    balancer.await_slots(2)

    async def ask_async():
        async with AsyncFleetClassifier(balancer.inference) as fleet:
            return await fleet.classify(TEXT, SET, images=[PICTURE])

    found = by_each_route_of_the_api(gateway.url)
    found["async client"] = json.loads(asyncio.run(ask_async()).to_json())
    with FleetClassifier(balancer.inference) as fleet:
        found["client"] = json.loads(fleet.classify(TEXT, SET, images=[folder / "picture.png"]).to_json())
        with pytest.raises(InvalidJobError, match=r"^images\[1\]: "):
            fleet.classify(TEXT, SET, images=[PICTURE, PICTURE[:200]])
    found["Paddler's chat"] = by_chat(f"http://{balancer.openai}")
    options = {"add_generation_prompt": True, "enable_thinking": False, "max_tokens": 1}
    reply = balancer.post("continue_from_conversation_history", {"conversation_history": MESSAGES} | options)
    found["conversation"] = document_in(reply)
    found["raw prompt"] = balancer.ask(
        json.dumps({"state": TEXT, "images": [base64.b64encode(PICTURE).decode()]} | SET)
    )

    assert found == dict.fromkeys(found, expected)
    assert balancer.ask(TEXT)["answers"]["broken"]["review"] is True


@pytest.mark.paddler
def test_the_largest_images_cross_a_balancer_whose_http_takes_2_mib(
    start_balancer, start_worker, start_gateway
):
    # The timeout includes the job's way to the worker, and 3.0.0's default is only five seconds.
    balancer = start_balancer("--inference-item-timeout", "30000")
    arrived = []

    class Keeping(FakePipeline):
        def enqueue(self, job):
            arrived.extend(image.data for image in job.images)
            return super().enqueue(job)

    # With --questions, a raw prompt is read as a conversation is: the longer of the two ways.
    start_worker(balancer, make_pipeline=Keeping, questions=load_questions("sentiment"))
    gateway = start_gateway("--balancer", balancer.inference)
    balancer.await_slots(2)
    files = [Random(size).randbytes(size * 2**20) for size in (16, 8)]
    assets = {f"<{number}>": sdk.Image(data) for number, data in enumerate(files)}

    with sdk.TypeSafeClient(base_url=gateway.url, api_key="unused", timeout=4 * PATIENCE) as client:
        assert client.system_one(TEXT, rig.QUESTIONS, assets=assets).answers["q"].noul == 0.75
    is_intact = set(arrived) == set(files)
    assert is_intact
