import copy
import json

import pytest

from nimble_worker import Classifier
from nimble_worker.checkpoints.sources import FolderSource
from nimble_worker.core.errors import CorruptModelError, ModelError
from nimble_worker.families.family import ModelFiles
from nimble_worker.families.lfm2.contract import Lfm2Contract, read_contract
from nimble_worker.families.lfm2.tiling import Tiling
from nimble_worker.prompts.chat import SYSTEM_PROMPT, Frame
from tests import tiny_lfm2
from tests.images import cases

FRAME = Frame(
    f"<|startoftext|><|im_start|>system\n{SYSTEM_PROMPT}<|im_end|>\n<|im_start|>user\n",
    "<|im_end|>\n<|im_start|>assistant\n",
)


def chunk(name, start, end, conv, attention):
    layers = {"conv_layer_indices": conv, "attention_layer_indices": attention}
    return {"name": name, "start_layer": start, "end_layer": end, **layers}


FIRST, LAST = chunk("a", 0, 2, [0], [1]), chunk("b", 2, 5, [2, 4], [3])
# The tiny checkpoint's card.
META = {
    "context_length": 2000, "prefill_length": 96, "hidden_size": 64, "vocab_size": 1024,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "conv_kernel_size": 3,
    "bos_token_id": 1, "eos_token_id": 7, "pad_token_id": 0, "image_token_id": 396,
    "image_start_token_id": 498, "image_end_token_id": 499, "image_thumbnail_token_id": 497,
    "tile_size": 256, "encoder_patch_size": 16, "downsample_factor": 2, "min_tiles": 2, "max_tiles": 6,
    "use_thumbnail": False, "min_image_tokens": 16, "max_image_tokens": 64, "max_num_patches": 256,
    "vision_hidden_size": 48, "projector_hidden_size": 80, "vision_position_embedding_size": 16,
    "chunk_order": ["a", "b"], "chunks": [LAST, FIRST],
    "layer_types": ["conv", "full_attention", "conv", "full_attention", "conv"],
    "chat_template": tiny_lfm2.CHAT_TEMPLATE + "Answer:",
}  # fmt: skip


@pytest.fixture
def folder(tmp_path):
    return cases.write_processor_files(tmp_path)


def contract_with(folder, files, config=tiny_lfm2.VL_CONFIG):
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return read_contract(ModelFiles(FolderSource(folder)), config)


def test_the_published_card_fits_a_checkpoint_of_its_shapes(folder, shared):
    meta = json.loads((shared / "lfm2-vl" / "meta.json").read_text())
    config = {
        "model_type": "lfm2_vl",
        "projector_hidden_size": 2048,
        "text_config": {
            "hidden_size": 2048,
            "num_hidden_layers": 16,
            "full_attn_idxs": [2, 5, 8, 10, 12, 14],
        },
        "vision_config": {"hidden_size": 1152},
    }
    contract = contract_with(folder, {"meta.json": meta}, config)
    assert (contract.context_length, contract.prefill_length, contract.frame) == (4096, 256, FRAME)
    assert contract.sight.tiling == Tiling()


def test_the_card_outranks_the_checkpoints_files_where_it_speaks(folder):
    contract = contract_with(
        folder,
        {
            "meta.json": META,
            "preprocessor_config.json": {"resample": 3, "max_tiles": 9, "do_image_splitting": False},
        },
    )
    assert (contract.context_length, contract.prefill_length) == (2000, 96)
    assert contract.frame.closing.endswith("assistant\nAnswer:")
    assert contract.sight.tiling == Tiling(
        tile_size=256, max_tiles=6, use_thumbnail=False, min_image_tokens=16, max_image_tokens=64, resample=3
    )
    assert Lfm2Contract.model_validate_json(contract.model_dump_json()) == contract
    assert cases.layout_in(folder).max_prompt_tokens == 2000


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"chunks": [FIRST], "chunk_order": ["a"]}, "chunks cover 2 layers, and layer_types has 5"),
        ({"chunks": [FIRST, chunk("b", 3, 5, [4], [3])]}, "'b' runs from layer 3 to 5; it must start at 2"),
        ({"chunks": [FIRST, chunk("b", 1, 5, [2, 4], [1, 3])]}, "it must start at 2"),
        ({"chunks": [FIRST, chunk("b", 2, 6, [2, 4, 5], [3])]}, "by 5"),
        ({"chunks": [FIRST, chunk("b", 2, 5, [2, 3], [4])]}, r"conv_layer_indices of 'b' must be \[2, 4\]"),
        ({"chunks": [FIRST, chunk("b", 2, 5, [2, 4], [])]}, r"attention_layer_indices of 'b' must be \[3\]"),
        ({"chunk_order": ["b", "a"]}, "it must start at 0"),
        ({"chunk_order": ["a", "a"]}, "chunk_order must name each"),
        ({"layer_types": ["mamba"]}, "layer_types.0: Input should be 'conv' or 'full_attention'"),
        ({"image_end_token_id": 1024}, "image_end_token_id is 1024, outside the vocabulary of 1024"),
        ({"pad_token_id": -1}, "pad_token_id: Input should be greater"),
        ({"image_end_token_id": 498}, "must all differ"),
        ({"prefill_length": 2001}, "prefill_length is above context_length"),
        ({"context_length": True}, "context_length: Input should be a valid integer"),
        ({"num_key_value_heads": 3}, "not a multiple of num_key_value_heads"),
        ({"max_num_patches": 255}, "a tile can have 256"),
        ({"min_tiles": 7}, "min_tiles is above max_tiles"),
        ({"min_image_tokens": 65}, "min_image_tokens is above max_image_tokens"),
        ({"tile_size": 240}, "tile_size is not a multiple"),
        ({"context_length": 5000}, "the checkpoint has 4096 positions"),
    ],
)
def test_an_inconsistent_card_is_refused_with_the_field_at_fault(folder, changes, reason):
    with pytest.raises(CorruptModelError, match=rf"meta\.json.*{reason}"):
        contract_with(folder, {"meta.json": META | changes})


