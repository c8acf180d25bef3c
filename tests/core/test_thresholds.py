import json

import pytest

from nimble_worker.core.errors import InvalidJobError, SettingsError
from nimble_worker.core.job import job_from
from nimble_worker.core.question_sets import load_questions, questions_document

QUESTIONS = {"plain": {"type": "noul"}, "own": {"type": "noul", "threshold": 0}}
SET = {"threshold": 0.8, "questions": QUESTIONS}


def thresholds(questions):
    return [question.threshold for question in questions]


def test_a_shared_threshold_is_for_the_questions_without_their_own(tmp_path):
    (path := tmp_path / "set.json").write_text(json.dumps(SET))
    jobs = [job_from({"state": "a"} | SET)]
    jobs += [job_from({"state": "a", "questions": questions_document(given)}) for given in (path, SET)]
    jobs.append(job_from(jobs[0].to_document()))

    assert [thresholds(job.questions) for job in jobs] == [[0.8, 0]] * 4
    assert thresholds(job_from({"state": "a", "questions": QUESTIONS}).questions) == [None, 0]


@pytest.mark.parametrize(
    ("typo", "says"),
    [
        ({"treshold": 0.8}, "treshold: .*did you mean threshold"),
        ({"Threshold ": 0.8}, "did you mean threshold"),
        ({"min_confidence": 0.8}, "did you mean threshold"),
        ({"threshold": 80}, "threshold: .*for 80%, write 0.8"),
        ({"threshold": "80%"}, "from 0 to 1, such as 0.8"),
        ({"threshold": True}, "from 0 to 1"),
        ({"threshold": -0.1}, "from 0 to 1"),
        ({"threshold": 10**400}, "from 0 to 1"),
    ],
)
def test_a_typo_is_refused_wherever_a_threshold_can_stand(tmp_path, typo, says):
    for document in ({"questions": QUESTIONS} | typo, {"questions": {"q": {"type": "noul"} | typo}}):
        with pytest.raises(InvalidJobError, match=says):
            job_from({"state": "a"} | document)
        (path := tmp_path / "set.json").write_text(json.dumps(document))
        with pytest.raises(SettingsError, match=rf"set\.json: .*{says}"):
            load_questions(path)


def test_a_threshold_among_the_questions_is_shown_its_place_but_a_question_may_have_that_id():
    with pytest.raises(InvalidJobError, match=r'write \{"threshold": 0.8, "questions"'):
        job_from({"state": "a", "questions": QUESTIONS | {"threshold": 0.8}})
    assert (
        job_from({"state": "a", "questions": {"threshold": {"type": "noul"}}}).questions[0].id == "threshold"
    )
