"""A start reads the weights once for their hash, and finds any damage."""

import os

import pytest

from nimble_worker import Classifier
from nimble_worker.checkpoints import files
from nimble_worker.checkpoints.files import ignore_progress
from nimble_worker.core.errors import CorruptModelError
from nimble_worker.core.settings import model_settings
from nimble_worker.worker.preparation import prepare
from tests.support import run_command


@pytest.fixture
def built(tiny_t5, tmp_path):
    assert run_command("pull", "--model", tiny_t5, "--output", tmp_path).returncode == 0
    return tmp_path


@pytest.fixture
def names(monkeypatch):
    """Of the files that were read for their hash."""
    hashed, names = files._hashed, []
    monkeypatch.setattr(files, "_hashed", lambda path, *rest: names.append(path.name) or hashed(path, *rest))
    return names


def test_a_preparation_s_hash_expires(built, names, monkeypatch):
    monkeypatch.setattr(files, "_HANDED_ON_SECONDS", 0)
    prepare(model_settings(model=built), ignore_progress)
    Classifier(built).close()
    assert names.count("weights.bin") == 2


def test_a_load_takes_over_the_hash_of_its_preparation_and_a_later_load_does_not(built, names):
    prepare(model_settings(model=built), ignore_progress)
    Classifier(built).close()
    assert names.count("weights.bin") == 1
    Classifier(built).close()
    assert names.count("weights.bin") == 2


def test_weights_damaged_after_their_preparation_are_found(built):
    weights = built / "weights.bin"
    before = weights.stat()
    prepare(model_settings(model=built), ignore_progress)
    weights.write_bytes(weights.read_bytes()[::-1])
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(CorruptModelError, match=r"weights\.bin has changed"):
        Classifier(built)
