import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from nimble_worker import Classifier, DeviceError, ModelError, SettingsError
from nimble_worker.checkpoints.tensors import RandomCheckpoint
from nimble_worker.engine import cuda_driver
from nimble_worker.families.registry import family_from
from nimble_worker.store.cards import find_card
from tests import tiny_models
from tests.reference_jobs import TICKET
from tests.support import REFERENCE, command, largest_gap, logits_of, run_command

KILLED_WHILE_BUILDING = """
import os, signal, sys
from nimble_worker import Classifier
def die(progress):
    if progress.stage == "build" and progress.done > progress.total / 2:
        os.kill(os.getpid(), signal.SIGKILL)
Classifier(sys.argv[1], cache_dir=sys.argv[2], device="cpu", on_progress=die)
"""


def gap_of(model, **options):
    with Classifier(model, device="cpu", **options) as classifier:
        return largest_gap(logits_of(classifier, TICKET), REFERENCE["tiny-llama"]["ticket"])


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(path, change):
    tensors = load_file(path)
    change(tensors)
    save_file(tensors, path)


@pytest.fixture(scope="module")
def exported(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export") / "carried"
    assert run_command("pull", "--model", tiny_llama, "--output", folder).stdout.strip() == str(folder)
    return folder


def test_a_build_killed_halfway_leaves_nothing_that_looks_whole(tiny_llama, tmp_path):
    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_BUILDING, tiny_llama, tmp_path])
    assert killed.returncode == -signal.SIGKILL
    assert not list(tmp_path.rglob("nimble-worker.json"))
    assert gap_of(tiny_llama, cache_dir=tmp_path) < 1e-3
    assert not list(tmp_path.rglob("*.partial"))


def test_workers_that_start_at_once_build_once(tiny_qwen, tmp_path):
    arguments = command("pull", "--model", tiny_qwen, "--cache-dir", tmp_path)
    workers = [
        subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        for _ in range(3)
    ]
    folders, logs = zip(*(worker.communicate() for worker in workers), strict=True)
    assert [worker.returncode for worker in workers] == [0, 0, 0]
    assert len(set(folders)) == 1
    assert sum("later starts reuse it" in log for log in logs) == 1


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: bytes(len(data))])
def test_a_cached_model_that_was_damaged_is_built_again(tiny_llama, tmp_path, damage):
    gap_of(tiny_llama, cache_dir=tmp_path)
    weights = next(tmp_path.rglob("weights.bin"))
    weights.write_bytes(damage(weights.read_bytes()))
    assert gap_of(tiny_llama, cache_dir=tmp_path) < 1e-3


def test_a_model_that_cannot_be_read_is_the_model_s_error():
    with pytest.raises(ModelError, match="cannot read the model"):
        Classifier("x" * 300, device="cpu")


def test_a_folder_that_changed_is_built_again(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    assert gap_of(folder) < 1e-3
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors["model.norm.weight"].fill(0))
    assert gap_of(folder) > 0.1


def test_an_exported_folder_runs_alone_writes_nothing_and_has_the_same_fingerprint(
    exported, tiny_llama, tmp_path
):
    carried = shutil.copytree(exported, tmp_path / "elsewhere")
    before = {path: path.stat().st_mtime_ns for path in (tmp_path, *tmp_path.rglob("*"))}
    with (
        Classifier(carried, cache_dir=tmp_path / "cache") as moved,
        Classifier(tiny_llama, device="cpu") as original,
    ):
        assert moved.classify(**TICKET) == original.classify(**TICKET)
    assert before == {path: path.stat().st_mtime_ns for path in (tmp_path, *tmp_path.rglob("*"))}


def test_an_exported_folder_that_was_copied_badly_is_refused(exported, tmp_path):
    carried = shutil.copytree(exported, tmp_path / "elsewhere")
    with (carried / "weights.bin").open("r+b") as weights:
        weights.write(b"flipped")
    with pytest.raises(ModelError, match=r"weights\.bin has changed"):
        Classifier(carried)


def test_a_folder_built_for_cuda_never_runs_on_the_cpu_instead(exported, tmp_path, monkeypatch):
    carried = shutil.copytree(exported, tmp_path / "elsewhere")
    edit_json(carried / "nimble-worker.json", device="cuda")
    monkeypatch.setattr(cuda_driver, "_LIBRARY", "libno-such-driver.so")
    cuda_driver._driver.cache_clear()
    with pytest.raises(DeviceError, match="no NVIDIA driver"):
        Classifier(carried)
    with pytest.raises(SettingsError, match="was built for cuda"):
        Classifier(carried, device="cpu")


