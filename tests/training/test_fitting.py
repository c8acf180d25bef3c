"""Fitting a head, on synthetic embeddings."""

import numpy as np
import pytest
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import LogisticRegression
from sklearn.linear_model import Ridge as LinearRidge
from threadpoolctl import threadpool_limits

from nimble_worker.core.job import questions_from
from nimble_worker.tasks.head import unit
from nimble_worker.training import fitting, ridge
from nimble_worker.training.fitting import fit_head

WIDTH = 24
TOPICS = np.random.default_rng(0).normal(size=(16, WIDTH))


@pytest.fixture(autouse=True)
def few_centres(monkeypatch):
    """So that some hundreds of rows take the paths that many thousands do."""
    monkeypatch.setattr(fitting, "_CENTRES", 96)
    monkeypatch.setattr(fitting, "_SEARCH_TEXTS", 200)
    monkeypatch.setattr("nimble_worker.training.basis._FIRST_CENTRES", 24)
    monkeypatch.setattr(ridge, "_CHUNK_ROWS", 100)


def about(topics, spread=0.7, seed=1):
    noise = np.random.default_rng(seed).normal(size=(len(topics), WIDTH))
    return unit(np.float32(TOPICS[topics] + spread * noise))


def choice(count, name="team"):
    return questions_from({name: {"type": "choice", "criteria": [f"team {n}" for n in range(count)]}})


def nouls(*names):
    return questions_from({name: {"type": "noul"} for name in names})


def fit(embeddings, questions, *columns, groups=None, **more):
    groups = np.arange(len(embeddings)) if groups is None else groups
    return fit_head(embeddings, questions, np.column_stack(columns).astype(int), groups, **more)


def answers(head, embeddings, name="team"):
    weights = np.exp([head.scores(embedding).logits[name] for embedding in embeddings])
    return weights / weights.sum(axis=1, keepdims=True)


def accuracy(probabilities, labels):
    return np.mean(probabilities.argmax(axis=1) == labels)


def log_loss(probabilities, labels):
    return -np.log(probabilities[np.arange(len(labels)), labels]).mean()


@pytest.mark.parametrize("labelled", [250, 200, 60])
def test_the_regression_is_scikit_learns_on_the_labelled_rows(labelled):
    points, centres, new = (
        about(np.arange(250) % 4),
        about(np.arange(16), seed=2),
        about(np.arange(8), seed=3),
    )
    rows = np.arange(250) < labelled
    targets = np.float32(np.eye(4)[np.arange(250) % 4] * rows[:, None])
    (weights,) = ridge.Ridge(points, targets, centres, 2.0).solve(rows, np.arange(4), [0.3])
    # Between unit vectors, the squared distance is twice one less the cosine.
    features = Nystroem(gamma=1.0, n_components=16).fit(centres).transform
    expected = LinearRidge(alpha=0.3).fit(features(points[rows]), targets[rows]).predict(features(new))
    assert ridge.estimate(new @ centres.T, 2.0, weights) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("rows_a_class", [5, 200])
def test_it_does_as_well_as_logistic_regression_where_classes_are_gaussian(rows_a_class):
    labels, truth = np.arange(6 * rows_a_class) % 6, np.arange(900) % 6
    rows, new = about(labels, 1.6), about(truth, 1.6, seed=2)
    reference = LogisticRegression(C=30).fit(rows, labels).score(new, truth)
    assert accuracy(answers(fit(rows, choice(6), labels)[0], new), truth) > reference - 0.03


def test_it_learns_what_no_plane_separates():
    rows = about(np.arange(600) % 2) * np.float32([1, 1, -1, -1] * 150)[:, None]
    labels = np.arange(600) % 2
    head, _ = fit(rows[:400], choice(2), labels[:400])
    assert LogisticRegression(C=30).fit(rows[:400], labels[:400]).score(rows[400:], labels[400:]) < 0.7
    assert accuracy(answers(head, rows[400:]), labels[400:]) > 0.95


def test_probabilities_level_off_where_labels_are_wrong():
    random, topics = np.random.default_rng(0), np.arange(1500) % 4
    labels = np.where(random.random(1500) < 0.4, random.integers(4, size=1500), topics)
    head, held_out = fit(about(topics), choice(4), labels)
    for probabilities in (answers(head, about(topics[:300], seed=2)), held_out.probabilities["team"]):
        # 0.6 keep their topic, and a quarter of the others draw it.
        assert np.quantile(probabilities.max(axis=1), [0.2, 0.99]) == pytest.approx([0.7, 0.7], abs=0.05)


def test_a_few_right_answers_do_not_make_for_certainty():
    labels = np.arange(10) % 2
    _, held_out = fit(about(labels, 0.1), choice(2), labels)
    assert held_out.probabilities["team"][np.arange(10), labels] == pytest.approx(6 / 7, abs=0.05)


def test_held_out_rows_owe_nothing_to_their_own_labels_or_their_duplicates():
    labels = np.tile(np.random.default_rng(0).integers(2, size=100), 3)
    rows = np.tile(about(np.zeros(100, int), 3), (3, 1))
    _, together = fit(rows, choice(2), labels, groups=np.tile(np.arange(100) * 7, 3))
    _, apart = fit(rows, choice(2), labels)
    assert accuracy(together.probabilities["team"], labels) < 0.62
    assert accuracy(apart.probabilities["team"], labels) > 0.75


