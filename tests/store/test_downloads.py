import hashlib
import os
import shutil
import subprocess

import pytest
from huggingface_hub import constants

from nimble_worker import Classifier, SettingsError
from nimble_worker.core.errors import CorruptModelError, ModelNotFoundError
from nimble_worker.store.cards import Card, Pin
from tests import tiny_models
from tests.lfm2_jobs import gap_to_transformers
from tests.reference_jobs import TICKET
from tests.store.fake_hub import serving
from tests.support import REFERENCE, command, largest_gap, logits_of, run_command
from tests.tiny_lfm2 import write_tiny_lfm2_vl


@pytest.fixture
def hub(monkeypatch, tmp_path, tiny_llama, tiny_qwen, tiny_adapter):
    with serving({"test/llama": tiny_llama, "test/qwen": tiny_qwen, "test/lora": tiny_adapter}) as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
        monkeypatch.setenv("NIMBLE_CACHE_DIR", str(tmp_path / "cache"))
        yield server


@pytest.fixture
def load(tmp_path):
    return lambda model, **options: Classifier(model, device="cpu", cache_dir=tmp_path / "cache", **options)


@pytest.fixture
def card(monkeypatch, tiny_qwen, tiny_adapter):
    """Shaped like Nimble's: a sharded base, an adapter, a temperature, and known hashes."""

    def pin(repository, folder):
        hashes = {f.name: hashlib.sha256(f.read_bytes()).hexdigest() for f in folder.glob("*.safetensors*")}
        return Pin(repository=repository, revision="a" * 40, sha256=hashes)

    weights, adapter = pin("test/qwen", tiny_qwen), pin("test/lora", tiny_adapter)
    card = Card(
        name="tiny", temperature=2.0, weights=weights, adapter=adapter, config=tiny_models.QWEN_CONFIG
    )
    monkeypatch.setattr("nimble_worker.store.cards.cards", lambda: (card,))
    return card


def test_lfm2_vl_is_fetched_by_name_and_then_needs_no_network(hub, load, tmp_path):
    hub.repositories["test/lfm2-vl"] = write_tiny_lfm2_vl(tmp_path / "published")
    load("test/lfm2-vl").close()
    hub.requests.clear()
    for precision in ("fp32", "fp16"):  # the second is built anew, from the download
        with load("test/lfm2-vl", precision=precision) as classifier:
            assert gap_to_transformers(classifier, "vision", "a strip") < 1e-3
    assert hub.requests == []


def test_a_card_is_downloaded_with_progress_merged_and_calibrated(hub, card, load):
    seen = []
    with load("tiny", on_progress=seen.append) as classifier:
        assert largest_gap(logits_of(classifier, TICKET), REFERENCE["tiny-qwen+lora"]["ticket"]) < 1e-3
        no, yes = REFERENCE["tiny-qwen+lora"]["ticket"]["refund"]
        refund = classifier.classify(**TICKET).answers["refund"]
    assert refund.noul == pytest.approx(1 / (1 + 2.718281828 ** ((no - yes) / 2)), abs=1e-3)
    finished = {(p.stage, p.name) for p in seen if p.done == p.total}
    assert {
        ("build", "tiny"),
        *((s, n) for s in ("download", "verify") for n in card.weights.sha256),
    } <= finished


def test_a_card_needs_neither_the_hub_nor_its_downloads_once_built(hub, card, load, tmp_path):
    load("tiny").close()
    hub.requests.clear()
    shutil.rmtree(tmp_path / "cache/hub")
    with load("test/lora") as classifier:
        assert (classifier.name, hub.requests) == ("tiny", [])


def test_a_file_with_the_wrong_hash_is_refused(hub, card, load, tmp_path):
    card.adapter.sha256["adapter_model.safetensors"] = "0" * 64
    with pytest.raises(CorruptModelError, match=r"adapter_model\.safetensors of test/lora has the SHA-256"):
        load("tiny")
    assert not list((tmp_path / "cache/built").glob("*/*"))


def test_a_download_damaged_on_disk_is_fetched_again(hub, card, load, tmp_path):
    load("tiny").close()
    (damaged,) = (tmp_path / "cache/hub").glob("*/snapshots/*/adapter_model.safetensors")
    damaged.resolve().chmod(0o644)
    damaged.write_bytes(b"noise")
    with load("tiny", precision="fp16") as classifier:
        assert largest_gap(logits_of(classifier, TICKET), REFERENCE["tiny-qwen+lora"]["ticket"]) < 0.05


def test_a_hash_that_is_only_probable_warns(hub, card, load, caplog):
    card.weights.probable_sha256["tokenizer.json"] = "0" * 64
    load("tiny").close()
    assert [record.file for record in caplog.records if record.levelname == "WARNING"] == ["tokenizer.json"]


def test_an_adapter_for_the_base_is_not_stacked_on_the_card_s_own(hub, card, load, tmp_path):
    adapter = tiny_models.write_qwen_adapter(tmp_path / "mine", base_model_name_or_path="test/qwen")
    with pytest.raises(SettingsError, match="use --model test/qwen"):
        load("tiny", adapter=adapter)


def test_a_warm_cache_asks_nothing_of_the_hub_even_for_another_precision(hub, load):
    load("test/qwen", adapter="test/lora").close()
    hub.requests.clear()
    load("test/qwen", adapter="test/lora", precision="int8").close()
    assert hub.requests == []


def test_a_branch_moves_only_on_pull(hub, load, tmp_path):
    with load("test/llama") as before:
        hub.commit, hub.repositories["test/llama"] = "b" * 40, hub.repositories["test/qwen"]
    with load("test/llama") as restarted:
        assert run_command("pull", "--model", "test/llama").returncode == 0
    with load("test/llama") as pulled:
        assert before.fingerprint == restarted.fingerprint != pulled.fingerprint


def test_a_download_killed_halfway_is_finished_by_the_next_start(hub, load):
    hub.stall_on = "model.safetensors"
    with subprocess.Popen(
        command("pull", "--model", "test/llama"), env=os.environ, stderr=subprocess.DEVNULL
    ) as pull:
        assert hub.stalled.wait(60)
        pull.kill()
    hub.stall_on = None
    with load("test/llama") as classifier:
        assert largest_gap(logits_of(classifier, TICKET), REFERENCE["tiny-llama"]["ticket"]) < 1e-3


def test_a_missing_repository_and_a_cold_cache_offline_are_told_apart(hub, load):
    with pytest.raises(ModelNotFoundError, match="test/none is neither a folder nor on Hugging Face"):
        load("test/none")
    offline = run_command("pull", "--model", "test/llama", HF_HUB_OFFLINE="1")
    assert offline.returncode == 1
    assert "not in the cache and could not be downloaded" in offline.stderr
