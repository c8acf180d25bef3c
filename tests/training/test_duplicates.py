import numpy as np
import pytest

from nimble_worker.tasks.head import unit
from nimble_worker.training.duplicates import cores_of, near_groups

TEXT = "my new card has not arrived in the post"


def groups_of(texts, vectors=None):
    """Among 1,000 unrelated rows, which stay alone."""
    embeddings = np.random.default_rng(0).normal(size=(len(texts) + 1000, 64))
    if vectors is not None:
        embeddings[: len(texts)] = vectors
    cores = [cores_of(text) for text in [*texts, *[""] * 1000]]
    groups = near_groups(np.arange(len(cores)), cores, unit(embeddings).astype(np.float32)).tolist()
    assert len(set(groups[len(texts) :]) - set(groups[: len(texts)])) == 1000
    return groups[: len(texts)]


@pytest.mark.parametrize("step", [1, -1])
def test_copies_with_marks_or_a_few_more_words_join_their_original(step):
    forms = ["{}", "{}?", "RE: Fwd: {}.", "Hi, {}", "Hi, {}. Thanks!", "[#48] {}", "{} Sent from my phone"]
    assert len(set(groups_of([form.format(TEXT) for form in forms][::step]))) == 1


def test_texts_that_only_share_words_or_have_none_stay_apart():
    assert len(set(groups_of([TEXT, "my new card", TEXT.replace("not", "now"), "?", "!"]))) == 5


def test_close_vectors_are_joined_but_not_in_a_chain():
    angles = 0.15 * np.arange(20)
    groups = groups_of([""] * 20, np.pad(np.c_[np.cos(angles), np.sin(angles)], [(0, 0), (0, 62)]))
    assert set(np.unique(groups, return_counts=True)[1]) <= {1, 2}
    assert len(set(groups)) < 14


def test_a_template_does_not_become_one_group():
    groups = groups_of([TEXT, *(f"{TEXT} {n}" for n in range(50))], np.ones(64))
    assert np.bincount(groups).max() == 10
