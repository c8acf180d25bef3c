import hashlib
import os
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import constants

from nimble_worker import Classifier, SettingsError
from nimble_worker.checkpoints.files import ignore_progress
from nimble_worker.core.errors import CorruptModelError, DownloadError, ModelAccessError, ModelNotFoundError
from nimble_worker.store.cards import Card, Pin
from nimble_worker.store.hub import HubSource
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
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("NIMBLE_CACHE_DIR", str(tmp_path / "cache"))
        yield server


@pytest.fixture
def load(tmp_path):
    return lambda model, **options: Classifier(model, device="cpu", cache_dir=tmp_path / "cache", **options)


@pytest.fixture
def source(hub, tmp_path):
    """Makes sources of a repository that has one file of 4 MB, `large`, and another of 2 MB, `other`."""
    hub.repositories["test/files"] = folder = tmp_path / "files"
    folder.mkdir()
    (folder / "large").write_bytes(os.urandom(4_000_000))
    (folder / "other").write_bytes(os.urandom(2_000_000))
    pin = Pin(repository="test/files", revision=hub.commit)
    return lambda on_progress=ignore_progress: HubSource(pin, "large", tmp_path / "cache/hub", on_progress)


@pytest.fixture(params=["GET", "XET"])
def transport(request, hub, monkeypatch, tmp_path):
    hub.uses_xet, hub.slow = request.param == "XET", ("large", "other")
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 2**18)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet"))
    return request.param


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


class CancelledError(Exception):
    pass


def cancel(progress):
    raise CancelledError


def partial_files(tmp_path):
    return list((tmp_path / "cache/hub").glob("*/blobs/*.incomplete"))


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


def test_a_download_killed_halfway_is_finished_by_the_next_start(hub, load, tmp_path):
    hub.stall_on = "model.safetensors"
    with subprocess.Popen(
        command("pull", "--model", "test/llama"), env=os.environ, stderr=subprocess.DEVNULL
    ) as pull:
        assert hub.stalled.wait(60)
        pull.kill()
    hub.stall_on = None
    assert partial_files(tmp_path)
    with load("test/llama") as classifier:
        assert largest_gap(logits_of(classifier, TICKET), REFERENCE["tiny-llama"]["ticket"]) < 1e-3
    assert not partial_files(tmp_path)


def test_a_missing_repository_and_a_cold_cache_offline_are_told_apart(hub, load):
    with pytest.raises(ModelNotFoundError, match="test/none is neither a folder nor on Hugging Face"):
        load("test/none")
    offline = run_command("pull", "--model", "test/llama", HF_HUB_OFFLINE="1")
    assert offline.returncode == 1
    assert "not in the cache and could not be downloaded" in offline.stderr


def test_a_cancelled_download_hangs_up_and_can_be_started_again(hub, source, transport, tmp_path):
    with pytest.raises(CancelledError):
        source(cancel).find("large")
    assert hub.hung_up.wait(10)
    assert (transport, "large") in hub.requests
    assert not partial_files(tmp_path)
    hub.slow = ()
    assert source().find("large").read_bytes() == (tmp_path / "files/large").read_bytes()


def test_a_cancelled_download_does_not_fail_another(source, transport, tmp_path):
    has_begun = threading.Event()
    with ThreadPoolExecutor() as pool:
        wanted = pool.submit(source(lambda _: has_begun.set()).find, "large")
        assert has_begun.wait(10)
        with pytest.raises(CancelledError):
            source(cancel).find("other")
        assert wanted.exception() is None
    assert wanted.result().read_bytes() == (tmp_path / "files/large").read_bytes()


def test_progress_is_one_count_that_rises_to_the_file_s_size(hub, source, transport):
    seen = []
    source(seen.append).find("other")
    assert (transport, "other") in hub.requests
    assert [progress.done for progress in seen] == sorted(progress.done for progress in seen)
    assert {progress.total for progress in seen} == {seen[-1].done} == {2_000_000}


def test_a_warm_start_deletes_partial_files_except_those_still_being_written(hub, source, tmp_path):
    source().find("other")
    hub.stall_on = "large"
    with ThreadPoolExecutor() as pool:
        running = pool.submit(source().find, "large")
        try:
            assert hub.stalled.wait(10)
            (live,) = partial_files(tmp_path)
            live.with_name(f"{'0' * 64}.1234abcd.incomplete").touch()
            source().find("other")
            assert partial_files(tmp_path) == [live]
        finally:
            hub.stall_on = None
            hub.finished.set()
    assert running.result().stat().st_size == 4_000_000


