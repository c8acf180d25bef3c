"""LFM2-VL-1.6B's shapes, with random weights, beside transformers, as JSON lines: `make bench-vision`.

Both engines get the same token ids and pixels, so decoding and resizing the image is not timed. The
prompts are real; SmolLM2's tokenizer stands in for the model's. It needs 16 GB of memory and 10 of disk.

A job is a 512 x 512 image and a 50-word ticket (342 tokens), with five questions of 25 to 72 tokens.
transformers repeats the image for each question, so it checks the logits (they agree within 2e-5), and
its time is no fair comparison. The model's meta.json gives neither the tower's depth nor the widths of
the MLPs, so 27 layers, 4,304 and 8,192 are assumed.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from benchmarks.harness import PEERS, Ours, Peer, emit, largest_gap, race
from nimble_worker.bench.workload import TextWorkload
from nimble_worker.core.images import local_images
from nimble_worker.core.question_sets import load_questions
from nimble_worker.core.settings import model_settings
from nimble_worker.engine.cpu import usable_cores
from nimble_worker.prompts.plan import Plan
from nimble_worker.store.recipe import recipe_for
from tests import tiny_lfm2
from tests.lfm2_jobs import picture

STAND_IN_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT_SHAPES = {
    "hidden_size": 2048,
    "block_ff_dim": 12288,
    "block_multiple_of": 256,
    "num_hidden_layers": 16,
    "full_attn_idxs": [2, 5, 8, 10, 12, 14],
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
VISION_SHAPES = {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
}
FIVE, ONE, PEER = "nimble-worker, five questions", "nimble-worker, one question", "transformers, five rows"


class EachAlone:
    """Asks each question in a job of its own, and gives the mean time."""

    def __init__(self, ours):
        self._ours = ours

    def score(self, plan):
        (tree,) = plan.trees
        alone = [Plan((replace(tree, branches=(branch,)),)) for branch in tree.branches]
        return statistics.mean(self._ours.score(job)[0] for job in alone), None


def write_checkpoint(folder, options):
    tokenizer = json.loads(recipe_for(model_settings(model=STAND_IN_TOKENIZER)).tokenizer_file().read_bytes())
    ids, like = tokenizer["model"]["vocab"], tokenizer["added_tokens"][0]
    for token in tiny_lfm2.CONTROL_TOKENS:
        if token not in ids:
            ids[token] = len(ids)
            tokenizer["added_tokens"].append(like | {"id": ids[token], "content": token})
    config = tiny_lfm2.VL_CONFIG | {"image_token_id": ids["<image>"]}
    config["text_config"] = config["text_config"] | {"vocab_size": 65536}
    if not options.tiny:
        config |= {
            "text_config": config["text_config"] | TEXT_SHAPES,
            "vision_config": config["vision_config"] | VISION_SHAPES,
            "projector_hidden_size": 2048,
        }
    script = PEERS / "random_checkpoint.py"
    subprocess.run([options.python, script, folder, json.dumps(config), options.device], check=True)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return tiny_lfm2.write_chat_files(folder)


def run(options, scratch):
    folder = write_checkpoint(scratch / "random", options)
    workload = TextWorkload(load_questions("triage") + load_questions("sentiment"), options.words)
    images = local_images([picture(*options.size)])
    with closing(Ours(folder, options.device, cache_dir=scratch)) as ours:
        plans = [ours.layout.plan(replace(workload.job(n), images=images)) for n in range(options.jobs)]
        (tree,) = plans[0].trees
        dtype = "float32" if ours.model.precision == "fp32" else "bfloat16"
        reads = {"codes": list(ours.layout.code_ids), "device": options.device, "dtype": dtype}
        with closing(Peer(options.python, "with_transformers.py", folder, **reads)) as peer:
            emit(
                device=ours.device.model,
                threads=usable_cores(),
                precision=ours.model.precision,
                peer=f"{peer.version}, {dtype}",
                tiles=len(tree.tiles),
                prefix_tokens=len(tree.prefix),
                branch_tokens=list(map(len, tree.branches)),
                jobs=len(plans),
            )
            for contestant in (ours, peer):
                contestant.score(Plan((replace(tree, branches=tree.branches[:1]),)))
            medians, readings = race({FIVE: ours, ONE: EachAlone(ours), PEER: peer}, plans, warm_ups=0)
    for name, milliseconds in medians.items():
        emit(runner=name, ms=milliseconds)
    emit(
        five_questions_over_one=medians[FIVE] / medians[ONE],
        transformers_over_ours=medians[PEER] / medians[FIVE],
        largest_logit_gap=largest_gap(readings[FIVE], readings[PEER]),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True, help="of an environment with transformers and torchvision")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--size", type=int, nargs=2, default=[512, 512], metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--words", type=int, default=50, help="of the ticket that comes with the image")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--scratch", help="where the checkpoint and the built model go")
    parser.add_argument("--tiny", action="store_true", help="tiny shapes, to try the benchmark itself")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as temporary:
        run(arguments, Path(temporary))
