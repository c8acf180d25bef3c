import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nimble_worker import Classifier
from nimble_worker.checkpoints.files import ignore_progress
from nimble_worker.core.job import job_from
from nimble_worker.core.settings import model_settings
from nimble_worker.engine.devices import Device, choose_device
from nimble_worker.engine.lanes import Engine
from nimble_worker.engine.packing import pack_paged
from nimble_worker.engine.schedule import Limits, largest_runs, limits_for, schedule
from nimble_worker.families.t5.tries import Trie
from nimble_worker.prompts.plan import Plan, Tree
from nimble_worker.store.resolve import open_model
from tests import tiny_models
from tests.reference_jobs import JOBS

limit_sets = st.builds(
    Limits,
    block=st.sampled_from([1, 4, 16]),
    prefix_tokens=st.sampled_from([16, 48]),
    branch_tokens=st.integers(8, 64),
    branches=st.integers(1, 5),
    branch_multiple=st.sampled_from([1, 8]),
)


@st.composite
def trees(draw):
    """Every token is distinct, so one that is lost, repeated or moved shows."""
    opening, body = draw(st.integers(0, 20)), draw(st.integers(1, 120))
    lengths = draw(st.lists(st.integers(1, 30), min_size=1, max_size=9))
    branches = tuple(tuple(range(1000 * n, 1000 * n + length)) for n, length in enumerate(lengths, start=1))
    return Tree(tuple(range(1, opening + body + 1)), branches, opening)


@pytest.mark.parametrize("fixture", ["tiny_llama", "tiny_qwen"])
@pytest.mark.parametrize("job", ["ticket", "long state"])
def test_branches_equal_separate_rows(request, fixture, job):
    model = open_model(model_settings(model=request.getfixturevalue(fixture)), "cpu", ignore_progress)
    engine = Engine(model.spec, choose_device("cpu"))
    plan = model.layout.plan(job_from(JOBS[job]))
    rows = [plan.trees[0].prefix + branch for branch in plan.trees[0].branches]
    separate = engine.run(Plan(tuple(Tree(row[:-1], (row[-1:],)) for row in rows)))
    np.testing.assert_allclose(engine.run(plan)[0], np.concatenate(separate), atol=1e-4, rtol=0)
    engine.close()


def test_an_ordinary_job_is_one_run_that_starts_after_the_stored_opening():
    (run,) = schedule(
        Tree((7,) * 592, ((8,) * 24,) * 5, cached_tokens=80), Limits(block=16, prefix_tokens=8192)
    )
    assert (run.past, len(run.prefix), list(map(len, run.branches))) == (80, 512, [24] * 5)


@given(trees(), limit_sets)
def test_the_runs_spell_out_every_row_within_the_limits(tree, limits):
    seen, rows = tree.prefix[: limits.whole_blocks(tree.cached_tokens)], []
    for run in schedule(tree, limits):
        assert run.past == len(seen)
        assert 0 < len(run.prefix) <= limits.prefix_tokens
        assert 0 < len(run.branches) <= limits.branches
        assert len(run.branches) == 1 or sum(map(len, run.branches)) <= limits.branch_tokens
        if run.advances:
            seen += run.prefix
        else:
            rows += [seen + run.prefix + branch for branch in run.branches]
    assert rows == [tree.prefix + branch for branch in tree.branches]


@given(st.integers(0, 90), st.integers(4, 6000), st.integers(1, 70))
def test_no_part_on_a_cpu_is_the_single_token_that_threads_could_move(opening, body, questions):
    tree = Tree((7,) * (opening + body), ((8,) * 10,) * questions, opening)
    assert min(len(run.prefix) for run in schedule(tree, limits_for(Device("cpu", ""), frozenset()))) > 1


@given(trees(), limit_sets)
def test_each_branch_finds_its_own_row_through_its_block_table(tree, limits):
    stored = limits.whole_blocks(tree.cached_tokens)
    opening_blocks, rows = range(3, 3 + stored // limits.block), []
    cache = {3 * limits.block + position: token for position, token in enumerate(tree.prefix[:stored])}
    for run in schedule(tree, limits):
        feed = pack_paged(run, limits, opening_blocks, first_free=40)

        def slot(sequence, position, table=feed["block_table"]):
            return table[sequence, position // limits.block] * limits.block + position % limits.block

        offsets, pasts = feed["sequence_offsets"], feed["past_lengths"]
        for sequence, past in enumerate(pasts):
            for index, token in enumerate(feed["tokens"][offsets[sequence] : offsets[sequence + 1]]):
                assert slot(sequence, past + index) >= 40 * limits.block, "the opening's blocks are read-only"
                cache[slot(sequence, past + index)] = token
        for sequence, end in enumerate([] if run.advances else feed["branch_ends"], start=1):
            length = pasts[sequence] + end - offsets[sequence] + 1
            rows.append(tuple(cache[slot(sequence, position)] for position in range(length)))
    assert rows == [tree.prefix + branch for branch in tree.branches]


@given(st.integers(100, 7000), st.lists(st.integers(10, 1100), min_size=1, max_size=60))
def test_no_job_makes_cuda_copy_more_than_the_shapes_that_are_tried_first(prefix, lengths):
    limits = limits_for(Device("cuda", ""), frozenset())

    def copied(run):
        return pack_paged(run, limits, (), 0)["block_table"].size * limits.block

    tried = max(map(copied, largest_runs(8192, limits)))
    assert max(map(copied, schedule(Tree((7,) * prefix, tuple((8,) * n for n in lengths)), limits))) <= tried


def test_replies_that_begin_alike_share_their_nodes():
    trie = Trie.of([(5, 6, 1), (5, 7, 1), (5, 1)])
    assert (trie.steps, trie.parents) == ([5, 6, 7], [0, 1, 1])
    assert trie.picks == [(0, 5), (1, 6), (2, 1), (0, 5), (1, 7), (3, 1), (0, 5), (1, 1)]


@pytest.mark.parametrize("limit", [1024, 2048])
def test_a_model_with_a_short_limit_runs_its_largest_job(tmp_path, limit):
    folder = tiny_models.write_llama(tmp_path / "short")
    config = tiny_models.LLAMA_CONFIG | {"max_position_embeddings": limit}
    (folder / "config.json").write_text(json.dumps(config))
    with Classifier(folder, device="cpu") as classifier:
        classifier.warm_up()
        assert list(classifier.classify("Hi.", {"q": {"type": "noul"}}).answers) == ["q"]
