"""w8a8 came after 033b5bf. Its builds are pinned too, since caches and stored results depend on them."""

import hashlib

import pytest

from tests.released import builds

# For each family: its folder in the cache, and a hash of its files' hashes.
PINS = {
    "llama": ("tiny-llama-cpu-w8a8-7ccf19eab3b87b21", "52584755c865f4aa"),
    "qwen": ("tiny-qwen-cpu-w8a8-7bd683a6e21ab28b", "445a66ebdc9d774c"),
    "qwen+lora": ("tiny-qwen+tiny-lora-cpu-w8a8-15594b523a58e870", "8068b02793e6f632"),
    "t5": ("tiny-t5-cpu-w8a8-ac77697bcec78035", "f78b6490bca16cb0"),
    "lfm2": ("tiny-lfm2-cpu-w8a8-1d525d853c29c826", "225b4393d7c945b7"),
    "lfm2-vl": ("tiny-lfm2-vl-cpu-w8a8-5c00570250586bf5", "5146e2895bd2788a"),
}


@pytest.mark.parametrize("family", builds.FAMILIES)
def test_any_machine_builds_the_same_bytes_under_the_same_key(cache, family):
    folder = builds.pull(builds.FAMILIES[family] | {"precision": "w8a8"}, cache)
    digest = hashlib.sha256("".join(builds.hashes_in(folder).values()).encode()).hexdigest()[:16]
    assert (folder.name, digest) == PINS[family]
