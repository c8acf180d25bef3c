"""An image classifier behind a real balancer: no text, no questions, and more labels than a job may list."""

import json

import openai
import pytest
from safetensors.numpy import load_file, save_file

from nimble_worker import Classifier, FleetClassifier, InvalidJobError
from tests.lfm2_jobs import picture
from tests.server import rig
from tests.tiny_vits import write_tiny_vit

# Longer than the 1,024 pixels to which Paddler bounds an image.
PICTURE = picture(1500, 700)


def with_a_thousand_labels(folder):
    write_tiny_vit(folder, "vit-classifier", id2label={index: f"kind {index}" for index in range(1000)})
    tensors = load_file(folder / "model.safetensors")
    head = {name: tensors[name].repeat(250, axis=0) for name in ("classifier.weight", "classifier.bias")}
    save_file(tensors | head, folder / "model.safetensors")
    return folder


def by_chat(url):
    messages = [{"role": "user", "content": [rig.image_part(PICTURE)]}]
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
        return json.loads(
            client.chat.completions.create(model="jev-latest", messages=messages).choices[0].message.content
        )


@pytest.mark.paddler
def test_an_image_alone_gets_the_local_bits_through_a_fleet(tmp_path, balancer, start_worker):
    folder = with_a_thousand_labels(tmp_path / "tiny-vit")
    with Classifier(folder, threads=1) as classifier:
        expected = classifier.classify("", images=[PICTURE])
    assert len(expected.answers["label"].probabilities) == 1000
    start_worker(balancer, make_pipeline=lambda *_: Classifier(folder, threads=1)._pipeline)
    balancer.await_slots(2)

    with FleetClassifier(balancer.inference) as fleet:
        assert fleet.classify("", images=[PICTURE]) == expected
        with pytest.raises(InvalidJobError, match=r"^state: would be ignored"):
            fleet.classify("What is this?", images=[PICTURE])
    assert by_chat(f"http://{balancer.openai}") == json.loads(expected.to_json())
