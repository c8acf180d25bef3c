"""In w8a8, T5 runs a job's questions together."""

from nimble_worker import Classifier
from nimble_worker.engine.session import Session
from nimble_worker.families.t5 import family
from nimble_worker.families.t5.packed_graph import build_packed_t5
from nimble_worker.families.t5.tries import Trie, runs_of
from tests.reference_jobs import JOBS
from tests.support import REFERENCE, largest_gap, logits_of


def runs(*sizes):
    """Each size is a prompt's tokens and its trie's nodes."""
    prompts = [(0,) * tokens for tokens, _ in sizes]
    return list(runs_of(prompts, [Trie.of([(0,) * nodes]) for _, nodes in sizes]))


def test_questions_of_like_size_share_a_run_and_a_long_one_has_its_own():
    assert runs((60, 3), (600, 300), (70, 20), (64, 3)) == [[1], [2, 3, 0]]


def test_a_run_is_bounded_however_many_questions_there_are():
    assert [len(run) for run in runs(*[(97, 3)] * 25)] == [10, 10, 5]
    assert runs((2560, 3), (2560, 3)) == [[0], [1]]


def test_the_packed_wiring_gives_the_logits_of_transformers(tiny_t5, tmp_path, monkeypatch):
    """With fp32 products, where a leak between questions cannot hide in the rounding."""
    monkeypatch.setattr(family, "build_t5", build_packed_t5)
    run, trees_a_run = Session.run, []

    def counted(session, feed, interrupt):
        trees_a_run.append(len(feed["encoder_rows"]))
        return run(session, feed, interrupt)

    monkeypatch.setattr(Session, "run", counted)
    with Classifier(tiny_t5, precision="fp32", cache_dir=tmp_path) as classifier:
        for name, expected in REFERENCE["tiny-t5"].items():
            assert largest_gap(logits_of(classifier, JOBS[name]), expected) < 1e-3, name
    assert max(trees_a_run) > 5