def test_offline_an_optional_file_that_is_not_cached_counts_as_absent(
    hub, load, tmp_path, monkeypatch, caplog
):
    load("test/qwen", adapter="test/lora").close()
    for markers in (tmp_path / "cache/hub").glob("*/.no_exist"):  # as `hf download` leaves a cache
        shutil.rmtree(markers)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with load("test/qwen", adapter="test/lora", precision="fp16") as classifier:
        assert largest_gap(logits_of(classifier, TICKET), REFERENCE["tiny-qwen+lora"]["ticket"]) < 0.05
    assert "tokenizer.json" in [record.file for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize("name", ["tokenizer.json", "model.safetensors"])
def test_offline_a_required_file_that_is_not_cached_is_a_failed_download(
    hub, load, tmp_path, monkeypatch, name
):
    load("test/llama").close()
    next((tmp_path / "cache/hub").glob(f"*/snapshots/*/{name}")).unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(DownloadError, match=f"{name} of test/llama is not in the cache"):
        load("test/llama", precision="fp16")


def test_offline_an_optional_file_that_the_card_lists_is_not_done_without(hub, card, load, monkeypatch):
    card.adapter.probable_sha256["tokenizer.json"] = "0" * 64
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(DownloadError, match=r"tokenizer\.json of test/lora is not in the cache"):
        load("tiny")


@pytest.mark.parametrize(
    ("status", "code", "reason", "token", "kind", "says"),
    [
        (401, None, "Invalid username or password.", None, ModelNotFoundError, "private, set HF_TOKEN"),
        (404, "RepoNotFound", "Repository not found", "hf_mine", ModelNotFoundError, "neither a folder nor"),
        (404, "RevisionNotFound", "Invalid rev id", None, ModelNotFoundError, "has no revision"),
        (404, None, None, None, ModelNotFoundError, "its large was not found"),
        (401, None, "Invalid credentials in Authorization header", "hf_mine", ModelAccessError, "rejected"),
        (401, None, "The token has expired", "hf_mine", ModelAccessError, "rejected"),
        (401, "GatedRepo", "Access is restricted.", None, ModelAccessError, "is gated; set HF_TOKEN"),
        (403, "GatedRepo", "Your request is awaiting a review.", "hf_mine", ModelAccessError, "is gated"),
        (403, None, "Access to this resource is disabled.", "hf_mine", ModelAccessError, "refused"),
        (403, None, None, None, ModelAccessError, "refused"),
        (402, "EgressLimitReached", "Over the limit", "hf_mine", DownloadError, "could not be downloaded"),
    ],
)  # fmt: skip
def test_a_refusal_names_the_endpoint_the_status_the_reason_and_whether_a_token_was_sent(
    hub, source, monkeypatch, status, code, reason, token, kind, says
):
    headers = {"X-Error-Code": code, "X-Error-Message": reason}
    hub.refusal = status, {header: value for header, value in headers.items() if value}
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", token is None)
    monkeypatch.setenv("HF_TOKEN", "hf_mine")
    with pytest.raises(kind, match=says) as refusal:
        source().find("large")
    message, sent = str(refusal.value), "with a token" if token else "without a token"
    assert f"127.0.0.1:{hub.server_port} answered {status} to a request {sent}: {reason or ''}" in message
    assert ("set HF_TOKEN" in message) == ("set HF_TOKEN" in says)
    assert "hf_mine" not in message


def test_a_mirror_s_bare_404_for_an_optional_file_means_that_it_is_absent(hub, load):
    hub.is_mirror = True
    with load("test/qwen", adapter="test/lora") as classifier:
        assert largest_gap(logits_of(classifier, TICKET), REFERENCE["tiny-qwen+lora"]["ticket"]) < 1e-3
    assert ("HEAD", "schema_config.json") in hub.requests


def test_offline_a_nimble_whose_contract_is_not_cached_is_not_guessed(
    hub, load, tiny_qwen, monkeypatch, tmp_path
):
    hub.repositories["test/Nimble-v9"] = tiny_qwen
    load("test/Nimble-v9").close()
    shutil.rmtree(tmp_path / "cache/built")
    next((tmp_path / "cache").rglob(".no_exist/*/schema_config.json")).unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(DownloadError, match=r"schema_config\.json of test/Nimble-v9 is not in the cache"):
        load("test/Nimble-v9")
