"""`doctor` on machines that are broken in each way. The GPUs here are stand-ins."""

import json
import shutil
import socket
from types import SimpleNamespace

import pytest

from nimble_worker import Classifier, DeviceError
from nimble_worker.core.settings import Settings
from nimble_worker.doctor import gpu, installation, room
from nimble_worker.doctor.checks import run_checks
from nimble_worker.doctor.findings import ok
from nimble_worker.engine import cuda_driver, devices
from tests.support import run_command


@pytest.fixture
def findings(monkeypatch, tmp_path, tiny_t5):
    """By check, on a machine with no GPU and an empty cache."""

    def no_driver():
        raise DeviceError("no NVIDIA driver was found (libcuda.so.1); in a container, pass the GPU in")

    def run(**settings):
        defaults = {"model": str(tiny_t5), "cache_dir": str(tmp_path / "cache")}
        return {finding.check: finding for finding in run_checks(Settings(**defaults | settings))}

    monkeypatch.setattr(installation, "check_runtime", lambda: ok("runtime", "it loads"))
    monkeypatch.setattr(cuda_driver, "describe_gpu", no_driver)
    monkeypatch.setattr(gpu, "_PCI_DEVICES", tmp_path / "pci")
    monkeypatch.setattr(room, "memory_free", lambda _: 10**12)
    return run


def doctor(model, **environment):
    done = run_command("doctor", "--json", "--model", model, **environment)
    return done.returncode, {finding["check"]: finding for finding in json.loads(done.stdout)["findings"]}


def test_a_sound_machine_has_no_fault(tiny_t5):
    status, found = doctor(tiny_t5)
    assert status == 0
    assert [found[check]["status"] for check in ("packages", "runtime", "device", "cache")] == ["ok"] * 4
    assert found["answers"]["status"] == "skipped"


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("raise ImportError('libstdc++.so.6: not found')", "libstdc++.so.6: not found"),
        ("import os; os.kill(os.getpid(), 9)", "crashes with signal 9"),
        ("", "has no attribute"),
    ],
)
def test_a_broken_runtime_is_reported_and_the_rest_still_is(tmp_path, tiny_t5, code, cause):
    (tmp_path / "onnxruntime.py").write_text(code)

    status, found = doctor(tiny_t5, PYTHONPATH=str(tmp_path))

    assert (status, found["runtime"]["status"], found["memory"]["status"]) == (1, "fault", "skipped")
    assert cause in found["runtime"]["detail"]
    assert "pip uninstall" in found["runtime"]["repair"]


def test_two_builds_of_the_runtime_clash(monkeypatch, tmp_path):
    for name in ("onnxruntime", "onnxruntime-gpu", "onnxruntime-genai"):
        (folder := tmp_path / f"{name.replace('-', '_')}-1.0.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    monkeypatch.syspath_prepend(tmp_path)

    finding = installation.check_packages()

    assert finding.status == "fault"
    assert "`pip uninstall -y onnxruntime onnxruntime-gpu`" in finding.repair


def test_a_missing_driver_matters_if_cuda_is_asked_for_or_a_card_is_there(findings, tmp_path):
    assert findings()["driver"].status == "skipped"
    assert findings(device="cuda")["driver"].status == "fault"

    (card := tmp_path / "pci" / "0000:01:00.0").mkdir(parents=True)
    (card / "vendor").write_text("0x10de\n")
    (card / "class").write_text("0x030200\n")
    assert findings()["driver"].status == "warning"


def test_a_gpu_that_a_worker_would_pass_over_is_a_fault(findings, monkeypatch):
    for module in (cuda_driver, devices):
        monkeypatch.setattr(module, "describe_gpu", lambda: ("A card", 24 * 10**9))
        monkeypatch.setattr(module, "newest_cuda", lambda: 11)
    runtime = SimpleNamespace(get_available_providers=lambda: [devices.CUDA_PROVIDER], cuda_version="13.0")
    monkeypatch.setattr(devices, "onnxruntime", runtime)

    found = findings()

    assert found["driver"].detail == "A card with 24.0 GB, for CUDA up to 11"
    assert (found["cuda"].status, found["cuda"].repair) == ("fault", "update it")
    assert found["device"].detail.startswith("cpu")


# Nimble has some 8 billion weights in its graph, and so 16 GB in 16 bits.
@pytest.mark.parametrize(("free", "status"), [(12e9, "fault"), (17e9, "warning"), (24e9, "ok")])
def test_nimble_is_weighed_against_free_memory_and_nothing_is_downloaded(
    findings, monkeypatch, tmp_path, free, status
):
    monkeypatch.setattr(room, "memory_free", lambda _: free)
    assert findings(model="nimble")["memory"].status == status
    assert not (tmp_path / "cache").exists()


def test_the_cache_must_hold_the_download_and_the_build(findings, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=20e9))
    cache = findings(model="nimble")["cache"]
    assert cache.status == "fault"
    assert "--cache-dir" in cache.repair


def test_a_built_model_needs_no_space(findings, monkeypatch, tmp_path, tiny_t5):
    Classifier(tiny_t5, device="cpu", cache_dir=tmp_path / "cache").close()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    assert findings()["cache"].status == "ok"


def test_a_cache_that_cannot_be_written_is_a_fault(findings, tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert findings()["cache"].status == "fault"


def test_an_unknown_model_and_an_absent_balancer_are_both_reported(findings):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        found = findings(model="nimbel", management_addr=f"127.0.0.1:{deaf.getsockname()[1]}")

    assert "did you mean nimble?" in found["model"].detail
    assert "Connection refused" in found["balancer"].detail
    assert (found["model"].status, found["balancer"].status) == ("fault", "fault")
