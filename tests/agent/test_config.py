"""Every file in agent_config/ loads as what it claims to be."""

import json
from pathlib import Path

import pytest

from nimble_worker import paddler
from nimble_worker.core.question_sets import load_questions
from nimble_worker.core.settings import load_settings

ROOT = Path(__file__).parents[2]
CONFIG = ROOT / "agent_config"
PARAMETERS = {
    "paddler-3.0": paddler.InferenceParameters,
    "paddler-3.1": paddler.InferenceParametersV31,
    "paddler-4": paddler.InferenceParametersV4,
}


def each(pattern):
    paths = sorted(CONFIG.glob(pattern))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: str(path.relative_to(CONFIG)))


@each("*.toml")
def test_a_worker_config_names_a_balancer_and_its_device(path):
    settings = load_settings({}, path, environ={})
    assert (settings.management_addr, settings.device) == (
        "127.0.0.1:8060",
        {"cpu": "cpu", "gpu": "cuda"}[path.stem],
    )


@each("desired_states/*/*.json")
def test_a_desired_state_spells_out_every_field_of_its_release(path):
    state = paddler.BalancerDesiredState[PARAMETERS[path.parent.name]].model_validate_json(path.read_text())
    assert state.model_dump() == json.loads(path.read_text())


@each("questions/*.json")
def test_a_question_set_loads_in_order(path):
    assert [question.id for question in load_questions(path)] == list(json.loads(path.read_text()))


def test_the_manual_gives_every_parameters_effect():
    manual = (ROOT / "docs" / "paddler.md").read_text()
    fields = {field for parameters in PARAMETERS.values() for field in parameters.model_fields}
    assert [field for field in fields if f"`{field}`" not in manual] == []
