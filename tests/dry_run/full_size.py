"""Graphs of real models' shapes, whose weights are holes in a file: the card never reads them."""

from unittest.mock import patch

from nimble_worker.bench.workload import RANDOM_OPENING
from nimble_worker.checkpoints.tensors import RandomCheckpoint
from nimble_worker.engine import cuda_driver
from nimble_worker.engine.lanes import Engine, Graph
from nimble_worker.families.registry import architecture_from
from nimble_worker.families.t5.graph import T5Config
from nimble_worker.prompts.labels import MAX_PROMPT_TOKENS
from nimble_worker.store.build import graphs_for
from nimble_worker.store.built import GRAPH_FILE, VISION_GRAPH_FILE, VisionGraph
from nimble_worker.store.cards import find_card
from nimble_worker.store.recipe import Recipe
from nimble_worker.store.resolve import target_for

CONFIGS = {
    "nimble": find_card("nimble").config,
    "flan-t5-base": find_card("flan-t5-base").config,
    # SmolLM2-360M's layers, and LFM2-VL-1.6B's, but fewer of them.
    "llama": {
        "model_type": "llama",
        "vocab_size": 49152,
        "hidden_size": 960,
        "intermediate_size": 2560,
        "num_hidden_layers": 2,
        "num_attention_heads": 15,
        "num_key_value_heads": 5,
    },
    "lfm2-vl": {
        "model_type": "lfm2_vl",
        "text_config": {
            "vocab_size": 65536,
            "hidden_size": 2048,
            "num_hidden_layers": 3,
            "full_attn_idxs": [1],
            "num_attention_heads": 32,
        },
        "vision_config": {
            "hidden_size": 1152,
            "intermediate_size": 4304,
            "num_hidden_layers": 2,
            "num_attention_heads": 16,
        },
    },
}
CONFIGS["lfm2"] = CONFIGS["lfm2-vl"]["text_config"] | {"model_type": "lfm2"}


def write_hollow(folder, name, settings, **changes):
    """Returns the graph that a worker with these settings would load, and its weights' size."""
    architecture = architecture_from(CONFIGS[name] | changes)
    target = target_for(Recipe(name, architecture, weights=None), settings, "cuda")
    is_t5 = isinstance(architecture, T5Config)
    longest = MAX_PROMPT_TOKENS if is_t5 else 8192
    builders = graphs_for(architecture, RandomCheckpoint(), target, range(255), longest)
    for file_name, builder in builders.items():
        (folder / file_name).write_bytes(builder.finish().SerializeToString())
        with (folder / builder.weights.name).open("wb") as weights:
            weights.truncate(builder.weights.size)
    graph = Graph(
        folder / GRAPH_FILE,
        "encoder-decoder" if is_t5 else "decoder",
        longest,
        [] if is_t5 else [RANDOM_OPENING],
        vision=VisionGraph(folder / VISION_GRAPH_FILE, 256) if VISION_GRAPH_FILE in builders else None,
    )
    return graph, sum(builder.weights.size for builder in builders.values())


def start(graph, device, settings):
    # The memory is allocated, but gigabytes of zeros are not read into it.
    with patch.object(cuda_driver, "_UPLOAD_CHUNK", 0):
        return Engine(graph, device, lanes=settings.lanes, tunings=settings.tunings)
