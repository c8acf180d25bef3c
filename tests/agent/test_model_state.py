"""Desired states, loads and their statuses, frame by frame."""

import json

import pytest

from nimble_worker.core import errors
from nimble_worker.core.scorer import Progress
from nimble_worker.paddler.model_choice import ModelChoice
from tests.rigs.agent_state import Rig
from tests.rigs.stand_in import RELEASES

every_release = pytest.mark.parametrize("release", RELEASES)


def hugging_face(repo_id, filename="config.json", revision="main"):
    return {"HuggingFace": {"repo_id": repo_id, "filename": filename, "revision": revision}}


def summary(rig):
    return tuple(rig.status[key] for key in ("slots_total", "state_application_status", "model_path"))


@every_release
def test_progress_shows_and_slots_appear_only_once_the_model_is_ready(release):
    rig = Rig(release)
    assert rig.models.due_load(rig.now) is None
    rig.desire()
    choice = rig.start_load()

    rig.models.progress = Progress("download", "model.safetensors", 30, 90)
    rig.flush()
    download = [rig.status[f"download_{key}"] for key in ("filename", "current", "total")]
    assert download == ["model.safetensors", 30, 90]
    assert summary(rig) == (0, "Fresh", None)

    rig.load(choice)
    assert summary(rig) == (2, "Applied", "configured")
    assert (rig.status["download_filename"], rig.status["download_total"]) == (None, 0)


@pytest.mark.parametrize(
    ("model", "choice"),
    [
        ("None", ModelChoice("configured")),
        (hugging_face("acme/model"), ModelChoice("acme/model")),
        (hugging_face("acme/model", revision="v2"), ModelChoice("acme/model", "v2")),
        ({"LocalToAgent": "/models/mine"}, ModelChoice("/models/mine")),
    ],
)
def test_the_first_desired_state_chooses_the_model(model, choice):
    rig = Rig("4.1.0")
    rig.desire(model)
    assert rig.start_load() == choice


@every_release
def test_the_old_model_serves_until_the_new_is_ready_and_a_repeated_state_loads_nothing(release):
    rig = Rig.serving(release)

    rig.desire(hugging_face("acme/next"))
    assert summary(rig) == (2, "Fresh", "configured")
    rig.load()
    rig.desire(hugging_face("acme/next"), temperature=0.1)

    assert summary(rig) == (2, "Applied", "acme/next")
    assert rig.models.due_load(rig.now) is None


@every_release
def test_a_new_connection_offers_the_loaded_model_once_it_has_read_the_state(release):
    rig = Rig(release)
    rig.desire(hugging_face("acme/next"))
    rig.load()

    rig.connect()
    assert rig.status["slots_total"] == 0
    rig.desire("None")

    assert summary(rig) == (2, "Applied", "acme/next")


def test_a_stored_none_undoes_a_swap_under_way():
    rig = Rig.serving("4.1.0")
    rig.desire(hugging_face("acme/next"))
    choice = rig.start_load()

    rig.desire("None")
    rig.load(choice)

    assert summary(rig) == (2, "Applied", "configured")


def test_a_model_that_was_replaced_while_it_loaded_takes_no_jobs():
    rig = Rig("4.1.0")
    rig.desire(hugging_face("acme/first"))
    first = rig.start_load()

    rig.desire(hugging_face("acme/second"))
    rig.load(first)

    assert rig.status["slots_total"] == 0
    assert rig.start_load() == ModelChoice("acme/second")


@every_release
@pytest.mark.parametrize("model", [hugging_face("acme/chat", "chat.gguf"), {"LocalToAgent": "/chat.GGUF"}])
def test_a_gguf_model_is_refused_and_says_to_run_a_second_balancer(release, model):
    rig = Rig.serving(release)

    rig.desire(model)
    assert summary(rig) == (2, "AttemptedAndNotAppliable", "configured")
    assert "second balancer" in rig.status["issues"][1]["SlotCannotStart"]["error"]
    assert rig.models.due_load(rig.now) is None

    rig.desire("None")
    assert (*summary(rig), rig.status["issues"]) == (2, "Applied", "configured", [])


@pytest.mark.parametrize(("file", "advice"), [("chat.gguf", "second balancer"), ("a.bin", "from a URL")])
def test_a_url_is_refused_without_repeating_its_secrets(file, advice):
    rig = Rig.serving("4.0.0")

    rig.desire({"Url": {"url": f"https://me:secret@example.com/{file}?token=secret"}})

    assert advice in json.dumps(rig.status["issues"])
    assert "secret" not in json.dumps(rig.status)


@every_release
@pytest.mark.parametrize(
    ("name", "error", "issue_on_3", "issue_on_4"),
    [
        ("acme/x", errors.ModelNotFoundError, "HuggingFaceModelDoesNotExist", None),
        ("/models/x", errors.ModelNotFoundError, "ModelFileDoesNotExist", None),
        ("acme/x", errors.ModelAccessError, "HuggingFacePermissions", None),
        ("acme/x", errors.DeviceError, "ModelCannotBeLoaded", None),
        ("acme/x", errors.DownloadError, "ModelCannotBeLoaded", "DownloadInterrupted"),
        ("acme/x", errors.CorruptModelError, "ModelCannotBeLoaded", "ModelCacheIsCorrupted"),
    ],
)
def test_a_load_failure_becomes_issues_that_the_release_knows(release, name, error, issue_on_3, issue_on_4):
    rig = Rig.serving(release)
    rig.desire({"LocalToAgent": name})

    rig.fail_load(error("the reason"))

    assert (rig.status["slots_total"], rig.status["model_path"]) == (2, "configured")
    assert rig.status["issues"] == [
        {(release >= "4" and issue_on_4) or issue_on_3: {"model_path": name}},
        {"SlotCannotStart": {"error": "the reason", "slot_index": 0}},
    ]


def test_a_failed_download_is_retried_after_doubling_delays():
    rig = Rig("4.1.0", first_retry=1, longest_load_retry=5)
    rig.desire()
    delays = []
    for _ in range(5):
        rig.fail_load(errors.DownloadError("reset"))
        delays.append(rig.models.next_load_at - rig.now)
        rig.wait(delays[-1])

    assert delays == [1, 2, 4, 5, 5]
    assert rig.status["state_application_status"] == "AttemptedAndRetrying"


def test_a_lasting_failure_waits_for_the_operator_and_none_restores_the_workers_own_model():
    rig = Rig("4.1.0")
    rig.desire(hugging_face("acme/good"))
    rig.load()
    for _ in range(2):
        rig.desire(hugging_face("acme/typo"))
        rig.fail_load(errors.ModelNotFoundError("no such repository"))
        assert rig.models.due_load(rig.now + 3600) is None

    rig.desire("None")
    rig.load()

    assert (*summary(rig), rig.status["issues"]) == (2, "Applied", "configured", [])


@every_release
def test_an_invalid_state_is_reported_by_field_and_changes_nothing(release):
    rig = Rig.serving(release)

    rig.desire(hugging_face("acme/next"), image_resize_to_fit=0)

    assert summary(rig) == (2, "AttemptedAndNotAppliable", "configured")
    assert "inference_parameters.image_resize_to_fit" in rig.status["issues"][0]["SlotCannotStart"]["error"]
    rig.desire()
    assert rig.status["issues"] == []


@pytest.mark.parametrize(("context_size", "limit"), [(100, 100), (0, None)])
def test_context_size_is_the_prompt_limit_and_zero_leaves_it_to_the_model(context_size, limit):
    rig = Rig.serving("3.0.0")
    rig.desire(context_size=context_size)
    assert rig.max_prompt_tokens == limit
