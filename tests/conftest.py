import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

import nimble_worker  # noqa: F401 (turns telemetry off before any test imports ONNX Runtime)
from tests import tiny_models

pytest_plugins = ["tests.rigs.fixtures", "tests.rigs.own_models"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("FAIL_ON_SKIP"):
        report.outcome = "failed"
        report.longrepr = f"FAIL_ON_SKIP is set, and this test skipped: {report.longrepr[-1]}"
    return report


@pytest.fixture(scope="session", autouse=True)
def _own_settings_and_store(tmp_path_factory):
    """Built models go to a scratch folder. Downloads still go to Hugging Face's own cache."""
    from huggingface_hub import constants

    with pytest.MonkeyPatch.context() as patch:
        for variable in [name for name in os.environ if name.startswith("NIMBLE_")]:
            patch.delenv(variable)
        patch.setenv("HF_HOME", constants.HF_HOME)
        patch.setenv("NIMBLE_DEVICE", "cpu")
        patch.setenv("XDG_CACHE_HOME", str(cache := tmp_path_factory.mktemp("cache")))
        yield
    shutil.rmtree(cache)


@pytest.fixture(scope="session")
def shared():
    """Outside data that is not part of the repository."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "nimble" / "prompt-goldens.jsonl").is_file():
        pytest.skip("the reference data in ../shared is absent")
    return folder


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return tiny_models.write_llama(tmp_path_factory.mktemp("models") / "tiny-llama")


@pytest.fixture(scope="session")
def tiny_qwen(tmp_path_factory):
    return tiny_models.write_qwen(tmp_path_factory.mktemp("models") / "tiny-qwen")


@pytest.fixture(scope="session")
def tiny_adapter(tmp_path_factory):
    return tiny_models.write_qwen_adapter(tmp_path_factory.mktemp("models") / "tiny-lora")


@pytest.fixture(scope="session")
def tiny_t5(tmp_path_factory):
    return tiny_models.write_t5(tmp_path_factory.mktemp("models") / "tiny-t5")


@pytest.fixture(scope="session")
def real_model():
    """Loads a pretrained model once for all tests. They skip where it cannot be downloaded."""
    from nimble_worker import Classifier
    from nimble_worker.core.errors import DownloadError

    loaded = {}

    def load(name="flan-t5-base", precision="auto", layout=None):
        if (key := (name, precision, layout)) not in loaded:
            try:
                loaded[key] = Classifier(name, device="cpu", precision=precision, layout=layout)
            except DownloadError as error:
                pytest.skip(str(error))
        return loaded[key]

    yield load
    for classifier in loaded.values():
        classifier.close()
