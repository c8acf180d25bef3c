"""On a CPU a text has the same bits alone and in any company. `make compare-encoders` checks real weights."""

import random
from contextlib import closing

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from nimble_worker.checkpoints.files import ignore_progress
from nimble_worker.engine.devices import Device, choose_device
from nimble_worker.engine.lanes import Engine
from nimble_worker.families.family import Description
from nimble_worker.families.miniature import VOCABULARY, MiniatureCheckpoint
from nimble_worker.families.registry import family_from
from nimble_worker.graph.builder import Target
from nimble_worker.prompts.plan import Plan, Tree
from nimble_worker.store.build import write_graphs
from nimble_worker.store.cards import find_card
from tests.families.encoders.rig import built
from tests.tiny_encoders import LABELS, write_encoder

CPU = choose_device("cpu")
# Wide enough that ONNX Runtime shares a product among its threads, and no multiple of a vector's lanes.
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 132, "intermediate_size": 300, "num_hidden_layers": 2}
MODELS = {
    "mean": {"model_type": "bert", "num_attention_heads": 3},
    "relative bias": {"model_type": "mpnet", "num_attention_heads": 2},
    "distances": find_card("deberta-zeroshot").config | SIZES,
    "local attention": {"model_type": "modernbert", "num_attention_heads": 2},
    "classes": {"model_type": "bert", "architectures": ["BertForSequenceClassification"], "num_labels": 5},
}


def spec_of(folder, model, precision):
    family = family_from(SIZES | MODELS[model])
    graphs = family.graphs(MiniatureCheckpoint(), Target("cpu", precision), (), 512)
    write_graphs(graphs, folder, model, ignore_progress)
    return family.runner_spec(folder, Description(family.layouts[0], 512), ())


def bits(engine, trees):
    return [rows[0].tobytes() for rows in engine.run(Plan(tuple(trees)))]


@pytest.mark.parametrize("precision", ["fp32", "w8a8"])
@pytest.mark.parametrize("model", MODELS)
def test_a_sequence_has_the_same_bits_in_any_company_and_on_any_threads(tmp_path, model, precision):
    spec, draw = spec_of(tmp_path, model, precision), random.Random(0)
    lengths = [1, 2, 15, 16, 17, 32, 33, 140, 141, *draw.choices(range(3, 17), k=35)]
    trees = [Tree(tuple(draw.choices(range(VOCABULARY), k=length)), ((),)) for length in lengths]
    assert spec.packed_tokens(CPU)
    with closing(Engine(spec, CPU, threads=1)) as engine:
        alone = {tree: bits(engine, [tree])[0] for tree in trees}
    assert len(set(alone.values())) == len(trees)
    for threads in (1, 2, 3):
        with closing(Engine(spec, CPU, threads=threads)) as engine:
            for company in (draw.sample(trees, count) for count in (1, 2, 7, len(trees))):
                assert bits(engine, company) == [alone[tree] for tree in company]


@pytest.mark.parametrize(("precision", "kind"), [("fp16", "cpu"), ("int8", "cpu"), ("fp32", "cuda")])
def test_no_other_precision_or_device_packs_jobs(tmp_path, precision, kind):
    assert spec_of(tmp_path, "mean", precision).packed_tokens(Device(kind, "any")) == 0


@pytest.mark.parametrize("precision", ["fp32", "w8a8"])
def test_a_damaged_token_spoils_its_own_sequence_and_no_neighbour(tmp_path, precision):
    path = write_encoder(tmp_path, labels=LABELS) / "model.safetensors"
    tensors = load_file(path)
    tensors["bert.embeddings.word_embeddings.weight"][9, 5] = np.nan
    save_file(tensors, path)
    spoilt, sound = Tree((2, 7, 9, 3), ((),)), Tree((2, 8, 3), ((),))
    with closing(Engine(built(tmp_path, precision=precision).spec, CPU, threads=1)) as engine:
        assert np.isnan(engine.run(Plan((spoilt,)))).all()
        assert bits(engine, [spoilt, sound, spoilt])[1] == bits(engine, [sound])[0]