def test_a_score_gains_from_the_order_of_its_levels():
    rows = about(np.zeros(1100, int), 3)
    amounts = rows[:, 0] + np.random.default_rng(0).normal(0, 0.08, 1100)
    levels = np.digitize(amounts, np.quantile(amounts, np.arange(1, 7) / 7))
    score = questions_from({"stars": {"type": "score", "criteria": list("abcdefg")}})
    head, _ = fit(rows[:100], choice(7) + score, levels[:100], levels[:100])
    unordered, ordered = (
        log_loss(answers(head, rows[100:], name), levels[100:]) for name in ("team", "stars")
    )
    assert ordered < unordered - 0.2


def test_each_question_learns_from_the_rows_that_have_its_label():
    topics, numbers = np.arange(480) % 8, np.arange(480)
    truth = {"low": topics < 3, "team": topics // 2, "odd": topics % 2, "last": topics == 7}
    known = {"low": numbers < 400, "team": numbers >= 80, "odd": numbers < 400, "last": numbers < 120}
    questions = nouls("low") + choice(4) + nouls("odd", "last")
    head, held_out = fit(about(topics), questions, *(np.where(known[n], truth[n], -1) for n in truth))
    for name, labels in truth.items():
        assert accuracy(answers(head, about(topics, seed=2), name), labels) > 0.96
        assert accuracy(held_out.probabilities[name][~known[name]], labels[~known[name]]) > 0.96


def test_a_name_teaches_an_option_that_has_no_rows():
    topics = np.arange(20) % 2
    names = {("team", 2): unit(np.float32(TOPICS[2])), ("rare", 1): unit(np.float32(TOPICS[3]))}
    questions = choice(3) + nouls("odd", "rare")
    head, held_out = fit(about(topics), questions, topics, topics, topics * 0, name_embeddings=names)
    assert accuracy(answers(head, about([2] * 20, 0.3)), 2) == 1
    tagged, plain = (answers(head, about([topic] * 20, 0.3), "rare")[:, 1] for topic in (3, 0))
    assert tagged.min() > plain.max()
    assert len(held_out.probabilities["team"]) == len(held_out.unfamiliar) == 20


@pytest.mark.parametrize("count", [2, 8])
def test_one_row_a_class_is_enough(count):
    topics = np.arange(count)
    head, _ = fit(about(topics, 0.3), choice(count), topics)
    assert accuracy(answers(head, about(topics, 0.3, seed=2)), topics) == 1


def test_rows_that_are_all_alike_give_the_labels_shares():
    labels = np.arange(40) % 4 == 0
    head, _ = fit(about([0] * 40, 0), nouls("spam"), labels)
    assert answers(head, about([0], 0), "spam")[0, 1] == pytest.approx(0.25, abs=0.05)


@pytest.mark.parametrize("questions", [choice(2), nouls("team")], ids=["choice", "noul"])
def test_one_ordinary_text_in_twenty_is_unfamiliar_and_nearly_all_of_other_topics(questions):
    topics = np.arange(1000) % 4
    head, held_out = fit(about(topics), questions, topics % 2)
    ordinary, strange = (
        np.mean([head.scores(row).is_unfamiliar for row in about(new, seed=2)])
        for new in (topics, topics + 8)
    )
    assert held_out.unfamiliar.mean() == pytest.approx(0.05, abs=0.002)
    assert ordinary == pytest.approx(0.05, abs=0.025)
    assert strange > 0.9


def test_no_centre_is_one_texts_embedding_unless_its_label_has_no_other():
    labels = np.array([0, 1] * 15 + [2])
    rows = about(labels, 1.5)
    head, _ = fit(np.tile(rows, (2, 1)), choice(3), np.tile(labels, 2), groups=np.tile(np.arange(31), 2))
    points = unit(rows @ head.arrays["axes"].T * head.arrays["scales"])
    assert np.flatnonzero((points @ head.arrays["centres"].T).max(axis=1) > 0.99).tolist() == [30]


def test_the_size_of_a_head_does_not_grow_with_the_rows():
    labels = np.arange(1200) % 4
    few, many = (fit(about(labels[:count]), choice(4), labels[:count])[0] for count in (400, 1200))
    assert [array.shape for array in few.arrays.values()] == [array.shape for array in many.arrays.values()]


def test_the_bits_do_not_depend_on_the_threads_of_blas(monkeypatch):
    monkeypatch.setattr(fitting, "_CENTRES", 256)
    labels, outcomes = np.arange(600) % 4, []
    for threads in (1, 3):
        with threadpool_limits(threads):
            head, _ = fit(about(labels), choice(4), labels)
            outcomes.append((head.digest, head.scores(about([0])[0])))
    assert outcomes[0] == outcomes[1]


def test_progress_rises_to_one():
    shares, labels = [], np.arange(20) % 2
    fit(about(labels), choice(2), labels, on_progress=shares.append)
    assert (shares, shares[-1]) == (sorted(set(shares)), 1)
