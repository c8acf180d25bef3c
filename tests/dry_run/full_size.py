"""Graphs of real models' shapes, whose weights are holes in a file: the card never reads them."""

from unittest.mock import patch

from nimble_worker.bench.workload import RANDOM_PREFIX
from nimble_worker.checkpoints.tensors import RandomCheckpoint
from nimble_worker.core.settings import GRAPH_TUNINGS
from nimble_worker.engine import cuda_driver
from nimble_worker.engine.lanes import Engine
from nimble_worker.families.family import Description
from nimble_worker.families.registry import family_from
from nimble_worker.prompts.labels import MAX_PROMPT_TOKENS
from nimble_worker.store.cards import find_card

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
TEXT_ENCODERS = {
    "minilm": find_card("minilm").config | {"num_hidden_layers": 2},
    "mpnet": find_card("mpnet").config | {"num_hidden_layers": 2},
    "deberta": find_card("deberta-zeroshot").config | {"num_hidden_layers": 2},
    "modernbert": {"model_type": "modernbert", "vocab_size": 50368, "num_hidden_layers": 2},
    "distilbert": {
        "model_type": "distilbert",
        "architectures": ["DistilBertForSequenceClassification"],
        "vocab_size": 30522,
        "n_layers": 2,
    },
}
CONFIGS |= TEXT_ENCODERS
CONFIGS["dinov2"] = find_card("dinov2-small").config | {"num_hidden_layers": 2, "image_size": 224}
CONFIGS["vit"] = {"model_type": "vit", "architectures": ["ViTForImageClassification"], "num_hidden_layers": 2}
CONFIGS["lfm2"] = CONFIGS["lfm2-vl"]["text_config"] | {"model_type": "lfm2"}


def write_hollow(folder, name, settings, **changes):
    """Returns the graph that a worker with these settings would load, and its weights' size."""
    family = family_from(CONFIGS[name] | changes)
    target = family.target("cuda", settings.precision, [t for t in GRAPH_TUNINGS if t in settings.tunings])
    longest = MAX_PROMPT_TOKENS if family.layouts == ("labels",) else 8192
    builders = family.graphs(RandomCheckpoint(), target, range(255), longest)
    for file_name, builder in builders.items():
        (folder / file_name).write_bytes(builder.finish().SerializeToString())
        with (folder / builder.weights.name).open("wb") as weights:
            weights.truncate(builder.weights.size)
    spec = family.runner_spec(folder, Description(family.layouts[0], longest), [RANDOM_PREFIX])
    return spec, sum(builder.weights.size for builder in builders.values())


def start(spec, device, settings):
    # The memory is allocated, but gigabytes of zeros are not read into it.
    with patch.object(cuda_driver, "_UPLOAD_CHUNK", 0):
        return Engine(spec, device, lanes=settings.lanes, tunings=settings.tunings)
