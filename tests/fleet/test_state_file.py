"""A file for `fleet apply`, against each release's desired state."""

import pytest

from nimble_worker import SettingsError
from nimble_worker.fleet.operations.state_file import Change, changes_between, merged_state, read_state
from tests.fleet.operated import RELEASES, example_state


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("written_for", RELEASES)
def test_an_example_suits_its_own_release_and_no_other(release, written_for):
    current, given = example_state(release), example_state(written_for, "nimble")
    if release == written_for:
        assert merged_state(current, given, release, "file") == given
    else:
        with pytest.raises(SettingsError, match=r"inference_parameters\.\w+: belongs to Paddler"):
            merged_state(current, given, release, "file")


def test_a_part_is_laid_over_the_state_and_keeps_what_a_later_release_added():
    current = example_state()
    current["inference_parameters"] |= {"added_later": 1, "top_k": 3}
    given = {"model": {"LocalToAgent": "/models/é"}, "inference_parameters": {"context_size": 100}}

    state = merged_state(current, given, "4.2.0", "file")

    assert state["inference_parameters"] == current["inference_parameters"] | {"context_size": 100}
    context, model = changes_between(current, state)
    assert context == Change("inference_parameters.context_size", "8192", "100")
    assert (model.field, model.new) == ("model", '{"LocalToAgent": "/models/é"}')


@pytest.mark.parametrize(
    ("given", "fault"),
    [
        ({"modle": "None"}, "modle: is not a field; did you mean model?"),
        ({"context_size": 1}, "context_size: belongs under inference_parameters"),
        ({"inference_parameters.top_k": 1}, '["inference_parameters.top_k"]: is not a field'),
        ({"model": "nimble"}, 'model: must be "None"'),
        ({"model": {}}, 'model: must be "None"'),
        ({"model": {"LocalToAgent": " "}}, "model.LocalToAgent: is blank"),
        ({"model": {"HuggingFace": {"repo_id": "a/b"}}}, "model.HuggingFace.revision: is missing"),
        ({"model": {"LocalToAgent": "chat.gguf"}}, "model: a .gguf file is for chat agents"),
        ({"model": {"Url": {"url": "a"}}}, "model: nimble-worker cannot load a model from a URL"),
        ({"inference_parameters": None}, "inference_parameters: must be an object"),
        ({"inference_parameters": {"top_k": 1.0}}, "inference_parameters.top_k: must be a valid integer"),
        (
            {"inference_parameters": {"context_size": -1}},
            "inference_parameters.context_size: must be greater",
        ),
        (
            {"inference_parameters": {"enable_embeddings": True}},
            "inference_parameters.enable_embeddings: set",
        ),
        ({"\x1b[2J": 1}, '["\\u001b[2J"]: is not a field'),
    ],
)
def test_a_fault_is_named_by_its_field(given, fault):
    with pytest.raises(SettingsError) as refusal:
        merged_state(example_state(), given, "4.1.0", "file")
    assert f"\n  {fault}" in str(refusal.value)


@pytest.mark.parametrize("text", ["", "[]", '{"model": 1, "model": 2}', '{"model": NaN}'])
def test_a_file_that_is_no_json_object_is_refused_by_name(text):
    with pytest.raises(SettingsError, match=r"^state\.json"):
        read_state(text, "state.json")
