import json
import shutil

import pytest

from nimble_worker import Classifier, ModelError
from nimble_worker.core.job import job_from
from nimble_worker.core.settings import model_settings
from nimble_worker.store.resolve import open_layout
from tests import tiny_models
from tests.reference_jobs import TICKET
from tests.support import REFERENCE, largest_gap, logits_of

V2 = {"task": "schema_candidate_classification_v2", "prefix_attention": "causal", "lora_rank": 16}


def stating(folder, **contract):
    (folder / "schema_config.json").write_text(json.dumps(V2 | contract))
    return folder


def as_first_release(cache):
    """Its manifests name no model_type."""
    path = next(cache.rglob("nimble-worker.json"))
    manifest = json.loads(path.read_text())
    del manifest["model_type"]
    path.write_text(json.dumps(manifest))
    return path


@pytest.fixture
def v3(tiny_qwen, tmp_path):
    adapter = stating(tiny_models.write_qwen_adapter(tmp_path / "Bespoke-Nimble-9B-v3"))
    shutil.copy(tiny_qwen / "tokenizer.json", adapter)
    return adapter


@pytest.mark.parametrize("place", ["model", "adapter"])
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("prefix_attention", "bidirectional_v1"),
        ("task", "another_task"),
        ("system_prompt", "Pick one."),
        ("prompt_code_sha256", "0" * 64),
        ("candidate_codes", ["1", "2"]),
    ],
)
def test_a_contract_that_is_not_implemented_is_refused_by_name(tmp_path, place, key, value):
    folders = {
        "model": tiny_models.write_qwen(tmp_path / "base"),
        "adapter": tiny_models.write_qwen_adapter(tmp_path / "lora"),
    }
    stating(folders[place], **{key: value})
    with pytest.raises(ModelError, match=rf"{folders[place].name}: schema_config\.json sets {key} to "):
        Classifier(**folders)


def test_the_known_contract_changes_no_answer(tiny_qwen, tmp_path):
    with Classifier(tiny_qwen, adapter=stating(tiny_models.write_qwen_adapter(tmp_path))) as classifier:
        assert largest_gap(logits_of(classifier, TICKET), REFERENCE["tiny-qwen+lora"]["ticket"]) < 1e-3


def test_v3_omits_absent_descriptions_and_takes_longer_prompts(tiny_qwen, tiny_adapter, v3):
    old, new = (
        open_layout(model_settings(model=str(tiny_qwen), adapter=str(adapter)))
        for adapter in (tiny_adapter, v3)
    )
    assert '"value": true, "description": "Yes"}' in old.prompts(job_from(TICKET))[0][0]
    assert '"value": true}' in new.prompts(job_from(TICKET))[0][0]
    assert (old.max_prompt_tokens, new.max_prompt_tokens) == (8192, 32_768)


def test_what_the_first_release_built_under_an_unknown_contract_is_refused(tmp_path, monkeypatch):
    folder = stating(tiny_models.write_qwen(tmp_path / "v4"), prefix_attention="bidirectional_v1")
    with monkeypatch.context() as patch:
        patch.setattr("nimble_worker.families.decoder.stated_contract", lambda _: None)
        Classifier(folder, cache_dir=tmp_path / "cache").close()
    as_first_release(tmp_path / "cache")
    with pytest.raises(ModelError, match="bidirectional_v1"):
        Classifier(folder, cache_dir=tmp_path / "cache")


def test_what_the_first_release_built_of_v3_is_built_again(tiny_qwen, v3, tmp_path, monkeypatch):
    options = {"adapter": v3, "cache_dir": tmp_path / "cache"}
    with monkeypatch.context() as patch:
        patch.setattr("nimble_worker.families.decoder.stated_contract", lambda _: None)
        with Classifier(tiny_qwen, **options) as wrong:
            as_first_release(tmp_path / "cache")
    with Classifier(tiny_qwen, **options) as corrected:
        assert corrected.fingerprint.layout != wrong.fingerprint.layout


def test_what_the_first_release_built_rightly_is_kept(tiny_qwen, tmp_path):
    Classifier(tiny_qwen, cache_dir=tmp_path).close()
    manifest = as_first_release(tmp_path)
    Classifier(tiny_qwen, cache_dir=tmp_path).close()
    assert "model_type" not in json.loads(manifest.read_text())


def test_a_contract_of_another_shape_is_refused(tmp_path):
    folder = tiny_models.write_qwen(tmp_path)
    (folder / "schema_config.json").write_text('{"version": 5, "attention_mode": "bidirectional"}')
    with pytest.raises(ModelError, match="its contract is unknown"):
        Classifier(folder)


def test_a_parent_folder_s_name_selects_no_contract(tmp_path):
    folder = tiny_models.write_qwen(tmp_path / "nimble-9b-v3-comparison" / "base")
    assert open_layout(model_settings(model=str(folder))).max_prompt_tokens == 8192
