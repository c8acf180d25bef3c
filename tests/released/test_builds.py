"""The same checkpoint builds the same files as in the release, under the same key and fingerprint."""

import functools
import shutil

import pytest

from tests.released import builds
from tests.released.builds import BUILDS, CARD_BUILDS, CPU_BUILDS, FAMILIES
from tests.released.rig import recorded

PINS = recorded("builds.json")


@pytest.fixture(scope="module")
def built(cache):
    return functools.cache(lambda name: builds.pull(BUILDS[name], cache))


@pytest.mark.parametrize("name", BUILDS)
def test_a_build_has_the_released_graph_and_weights(built, name):
    assert builds.hashes_in(built(name)) == PINS["files"][name]


@pytest.mark.parametrize("name", BUILDS)
def test_a_build_has_the_released_cache_key(built, cache, name):
    assert built(name) == cache / "built" / PINS["folders"][name]


@pytest.mark.parametrize("name", CPU_BUILDS)
def test_a_build_has_the_released_fingerprint_and_layout_version(cache, name):
    assert builds.fingerprint_of(BUILDS[name], cache) == PINS["fingerprints"][name]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_layout_gives_the_released_tokens(cache, family):
    assert builds.tokens_of(family, cache) == PINS["tokens"][family]


@pytest.mark.parametrize("name", CARD_BUILDS)
def test_a_built_in_model_is_found_where_the_release_cached_it(built, tmp_path, name):
    # Any whole build will do. The hub lacks these models, so another key ends in an error.
    folder = shutil.copytree(built("t5-cpu-int8"), tmp_path / "built" / PINS["folders"][name])
    assert builds.pull(CARD_BUILDS[name], tmp_path) == folder


def test_a_checkpoint_in_a_folder_has_the_released_cache_key(tiny_t5, tmp_path):
    folder = builds.pull({"model": tiny_t5, "device": "cpu", "precision": "fp32"}, tmp_path)
    assert folder.name == f"tiny-t5-cpu-fp32-{builds.folder_key(PINS['folder_key_parts'], tiny_t5)}"
