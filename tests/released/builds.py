"""The builds that are pinned, and what is read from each. The recorder and the tests share it."""

import hashlib
import json
from pathlib import Path

from nimble_worker import Classifier
from tests.released.rig import JOB, as_flags, portable, run

FAMILIES = {
    "llama": {"model": "tiny/llama"},
    "qwen": {"model": "tiny/qwen"},
    "qwen+lora": {"model": "tiny/qwen", "adapter": "tiny/lora"},
    "t5": {"model": "tiny/t5"},
    "lfm2": {"model": "tiny/lfm2"},
    "lfm2-vl": {"model": "tiny/lfm2-vl"},
}


def _builds(name, model, *, is_decoder, is_qwen):
    """Precisions and Qwen3.5's norm are spelled out, as what a default stands for may change."""
    for device in ("cpu", "cuda"):
        tuning = {"gpu_tuning": "exact-norm"} if is_qwen and device == "cuda" else {}
        for precision in ("fp32", "fp16", "int8"):
            if not (is_decoder and (device, precision) == ("cuda", "fp32")):
                yield (
                    f"{name}-{device}-{precision}",
                    model | tuning | {"device": device, "precision": precision},
                )


BUILDS = {
    build: settings
    for name, model in FAMILIES.items()
    for build, settings in _builds(name, model, is_decoder=name != "t5", is_qwen="qwen" in name)
}
BUILDS["llama-cuda-fp16-fused"] = BUILDS["llama-cuda-fp16"] | {"gpu_tuning": "fused-projections"}
CPU_BUILDS = [name for name, settings in BUILDS.items() if settings["device"] == "cpu"]
CARD_BUILDS = {
    **dict(_builds("flan-t5-base", {"model": "flan-t5-base"}, is_decoder=False, is_qwen=False)),
    **dict(_builds("nimble", {"model": "nimble"}, is_decoder=True, is_qwen=True)),
}


def pull(settings, cache):
    return Path(run("pull", *as_flags(settings), "--cache-dir", cache).strip())


def hashes_in(folder):
    """Of the files that a fingerprint is made from. The manifest may gain fields."""
    paths = sorted(path for path in folder.iterdir() if path.name != "nimble-worker.json")
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}


def fingerprint_of(settings, cache):
    with Classifier(**settings, threads=1, cache_dir=cache) as classifier:
        return portable(classifier.fingerprint.model_dump())


def tokens_of(family, cache):
    job = cache / "job.json"
    job.write_text(json.dumps(JOB))
    shown = json.loads(
        run("prompt", "--job", job, "--json", *as_flags(FAMILIES[family]), "--cache-dir", cache)
    )
    return hashlib.sha256(json.dumps(shown["token_ids"]).encode()).hexdigest()


def folder_key(parts, folder):
    """The release's key for a checkpoint in a folder, which cannot be written down as a constant."""
    stats = [(path.name, path.stat()) for path in sorted(folder.iterdir())]
    files = [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]
    return hashlib.sha256(json.dumps([*parts, repr([str(folder.resolve()), *files])]).encode()).hexdigest()[
        :16
    ]
