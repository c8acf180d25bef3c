"""Bad desired states, forgetful balancers and faults, in the state machine."""

import pytest

from nimble_worker.agent.allowed_models import refusal_of
from nimble_worker.core import errors
from nimble_worker.core.images import Image
from nimble_worker.core.job import Job
from nimble_worker.paddler.model_choice import ModelChoice
from tests.agent.test_model_state import every_release, hugging_face, summary
from tests.rigs.agent_state import Rig

NEXT = hugging_face("acme/next")
GGUF = hugging_face("acme/chat", "chat.gguf")


@every_release
def test_a_model_that_made_way_for_a_bad_one_is_reloaded_within_the_same_turn(release):
    rig = Rig.serving(release)
    rig.desire(NEXT)
    rig.make_way()

    rig.fail_load(errors.ScoringError("out of memory", retryable=True))
    assert summary(rig) == (0, "AttemptedAndRetrying", None)
    assert rig.status["download_filename"].startswith("swapping")
    assert rig.models.obstacle is None
    rig.load()

    assert summary(rig) == (2, "AttemptedAndNotAppliable", "configured")
    assert rig.status["issues"][1]["SlotCannotStart"]["error"] == "out of memory"
    assert (rig.status["download_filename"], rig.models.due_load(rig.now + 3600)) == (None, None)


@pytest.mark.parametrize("model", [GGUF, hugging_face("other/model"), hugging_face("acme/typo")])
def test_a_worker_that_starts_into_a_bad_state_serves_nothing_even_once_that_is_forgotten(model):
    rig = Rig("4.1.0", allowed=["acme/*"])
    rig.desire(model)
    if rig.models.due_load(rig.now):
        rig.fail_load(errors.ModelNotFoundError("no such repository"))

    rig.connect()
    rig.desire("None")

    assert summary(rig) == (0, "AttemptedAndNotAppliable", None)
    assert rig.models.due_load(rig.now + 3600) is None
    rig.desire("None")
    assert rig.start_load() == ModelChoice("configured")


def test_a_refused_state_does_not_undo_a_swap_under_way():
    rig = Rig.serving("4.1.0", allowed=["acme/*"])
    rig.desire(NEXT)
    choice = rig.start_load()

    rig.desire(hugging_face("other/model"))
    rig.load(choice)

    assert summary(rig) == (2, "AttemptedAndNotAppliable", "acme/next")
    assert "--allow-model" in rig.status["issues"][1]["SlotCannotStart"]["error"]


def test_a_states_parameters_wait_for_its_model():
    rig = Rig.serving("4.1.0")
    rig.desire(GGUF, context_size=10)
    rig.desire(NEXT, context_size=20)
    assert rig.max_prompt_tokens == 8192
    rig.load()
    assert rig.max_prompt_tokens == 20


@every_release
def test_a_balancer_that_forgot_changes_no_parameter_but_an_operator_can(release):
    rig = Rig.serving(release)
    rig.desire("None", context_size=20)

    rig.connect()
    rig.desire("None")
    assert rig.max_prompt_tokens == 20

    rig.desire("None")
    assert rig.max_prompt_tokens == 8192


def test_an_unreadable_state_costs_nothing_on_a_new_connection_either():
    rig = Rig.serving("4.1.0")
    rig.connect()
    rig.desire(NEXT, from_a_later_release=1)
    assert summary(rig) == (2, "AttemptedAndNotAppliable", "configured")


def test_a_draining_worker_starts_no_swap():
    rig = Rig.serving("4.1.0")
    rig.models.leave()
    rig.desire(NEXT)
    assert rig.models.due_load(rig.now) is None


@pytest.mark.parametrize(("own", "expected"), [(None, 512), (256, 256), (2048, 512)])
def test_the_smaller_image_limit_wins(own, expected):
    rig = Rig.serving("4.1.0")
    rig.desire(image_resize_to_fit=512)
    job = Job("text", (), images=(Image(b"", ("images", 0)),), max_image_side=own)

    assert rig.models.with_limits(job).max_image_side == expected
    assert rig.models.with_limits(Job("text", ())).max_image_side is None


def test_a_projection_changes_nothing():
    rig = Rig.serving("4.1.0")
    frame = rig.balancer.set_state()
    projection = frame.replace('projection": "None"', 'projection": {"LocalToAgent": "/mmproj.gguf"}')
    assert projection != frame

    rig.deliver(projection)

    assert (*summary(rig), rig.status["issues"]) == (2, "Applied", "configured", [])


@pytest.mark.parametrize(("seconds_apart", "gives_up"), [(3000, True), (4000, False)])
def test_a_third_fault_in_a_row_is_the_last_unless_they_are_far_apart(seconds_apart, gives_up):
    rig = Rig.serving("4.1.0", heartbeat=1000)
    for _ in range(2):
        rig.models.broke_down("hung", rig.now)
        rig.wait(seconds_apart)
        rig.load()
        assert (*summary(rig), rig.status["issues"]) == (2, "Applied", "configured", [])

    rig.models.broke_down("hung", rig.now)

    assert rig.models.has_given_up == gives_up
    assert (rig.models.due_load(rig.now + 60) is None) == gives_up


def test_a_fault_during_a_download_brings_the_old_model_back_first():
    rig = Rig.serving("4.1.0")
    rig.desire(NEXT)
    wanted = rig.start_load()

    rig.models.broke_down("hung", rig.now)
    assert not rig.models.wants(wanted)
    rig.wait(1)
    rig.load()

    assert summary(rig) == (2, "Fresh", "configured")
    assert rig.start_load() == wanted


@pytest.mark.parametrize(
    ("pattern", "name", "revision", "is_allowed"),
    [
        ("acme/*", "acme/model", None, True),
        ("acme/*", "acme-evil/model", None, False),
        ("acme/*", "acme/model", "refs/pr/1", False),
        ("acme/*", "acme/../evil/model", None, False),
        ("acme/*", "acme/..", None, False),
        ("acme/*", "acme/..\\..\\evil", None, False),
        ("acme/model@main", "acme/model", None, True),
        ("acme/model@v*", "acme/model", "v2", True),
        ("acme/model@v*", "acme/model", None, False),
        ("acme/model@v2", "acme/model@v2", None, False),
        ("acme/model@*", "acme/model", None, True),
        ("acme/model@*", "acme/model", "../../evil/model/resolve/main", False),
        ("acme/model@*", "evil/model", "acme/model@v2", False),
        ("*/model", "/model", None, False),
        ("/models/*", "/models/mine/", None, True),
        ("/models/*", "/models/..", None, False),
        ("/models/*", "/models/a/b", None, False),
        ("/models/*/*", "/models/../etc", None, False),
        ("/models/v@2", "/models/v@2", None, True),
    ],
)
def test_allow_model_patterns(pattern, name, revision, is_allowed):
    assert (refusal_of(ModelChoice(name, revision), [pattern]) is None) == is_allowed


def test_the_workers_own_model_is_always_allowed():
    rig = Rig("4.1.0", allowed=["acme/*"])
    rig.desire({"LocalToAgent": "configured"})
    assert rig.start_load() == ModelChoice("configured")
