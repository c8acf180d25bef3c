"""The public types, against the definitions in Paddler's source and a catalogue of its frames."""

import json
import subprocess
import sys

import pytest
from pydantic import ValidationError

from nimble_worker.paddler import InferenceParameters, InferenceParametersV4, InferenceParametersV31, incoming
from nimble_worker.paddler.dialect import ProtocolError, dialect_of
from tests.rigs.agent_state import Rig
from tests.rigs.stand_in import RELEASES

# `InferenceParameters::default()` of the crate paddler_types 3.0.0.
DEFAULTS = {
    "batch_n_tokens": 512,
    "context_size": 8192,
    "embedding_n_seq_max": 16,
    "enable_embeddings": False,
    "image_resize_to_fit": 1024,
    "min_p": 0.05,
    "penalty_frequency": 0.0,
    "penalty_last_n": -1,
    "penalty_presence": 0.8,
    "penalty_repeat": 1.1,
    "pooling_type": "Last",
    "temperature": 0.8,
    "top_k": 80,
    "top_p": 0.8,
}


def catalogue(shared, release, sender):
    """The frames, by name, that hold for a release; a name's suffix may narrow it to some."""
    frames = {}
    for line in (shared / "paddler" / f"frames-{release[0]}.jsonl").read_text().splitlines():
        entry = json.loads(line)
        name, _, only = entry["name"].partition("@")
        applies = only in ("", release) or (only.endswith("+") and release >= only[:-1])
        if applies and entry["from"] == sender:
            frames[name] = entry["frame"]
    return frames


def test_the_fourteen_fields_have_paddlers_defaults_and_survive_json_exactly():
    assert InferenceParameters().model_dump() == DEFAULTS
    values = DEFAULTS | {"batch_n_tokens": 2**64 - 1, "min_p": 0.1234567, "top_p": 3.4028235e38}

    text = InferenceParameters.model_validate_json(json.dumps(values)).model_dump_json()

    assert json.dumps(json.loads(text), sort_keys=True) == json.dumps(values, sort_keys=True)


@pytest.mark.parametrize(
    ("parameters", "field", "lowest", "highest"),
    [
        (InferenceParameters, "batch_n_tokens", 0, 2**64 - 1),
        (InferenceParameters, "context_size", 0, 2**32 - 1),
        (InferenceParameters, "embedding_n_seq_max", 0, 2**32 - 1),
        (InferenceParameters, "image_resize_to_fit", 1, 2**32 - 1),
        (InferenceParameters, "penalty_last_n", -(2**31), 2**31 - 1),
        (InferenceParameters, "top_k", -(2**31), 2**31 - 1),
        (InferenceParametersV31, "n_gpu_layers", 0, 2**32 - 1),
        (InferenceParametersV4, "n_gpu_layers", -(2**31), 2**31 - 1),
        (InferenceParametersV4, "embedding_batch_size", 1, 2**64 - 1),
    ],
)
def test_integers_keep_to_their_rust_ranges(parameters, field, lowest, highest):
    for good in (lowest, highest):
        assert getattr(parameters(**{field: good}), field) == good
    for bad in (lowest - 1, highest + 1, 1.0, True, "1", None):
        with pytest.raises(ValidationError, match=field):
            parameters.model_validate_json(json.dumps({field: bad}))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("n_batch", 1),
        ("temperature", float("nan")),
        ("top_p", 1e39),
        ("min_p", True),
        ("pooling_type", "last"),
    ],
)
def test_unknown_fields_and_values_are_refused_by_name(field, value):
    with pytest.raises(ValidationError, match=field):
        InferenceParameters(**{field: value})


def test_the_types_import_without_a_runtime_or_a_socket():
    script = "import sys, nimble_worker.paddler; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert not {"onnxruntime", "numpy", "websockets"} & set(loaded.stdout.split())


@pytest.mark.parametrize(("version", "name"), [("3.0.2", "3.0"), ("3.1.0", "3.1"), ("4.10.0", "4")])
def test_a_release_gets_the_dialect_of_its_series(version, name):
    assert dialect_of(version).name == name


@pytest.mark.parametrize("version", ["2.2.0", "5.0.0", "40.0.0", ""])
def test_other_major_releases_are_refused(version):
    with pytest.raises(ProtocolError, match=r"3\.0\.0 to 4\.1"):
        dialect_of(version)


@pytest.mark.parametrize("release", RELEASES)
def test_every_catalogued_balancer_frame_is_understood(shared, release):
    frames = catalogue(shared, release, "balancer")
    dialect = dialect_of(incoming.read_version(json.dumps(frames.pop("Version"))))
    bodies = {
        "ContinueFromRawPrompt": incoming.RawPrompt,
        "ContinueFromConversationHistory": incoming.Conversation,
        "GenerateEmbeddingBatch": incoming.EmbeddingBatch,
        "GetModelMetadata": incoming.GetModelMetadata,
        "GetChatTemplateOverride": incoming.GetChatTemplateOverride,
    }
    assert len(frames) >= 10
    for name, frame in frames.items():
        message, kind = incoming.read_frame(json.dumps(frame), dialect), name.split(".")[0]
        if kind == "SetState":
            state = message.desired_state
            assert state.model_dump() == frame["Notification"]["SetState"]["desired_state"]
            assert state.inference_parameters == type(state.inference_parameters)()
        elif kind in bodies:
            assert isinstance(message.body, bodies[kind])
        else:
            assert message == {"StopRespondingTo": incoming.StopRespondingTo("req-1"), "Error": None}[kind]


@pytest.mark.parametrize("release", RELEASES)
def test_the_agents_frames_equal_the_catalogued_ones(shared, release):
    frames = catalogue(shared, release, "agent")
    registration = frames["RegisterAgent"]["Notification"]["RegisterAgent"]
    registration["name"] = "tester"
    registration["slot_aggregated_status_snapshot"]["desired_slots_total"] = 2
    metadata = {"agent": "nimble-worker", "configured": "configured"}
    frames["ModelMetadata"]["Response"]["response"]["ModelMetadata"]["metadata"] = metadata
    rig = Rig(release)
    rig.desire()

    for request_id, request in [("req-4", "GetChatTemplateOverride"), ("req-5", "GetModelMetadata")]:
        rig.deliver(rig.balancer.request(request_id, request))
    rig.finish(rig.dispatch("req-1"), '{"answers":{"q1":"yes"}}')
    rig.agent.drain(give_up_at=0)
    rig.wait(3)

    token = "GeneratedToken.Token" if release < "4" else "GeneratedToken.ContentToken"
    names = ["RegisterAgent", "ChatTemplateOverride.null", "ModelMetadata", token, "GeneratedToken.Done"]
    sent = [json.loads(frame) for frame in rig.sent if "UpdateAgentStatus" not in frame]
    assert sent == [frames[name] for name in [*names, "DeregisterAgent"]]