def test_pull_overwrites_nothing(exported, tiny_qwen):
    done = run_command("pull", "--model", tiny_qwen, "--output", exported)
    assert (done.returncode, "not an empty folder" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: edit_json(f / "config.json", model_type="mamba"), "'mamba' is not one of .*llama"),
        (lambda f: edit_json(f / "config.json", hidden_act="gelu"), "hidden_act"),
        (lambda f: edit_json(f / "config.json", rope_scaling={"type": "yarn"}), "rope_type"),
        (lambda f: edit_json(f / "config.json", quantization_config={"bits": 4}), "quantized"),
        (lambda f: edit_json(f / "config.json", num_hidden_layers=3), "no tensor model.layers.2"),
        (lambda f: edit_json(f / "config.json", intermediate_size=8), r"shape \[96, 64\], where \[8, 64\]"),
        (lambda f: (f / "config.json").write_text("{"), "not valid JSON"),
        (lambda f: (f / "tokenizer.json").write_text("{}"), "not a usable tokenizer"),
        (
            lambda f: (f / "model.safetensors").write_bytes(b"version https://git-lfs"),
            "not a whole safetensors",
        ),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "safetensors only"),
    ],
)
def test_a_checkpoint_that_cannot_be_run_faithfully_is_refused(tiny_llama, tmp_path, spoil, message):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    spoil(folder)
    with pytest.raises(ModelError, match=message):
        Classifier(folder, device="cpu")


def test_an_index_cannot_name_a_file_outside_its_folder(tiny_qwen, tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_qwen, tmp_path / "model")
    edit_json(
        folder / "model.safetensors.index.json", weight_map={"x": str(tiny_llama / "model.safetensors")}
    )
    with pytest.raises(ModelError, match="beside the index"):
        Classifier(folder, device="cpu")


def test_a_weight_too_large_for_fp16_is_refused(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    edit_tensors(folder / "model.safetensors", lambda t: t["model.layers.0.mlp.up_proj.weight"].fill(1e6))
    with pytest.raises(ModelError, match=r"up_proj.*too large for float16"):
        Classifier(folder, device="cpu", precision="fp16")


@pytest.mark.parametrize(
    ("options", "extra", "message"),
    [
        ({"use_dora": True}, [], "use_dora"),
        ({"init_lora_weights": "pissa_niter_4"}, [], "pissa"),
        ({}, ["base_model.model.lm_head.weight"], "not a LoRA factor"),
        (
            {},
            [f"base_model.model.model.layers.9.mlp.up_proj.lora_{f}.weight" for f in "AB"],
            "another base model",
        ),
    ],
)
def test_no_part_of_an_adapter_is_left_out_in_silence(tiny_qwen, tmp_path, options, extra, message):
    adapter = tiny_models.write_qwen_adapter(tmp_path / "lora", **options)
    added = {name: np.ones((4, 4), np.float32) for name in extra}
    edit_tensors(adapter / "adapter_model.safetensors", lambda tensors: tensors.update(added))
    with pytest.raises(ModelError, match=message):
        Classifier(tiny_qwen, adapter=adapter, device="cpu")


@pytest.mark.parametrize(
    ("model", "device", "precision"),
    [
        ("flan-t5-base", "cpu", "fp32"),
        ("flan-t5-base", "cuda", "fp32"),
        ("nimble", "cpu", "fp16"),
        ("nimble", "cuda", "fp16"),
    ],
)
def test_small_models_run_from_fp32_and_large_ones_stay_in_16_bits(model, device, precision):
    assert family_from(find_card(model).config).target(device, "auto", ()).precision == precision


def test_nimble_s_card_describes_the_published_number_of_parameters():
    class Counting:
        total = 0

        def __contains__(self, name):
            return not name.endswith(".bias")

        def matrix(self, name, height, width):
            self.total += height * width
            return RandomCheckpoint().matrix(name, height, width)

        def array(self, name, *shape):
            self.total += int(np.prod(shape))
            return np.zeros(shape, np.float32)

    family_from(find_card("nimble").config).read(checkpoint := Counting())
    assert checkpoint.total == 8_953_803_264


def test_a_repository_that_ran_before_its_card_keeps_its_name_and_its_cache():
    assert find_card("flan-t5-large").weights.repository == "google/flan-t5-large"
    assert find_card("google/flan-t5-large") is None
    assert find_card("Google/FLAN-T5-base").name == "flan-t5-base"