@pytest.mark.parametrize(
    ("part", "key", "value", "field"),
    [
        ("text_config", "hidden_size", 128, "hidden_size"),
        ("text_config", "vocab_size", 2048, "vocab_size"),
        ("text_config", "num_attention_heads", 8, "head_dim"),
        ("text_config", "num_key_value_heads", 4, "num_key_value_heads"),
        ("text_config", "conv_L_cache", 4, "conv_kernel_size"),
        ("text_config", "full_attn_idxs", [1, 4], "layer_types"),
        ("vision_config", "hidden_size", 96, "vision_hidden_size"),
        ("vision_config", "patch_size", 8, "encoder_patch_size"),
        ("vision_config", "num_patches", 64, "vision_position_embedding_size"),
        (None, "projector_hidden_size", 96, "projector_hidden_size"),
        (None, "downsample_factor", 1, "downsample_factor"),
        (None, "image_token_id", 395, "image_token_id"),
        (None, "model_type", "lfm2", "reads text only"),
    ],
)
def test_another_checkpoints_card_is_refused(folder, part, key, value, field):
    config = copy.deepcopy(tiny_lfm2.VL_CONFIG)
    (config[part] if part else config)[key] = value
    with pytest.raises(CorruptModelError, match=rf"is not this checkpoint's card: .*\b{field}"):
        contract_with(folder, {"meta.json": META}, config)


@pytest.mark.parametrize("field", ["bos_token_id", "image_start_token_id", "image_thumbnail_token_id"])
def test_a_cards_ids_must_be_the_tokenizers(folder, field):
    (folder / "meta.json").write_text(json.dumps(META | {field: 20}))
    with pytest.raises(ModelError, match=r"(?=.*tokenizer\.json).*\b20\b"):
        cases.layout_in(folder)


@pytest.mark.parametrize("names", [["meta.json", "A.mlpackage"], ["meta.json"], ["A.mlpackage"]], ids=str)
def test_a_core_ml_export_names_the_checkpoint_to_use(tmp_path, names):
    if "meta.json" in names:
        (tmp_path / "meta.json").write_text(json.dumps(META))
    if "A.mlpackage" in names:
        (tmp_path / "A.mlpackage").mkdir()
    with pytest.raises(ModelError, match=r"is a Core ML export.*--model LiquidAI/LFM2\.5-VL-1\.6B"):
        Classifier(tmp_path)


def test_without_a_card_the_checkpoints_files_speak(folder):
    contract = contract_with(folder, {"processor_config.json": {"image_processor": {"max_tiles": 4}}})
    assert (contract.context_length, contract.frame, contract.sight.tiling) == (
        4096,
        FRAME,
        Tiling(max_tiles=4),
    )
    text_only = contract_with(folder, {}, tiny_lfm2.TEXT_CONFIG | {"max_position_embeddings": 128_000})
    assert (text_only.context_length, text_only.frame, text_only.sight) == (8192, FRAME, None)


def test_the_first_releases_tiling_is_read_from_the_processors_own_settings(folder):
    files = {
        "preprocessor_config.json": {"image_processor_type": "Siglip2ImageProcessor", "max_tiles": 6},
        "processor_config.json": {"max_pixels_tolerance": 1.5, "use_thumbnail": False, "max_tiles": 4},
    }
    tiling = contract_with(folder, files).sight.tiling
    assert tiling == Tiling(max_pixels_tolerance=1.5, use_thumbnail=False, max_tiles=6)


def test_a_processor_that_leaves_out_the_markers_is_refused(folder):
    with pytest.raises(ModelError, match="use_image_special_tokens is False"):
        contract_with(folder, {"processor_config.json": {"use_image_special_tokens": False}})


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("chat_template.json", tiny_lfm2.CHAT_TEMPLATE),
        ("tokenizer_config.json", tiny_lfm2.CHAT_TEMPLATE),
        (
            "tokenizer_config.json",
            [{"name": "tools"}, {"name": "default", "template": tiny_lfm2.CHAT_TEMPLATE}],
        ),
    ],
    ids=["processor", "tokenizer", "named"],
)
def test_a_template_is_found_in_its_older_homes(folder, name, template):
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(ModelError, match="has no chat template"):
        contract_with(folder, {})
    assert contract_with(folder, {name: {"chat_template": template}}).frame == FRAME


@pytest.mark.parametrize(
    "settings", [{"image_mean": [0.4] * 3}, {"resample": 0}, {"encoder_patch_size": 8}, {"max_tiles": 10**6}]
)
def test_a_processor_setting_that_cannot_be_followed_is_refused(folder, settings):
    with pytest.raises(ModelError, match=f"the image processor: {next(iter(settings))}"):
        contract_with(folder, {"preprocessor_config.json": settings})
