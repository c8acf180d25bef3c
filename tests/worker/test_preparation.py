import pytest

from nimble_worker.checkpoints.files import ignore_progress
from nimble_worker.core.settings import ModelSettings
from nimble_worker.engine.devices import Device
from nimble_worker.engine.memory import memory_free
from nimble_worker.worker import preparation
from nimble_worker.worker.preparation import memory_needed, prepare

CPU, GPU = Device("cpu", "a CPU"), Device("cuda", "a GPU")


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({"memory.max": "1000", "memory.current": "700", "memory.stat": "anon 5\ninactive_file 200"}, 500),
        ({"memory.max": "1000", "memory.current": "1200", "memory.stat": "anon 5"}, 0),
        (
            {
                "memory/memory.limit_in_bytes": "1000",
                "memory/memory.usage_in_bytes": "700",
                "memory/memory.stat": "total_inactive_file 100",
            },
            400,
        ),
    ],
)
def test_a_containers_limit_bounds_the_free_memory(tmp_path, files, free):
    (tmp_path / "memory").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    assert memory_free(CPU, tmp_path) == free


def test_a_container_without_a_limit_has_the_machines_memory(tmp_path):
    for name, text in {"memory.max": "max", "memory.current": "700", "memory.stat": ""}.items():
        (tmp_path / name).write_text(text)
    assert memory_free(CPU, tmp_path) > 10**6


def test_nimble_is_judged_too_large_for_16_gigabytes_unless_it_is_int8():
    assert 16e9 < memory_needed(ModelSettings(model="nimble"), GPU) < 24e9
    assert memory_needed(ModelSettings(model="nimble", precision="int8"), GPU) < 16e9


@pytest.mark.parametrize(("free", "fits"), [(10**11, True), (10**6, False)])
def test_preparing_builds_the_model_and_says_whether_it_fits(tiny_llama, tmp_path, monkeypatch, free, fits):
    monkeypatch.setattr(preparation, "memory_free", lambda _: free)
    settings = ModelSettings(model=str(tiny_llama), device="cpu", cache_dir=str(tmp_path))
    assert prepare(settings, ignore_progress) is fits
    assert list(tmp_path.glob("built/*/weights.bin"))
