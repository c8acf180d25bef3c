"""The library and the commands, on a card that computes nothing."""

import json
import os
import subprocess
import sys
from contextlib import closing

import pytest

from nimble_worker.engine.runtime import RUNTIME_VERSION
from tests.rigs.listener import Listener
from tests.store.ollaya_bundle import write_bundle
from tests.support import command, run_command
from tests.tiny_lfm2 import write_tiny_lfm2_vl

pytestmark = pytest.mark.dry_run

REFUSAL = "Dry-run card failed the known-answer test"


@pytest.fixture
def machine(libraries):
    return libraries.environment()


def doctor(model, machine):
    done = run_command("doctor", "--json", "--device", "cuda", "--model", model, **machine)
    assert done.returncode == 1, done.stderr
    return {finding["check"]: finding for finding in json.loads(done.stdout)["findings"]}


def test_the_library_raises_a_device_error(machine, tiny_qwen):
    arguments = [sys.executable, "-c", f"import nimble_worker; nimble_worker.Classifier({str(tiny_qwen)!r})"]
    done = subprocess.run(arguments, env=os.environ | machine, capture_output=True, text=True)
    assert f"DeviceError: {REFUSAL}" in done.stderr


@pytest.mark.parametrize("name", ["classify", "batch", "serve"])
def test_a_command_ends_with_the_error_and_does_not_take_the_cpu(machine, tiny_t5, tmp_path, name):
    (tmp_path / "rows.csv").write_text("text\nMy parcel never came.\n")
    flags = {
        "classify": ["My parcel never came.", "-q", "triage"],
        "batch": [tmp_path / "rows.csv", "-q", "triage", "--output", tmp_path / "out.csv"],
        "serve": ["--addr", "127.0.0.1:0"],
    }
    arguments = command(name, *flags[name], "--model", tiny_t5)
    done = subprocess.run(arguments, env=os.environ | machine, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (1, "")
    assert REFUSAL in done.stderr


def test_an_agent_offers_no_slots_and_reports_the_error(machine, tiny_qwen):
    with closing(Listener()) as listener:
        arguments = command("agent", "--management-addr", listener.management, "--model", tiny_qwen)
        agent = subprocess.Popen(arguments, env=os.environ | machine)
        try:
            peer = listener.greet()
            issues = peer.until(lambda: peer.status["issues"])
        finally:
            agent.kill()
            agent.wait()
    assert REFUSAL in json.dumps(issues)
    assert peer.slots_shown == [0]


@pytest.mark.parametrize("kind", ["built folder", "bundle"])
def test_a_finished_model_is_tested_too(machine, tiny_llama, tmp_path, kind):
    folder = tmp_path / "finished"
    if kind == "bundle":
        write_bundle(folder, tiny_llama, tmp_path / "blob")
    else:
        run_command(
            "pull", "--model", write_tiny_lfm2_vl(tmp_path / "vl"), "--device", "cuda", "--output", folder
        )
    assert REFUSAL in run_command("classify", "Hello.", "-q", "triage", "--model", folder, **machine).stderr
    assert REFUSAL in doctor(folder, machine)["answers"]["detail"]


def test_doctor_finds_the_wrong_answers_of_a_card_that_is_otherwise_sound(machine):
    found = doctor("nimble", machine)
    assert [found[check]["status"] for check in ("driver", "cuda", "answers")] == ["ok", "ok", "fault"]
    assert REFUSAL in found["answers"]["detail"]
    assert found["answers"]["repair"].startswith("check the card")


@pytest.mark.parametrize(("capability", "named"), [(70, "7.0"), (100, "10.0")])
def test_doctor_names_a_card_that_has_no_kernels(libraries, tiny_t5, capability, named):
    cuda = doctor(tiny_t5, libraries.environment(capability))["cuda"]
    assert cuda["status"] == "fault"
    assert cuda["detail"].startswith(f"Dry-run card has compute capability {named}")


def test_doctor_names_a_missing_cudnn(libraries, tiny_t5):
    answers = doctor(tiny_t5, libraries.environment(cudnn=False))["answers"]
    assert answers["detail"] == "this model needs cuDNN 9, which is missing"
    assert "`cuda` extra" in answers["repair"]


def test_the_fingerprint_has_the_libraries_on_cuda_only(on_card, tiny_llama):
    calls = [("load_untested", {"model": str(tiny_llama), "device": device}) for device in ("cuda", "cpu")]
    cuda, cpu = (loaded["runtime"] for loaded in on_card(calls))
    assert (cpu, cuda) == (RUNTIME_VERSION, f"{RUNTIME_VERSION}, cuBLAS 13.1.2, cuDNN 9.12.3")


def test_a_classifier_takes_the_largest_job_s_memory_at_load_and_may_lack_cudnn(on_card, tiny_llama):
    (loaded,) = on_card([("load_untested", {"model": str(tiny_llama)})], cudnn=False)
    assert loaded == {"runtime": f"{RUNTIME_VERSION}, cuBLAS 13.1.2, no cuDNN", "growth": 0}
