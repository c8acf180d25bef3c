import json
import logging
import shutil

import numpy as np
import onnxruntime
import pytest
from safetensors.numpy import load_file, save_file

from nimble_worker import Classifier, DeviceError, ScoringError, SettingsError
from nimble_worker.core.settings import GPU_TUNINGS, model_settings
from nimble_worker.engine import cuda_driver, devices
from nimble_worker.store.recipe import recipe_for
from nimble_worker.store.resolve import target_for
from tests import tiny_models
from tests.engine import cuda_stand_in
from tests.reference_jobs import JOBS, TICKET
from tests.support import REFERENCE, largest_gap, logits_of, run_command

FP16_TOLERANCE = 0.05


@pytest.fixture
def on_stand_in(monkeypatch, tmp_path):
    """Loads a model with a short context, as the stand-in's cost grows with it."""
    cuda_stand_in.install(monkeypatch)

    def load(model, context=1500, **options):
        folder = shutil.copytree(model, tmp_path / "model", dirs_exist_ok=True)
        config = json.loads((folder / "config.json").read_text())
        config.get("text_config", config)["max_position_embeddings"] = context
        (folder / "config.json").write_text(json.dumps(config))
        return Classifier(folder, cache_dir=tmp_path, **options)

    return load


def test_llama_gives_the_logits_of_transformers(on_stand_in, tiny_llama):
    with on_stand_in(tiny_llama) as classifier:
        assert classifier.fingerprint.precision == "fp16"
        assert largest_gap(logits_of(classifier, TICKET), REFERENCE["tiny-llama"]["ticket"]) < FP16_TOLERANCE


@pytest.mark.parametrize("tuning", [None, *(name for name in GPU_TUNINGS if name != "exact-norm")])
def test_nimble_s_architecture_gives_the_logits_of_transformers_whatever_ran_before(
    on_stand_in, tiny_qwen, tiny_adapter, tuning
):
    same_shape = TICKET | {"state": TICKET["state"][::-1]}
    with on_stand_in(tiny_qwen, adapter=tiny_adapter, gpu_tuning=tuning) as classifier:
        other, first = logits_of(classifier, same_shape), logits_of(classifier, TICKET)
        assert largest_gap(first, REFERENCE["tiny-qwen+lora"]["ticket"]) < FP16_TOLERANCE
        classifier.warm_up()
        assert logits_of(classifier, same_shape) == other != first


def test_exact_norm_is_the_default_for_qwen_on_cuda_and_nowhere_else(tiny_qwen, tiny_llama):
    def tunings(model, device, **flags):
        settings = model_settings(model=model, **flags)
        return target_for(recipe_for(settings), settings, device).tunings

    assert (
        tunings(tiny_qwen, "cuda") == tunings(tiny_qwen, "cuda", gpu_tuning="exact-norm") == ("exact-norm",)
    )
    assert tunings(tiny_qwen, "cpu") == tunings(tiny_llama, "cuda") == ()


def test_a_job_in_pieces_gives_the_logits_of_transformers(on_stand_in, tiny_qwen, tiny_adapter):
    with on_stand_in(tiny_qwen, context=7000, adapter=tiny_adapter) as classifier:
        found = logits_of(classifier, JOBS["many questions"])
    assert largest_gap(found, REFERENCE["tiny-qwen+lora"]["many questions"]) < FP16_TOLERANCE


def test_lanes_share_the_weights_and_give_the_same_bits(on_stand_in, tiny_qwen):
    with on_stand_in(tiny_qwen, lanes=3) as classifier:
        results = [future.result() for future in [classifier.submit(TICKET) for _ in range(6)]]
    assert len({result.to_json() for result in results}) == 1


def test_t5_gives_the_logits_of_transformers(on_stand_in, tiny_t5):
    with on_stand_in(tiny_t5) as classifier:
        assert largest_gap(logits_of(classifier, TICKET), REFERENCE["tiny-t5"]["ticket"]) < 1e-3


def test_a_nan_left_in_the_blocks_does_not_reach_the_next_job(on_stand_in, tmp_path):
    model = tiny_models.write_llama(tmp_path / "poisoned")
    tensors = load_file(model / "model.safetensors")
    tensors["model.embed_tokens.weight"][tiny_models.byte_tokenizer()["model"]["vocab"]["~"]] = np.nan
    save_file(tensors, model / "model.safetensors")
    with on_stand_in(model) as classifier:
        before = logits_of(classifier, TICKET)
        with pytest.raises(ScoringError, match="NaN"):
            classifier.classify("~" * 300, TICKET["questions"])
        assert logits_of(classifier, TICKET) == before


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_the_real_cuda_graph_passes_onnx_runtime_s_own_type_and_shape_checks(tiny_qwen, tmp_path, precision):
    done = run_command(
        "pull", "--model", tiny_qwen, "--device", "cuda", "--precision", precision, "--output", tmp_path
    )
    assert done.returncode == 0, done.stderr
    # Kernels are looked for only after every node has been checked against its operator's schema.
    with pytest.raises(Exception, match=r"NOT_IMPLEMENTED.*(SwiGLU|PagedAttention)"):
        onnxruntime.InferenceSession(tmp_path / "graph.onnx", providers=["CPUExecutionProvider"])


def test_asking_for_cuda_without_it_says_what_is_missing(monkeypatch, tiny_llama):
    monkeypatch.setattr(cuda_driver, "_LIBRARY", "libno-such-driver.so")
    cuda_driver._driver.cache_clear()
    with pytest.raises(DeviceError, match="ask for CUDA, but no NVIDIA driver was found"):
        Classifier(tiny_llama, device="cuda")


def test_a_gpu_that_cannot_be_used_is_not_passed_over_in_silence(monkeypatch, caplog):
    monkeypatch.setattr(devices, "_first_gpu", lambda: cuda_stand_in.DEVICE)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    assert devices.choose_device("auto").kind == "cpu"
    assert "onnxruntime-gpu" in caplog.records[0].reason


def test_the_default_model_on_a_large_gpu_mentions_nimble(monkeypatch, caplog):
    cuda_stand_in.install(monkeypatch)
    monkeypatch.setattr("nimble_worker.worker.startup.open_model", lambda *_: 1 / 0)
    with caplog.at_level(logging.INFO, "nimble_worker"), pytest.raises(ZeroDivisionError):
        Classifier()
    assert caplog.records[0].use == "--model nimble"


def test_gpu_tunings_are_refused_on_a_cpu(tiny_llama):
    with pytest.raises(SettingsError, match="CUDA only"):
        Classifier(tiny_llama, device="cpu", gpu_tuning="cuda-graphs")
