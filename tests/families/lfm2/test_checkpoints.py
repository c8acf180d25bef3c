"""The spellings that LFM2 checkpoints come in, and the folders that are built from them."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from nimble_worker import Classifier, ModelError, SettingsError
from nimble_worker.bench.local import LocalSubject
from nimble_worker.bench.workload import TokenWorkload
from nimble_worker.checkpoints.files import ignore_progress
from nimble_worker.core.settings import model_settings
from nimble_worker.families.registry import family_from
from nimble_worker.store.exports import export_build
from tests.lfm2_jobs import gap_to_transformers, logits_for
from tests.support import largest_gap
from tests.tiny_lfm2 import TEXT_CONFIG, VL_CONFIG, write_tiny_lfm2_vl
from tests.tiny_models import noise

THREE_LAYERS = VL_CONFIG["vision_config"] | {"num_hidden_layers": 3}


@pytest.fixture
def checkpoint(tmp_path):
    return write_tiny_lfm2_vl(tmp_path / "checkpoint")


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    root = tmp_path_factory.mktemp("lfm2")
    settings = model_settings(model=write_tiny_lfm2_vl(root / "checkpoint"), precision="fp32")
    export_build(settings, "cpu", root / "built", ignore_progress)
    shutil.rmtree(root / "checkpoint")
    return root / "built"


def edit_json(path, *dropped, **changes):
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in dropped}
    path.write_text(json.dumps(kept | changes))


def edit_tensors(folder, changes):
    tensors = load_file(folder / "model.safetensors")
    save_file(
        tensors | {name: change(tensors[name]) for name, change in changes.items()},
        folder / "model.safetensors",
    )


def gap(folder):
    with Classifier(folder, device="cpu") as classifier:
        return gap_to_transformers(classifier, "vision", "a strip")


def fingerprint(folder):
    with Classifier(folder, device="cpu") as classifier:
        return classifier.fingerprint


@pytest.mark.parametrize(
    ("settings", "mlp_size", "precision"),
    [
        # LFM2-350M, LFM2-1.2B and LFM2-2.6B, with the widths of their published tensors.
        ({"hidden_size": 1024, "block_ff_dim": 6656, "num_hidden_layers": 16}, 4608, "fp32"),
        ({"hidden_size": 2048, "intermediate_size": 12288, "num_hidden_layers": 16}, 8192, "fp32"),
        (
            {
                "hidden_size": 2048,
                "block_ff_dim": 10752,
                "block_auto_adjust_ff_dim": False,
                "num_hidden_layers": 30,
            },
            10752,
            "fp16",
        ),
    ],
)
def test_a_config_gives_the_width_of_the_mlp_and_the_precision(settings, mlp_size, precision):
    config = family_from({"model_type": "lfm2", "vocab_size": 65536, "num_attention_heads": 16, **settings})
    assert (config.mlp_size, config.target("cpu", "auto", ()).precision) == (mlp_size, precision)


def test_a_config_as_transformers_5_writes_it_is_read(tmp_path):
    folder = write_tiny_lfm2_vl(tmp_path, tower="model.vision_tower")
    text = {k: v for k, v in TEXT_CONFIG.items() if k not in ("block_ff_dim", "full_attn_idxs", "rope_theta")}
    text |= {
        "intermediate_size": 130,
        "layer_types": ["conv", "full_attention"] * 2 + ["conv"],
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
        "tie_word_embeddings": True,
    }
    edit_json(folder / "config.json", text_config=text)
    assert gap(folder) < 1e-3


def test_a_config_of_the_first_release_is_read_and_stops_at_its_feature_layer(tmp_path):
    folder = write_tiny_lfm2_vl(tmp_path, vision_config=THREE_LAYERS, vision_feature_layer=-2)
    assert gap(folder) > 0.01, "transformers' lfm2_vl runs every layer that is there"
    edit_json(folder / "config.json", "image_token_id", model_type="lfm2-vl", image_token_index=396)
    assert gap(folder) < 1e-3


def test_a_tower_may_lack_only_the_layers_past_its_feature_layer(checkpoint):
    edit_json(checkpoint / "config.json", vision_config=THREE_LAYERS)
    with pytest.raises(ModelError, match=r"no tensor model.vision_tower.encoder.layers.2"):
        gap(checkpoint)
    edit_json(checkpoint / "config.json", vision_feature_layer=-2)
    assert gap(checkpoint) < 1e-3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"projector_hidden_act": "relu"}, "config.json: projector_hidden_act"),
        ({"projector_hidden_size": 81}, r"linear_1.weight has the shape \[80, 192\]"),
        ({"vision_config": {"num_patches": 250}}, "num_patches must be a square"),
        ({"text_config": TEXT_CONFIG | {"layer_types": ["conv"]}}, "layer_types must name each"),
        ({"text_config": TEXT_CONFIG | {"conv_bias": True}}, "no tensor model.layers.0.conv.conv.bias"),
        ({"text_config": None}, "config.json"),
        ({"tie_embedding": False}, "no tensor lm_head.weight"),
    ],
)
def test_a_config_that_is_not_the_checkpoint_s_is_refused(checkpoint, changes, message):
    edit_json(checkpoint / "config.json", **changes)
    with pytest.raises(ModelError, match=message):
        gap(checkpoint)


def test_an_adapter_is_merged_into_the_tower_and_the_convolutions(checkpoint, tmp_path):
    modules = {
        "model.vision_tower.vision_model.encoder.layers.0.mlp.fc1": (72, 48),
        "model.multi_modal_projector.linear_2": (64, 80),
        "model.language_model.layers.0.conv.in_proj": (192, 64),
    }
    factors, merges = {}, {}
    for module, (height, width) in modules.items():
        down, up = (noise(module, *shape, dtype=np.float32) for shape in ((2, width), (height, 2)))
        factors |= {f"base_model.model.{module}.lora_{x}.weight": t for x, t in (("A", down), ("B", up))}
        merges[f"{module}.weight"] = lambda base, change=4 * up @ down: base.astype(np.float32) + change
    (adapter := tmp_path / "lora").mkdir()
    save_file(factors, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text(json.dumps({"r": 2, "lora_alpha": 8}))
    with Classifier(checkpoint, adapter=adapter, device="cpu") as classifier:
        adapted = logits_for(classifier, "a strip")
    edit_tensors(checkpoint, merges)
    with Classifier(checkpoint, device="cpu") as classifier:
        assert largest_gap(adapted, logits_for(classifier, "a strip")) < 1e-4


def test_the_fingerprint_follows_the_tower_s_weights_and_the_chat_template(checkpoint):
    first = fingerprint(checkpoint)
    edit_tensors(checkpoint, {"model.multi_modal_projector.linear_2.bias": np.negative})
    assert fingerprint(checkpoint).weights != first.weights
    template = checkpoint / "chat_template.jinja"
    template.write_text("Hello. " + template.read_text())
    assert fingerprint(checkpoint).layout != first.layout


def test_a_built_folder_needs_nothing_else(exported):
    assert gap(exported) < 1e-3
    with pytest.raises(SettingsError, match="takes the layout chat, not nimble"):
        Classifier(exported, layout="nimble")


@pytest.mark.parametrize("name", ["vision.bin", "vision.onnx", "contract.json"])
def test_a_damaged_file_of_a_built_folder_is_refused(exported, tmp_path, name):
    folder = shutil.copytree(exported, tmp_path / "copy")
    data = bytearray((folder / name).read_bytes())
    data[len(data) // 2] ^= 1
    (folder / name).write_bytes(data)
    with pytest.raises(ModelError, match=f"{name} has changed"):
        gap(folder)


def test_a_manifest_must_hash_the_tower(exported, tmp_path):
    folder = shutil.copytree(exported, tmp_path / "copy")
    edit_json(folder / "nimble-worker.json", "vision_weights")
    with pytest.raises(ModelError, match=r"no hash for vision\.bin"):
        gap(folder)


def test_a_folder_of_another_family_keeps_its_files_and_its_fingerprint(tiny_llama, tmp_path):
    export_build(model_settings(model=tiny_llama, precision="fp32"), "cpu", tmp_path, ignore_progress)
    manifest = json.loads((tmp_path / "nimble-worker.json").read_text())
    assert list(manifest)[-4:] == ["max_prompt_tokens", "graph", "weights", "tokenizer"]
    found = fingerprint(tmp_path)
    assert (found.graph, found.weights) == tuple(
        manifest[name]["sha256"][:16] for name in ("graph", "weights")
    )


def test_bench_builds_random_weights_from_the_config_alone(checkpoint):
    (checkpoint / "model.safetensors").unlink()
    subject = LocalSubject(model_settings(model=checkpoint, device="cpu"), TokenWorkload.parse("300+2x8"))
    with subject.built(ignore_progress, random_weights=True) as built, subject.loaded(built) as (prepare, _):
        (rows,) = prepare(0)()
        subject.floor(built)(0)()
    assert built.spec.prefill_tokens == 256
    assert len(rows) == 2
    assert np.isfinite(rows).all()
