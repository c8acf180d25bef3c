"""Nimble's shapes, with random weights, beside transformers and Flide, as JSON lines: `make bench-gpu`.

Every GPU switch is tried, for its speed, its error and its bits. One that fails is reported, and
the rest go on. The fp32 reference needs a card of 48 GB or more, and the folders 120 GB of disk.
"""

import argparse
import json
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

from benchmarks.harness import PEERS, Ours, Peer, Products, emit, in_own_process, largest_gap, race
from nimble_worker.bench.workload import RANDOM_PREFIX, TokenWorkload
from nimble_worker.core.settings import GPU_TUNINGS
from nimble_worker.engine.cuda_driver import gpu_memory_in_use
from nimble_worker.store.cards import find_card
from tests import tiny_models

SHAPES = ("592+5x24", "2048+20x24", "8000+5x24")
GPU_VARIANTS = [
    {"lanes": 2},
    {"lanes": 3},
    *({"gpu_tuning": name} for name in GPU_TUNINGS if name != "exact-norm"),  # that one is the default
    {"gpu_tuning": "fused-projections,blocks-64,cuda-graphs"},
    {"gpu_tuning": "fused-projections,blocks-64", "lanes": 2},
]
WARM_UPS = CHECKED_JOBS = 2


def run(options, scratch):
    folder, device = scratch / "random", options.device
    config = find_card("nimble").config
    if options.tiny:
        config = tiny_models.QWEN_CONFIG["text_config"] | {"vocab_size": config["vocab_size"]}
    subprocess.run(
        [options.python, PEERS / "random_checkpoint.py", folder, json.dumps(config), device], check=True
    )
    # Token ids are drawn directly. This tokenizer only names the head's rows.
    (folder / "tokenizer.json").write_text(json.dumps(tiny_models.byte_tokenizer()))

    plans = {
        shape: [TokenWorkload.parse(shape).plan(n, RANDOM_PREFIX) for n in range(WARM_UPS + options.jobs)]
        for shape in options.shapes
    }
    ours = partial(Ours, folder, device, cached_prefixes=[RANDOM_PREFIX], cache_dir=scratch)
    model, codes, floors = in_own_process(measure_floors, ours, plans)
    emit(device=model, floor_ms=floors)

    peer = {"folder": folder, "codes": codes, "device": device}
    transformers = partial(Peer, options.python, "with_transformers.py", **peer)
    flide = partial(Peer, options.flide_python, "with_flide.py", **peer)
    with closing(transformers()) as reference:
        expected = {
            shape: [reference.score(plan)[1] for plan in jobs[WARM_UPS:][:CHECKED_JOBS]]
            for shape, jobs in plans.items()
        }
    variants = [{}, {"precision": "int8"}, *(GPU_VARIANTS if device == "cuda" else GPU_VARIANTS[:1])]
    contestants = {
        **{f"nimble-worker {json.dumps(variant)}": partial(ours, **variant) for variant in variants},
        "transformers bf16": partial(transformers, dtype="bfloat16"),
        "flide": partial(flide, batch_invariant=False),
        "flide, batch-invariant": partial(flide, batch_invariant=True),
    }
    for name, start in contestants.items():
        try:
            in_own_process(measure, name, start, plans, floors, expected, device)
        except Exception as error:  # a switch that has never run may fail in any way
            emit(runner=name, failed=str(error)[:500])


def measure_floors(start, plans):
    ours = start()
    ours.close()
    products = {"floor": Products(ours)}
    floors = {shape: race(products, jobs, WARM_UPS)[0]["floor"] for shape, jobs in plans.items()}
    return ours.device.model, list(ours.layout.code_ids), floors


def measure(name, start, plans, floors, expected, device):
    with closing(start()) as contestant:
        for shape, jobs in plans.items():
            medians, readings = race({name: contestant}, jobs, WARM_UPS)
            row = {
                "ms": medians[name],
                "over_floor": medians[name] / floors[shape],
                "largest_logit_gap": largest_gap(readings[name][:CHECKED_JOBS], expected[shape]),
            }
            if isinstance(contestant, Ours):
                row |= saturated(contestant, jobs[WARM_UPS:], readings[name], floors[shape])
            emit(
                runner=name,
                shape=shape,
                **row,
                gpu_gb=gpu_memory_in_use() / 1e9 if device == "cuda" else None,
            )


def saturated(ours, plans, alone, floor_ms):
    started = time.perf_counter()
    with ThreadPoolExecutor(2 * ours.engine.lanes) as clients:
        readings = list(clients.map(ours.engine.run, plans))
    ms = 1000 * (time.perf_counter() - started) / len(plans)
    return {"saturated_ms": ms, "saturated_over_floor": ms / floor_ms, "same_bits": readings == alone}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True, help="of an environment with transformers")
    parser.add_argument("--flide-python", required=True, help="of an environment with Flide")
    parser.add_argument("--jobs", type=int, default=18)
    parser.add_argument("--shapes", nargs="+", default=SHAPES)
    parser.add_argument("--device", default="cuda", help="cpu, with --tiny, tries this script without a GPU")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--scratch", help="where the checkpoint and the built models go")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as directory:
        run(arguments, Path(directory))
