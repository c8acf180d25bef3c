import pytest

from nimble_worker.core.errors import SettingsError
from nimble_worker.core.job import questions_from
from nimble_worker.evaluation.labels import LabelReader

NOUL = {"type": "noul"}
TEAM = {"type": "choice", "criteria": {"billing": "A charge", "tech_support": None, "2": None, "007": None}}
MOOD = {"type": "score", "criteria": ["calm", "very angry"]}
STARS = {"type": "score", "criteria": ["1", "2", "3"]}
CASED = {"type": "choice", "criteria": ["US", "us"]}


def read(question, value, **how):
    return LabelReader(questions_from({"q": question})[0], **how).read(value)


@pytest.mark.parametrize(
    ("question", "place", "spellings"),
    [
        (NOUL, 1, [True, "Yes", " y ", "TRUE", 1, 1.0, "1", "1.0", "1,0"]),
        (NOUL, 0, [False, "no", "False\u00a0", 0, 0.0, "0"]),
        (TEAM, 0, ["billing", " BILLING\t", "a charge"]),
        (TEAM, 1, ["Tech Support", "tech-support", "tech  support"]),
        (TEAM, 2, [2, 2.0, "2.0"]),
        (TEAM, 3, ["007"]),
        (MOOD, 1, [1, "1", 1.0, "Very Angry "]),
        (STARS, 2, ["3", 3, 3.0]),
        (CASED, 1, ["us", " us"]),
        ({"type": "choice", "criteria": ["Yes", "No", "Maybe"]}, 1, ["no", False, "FALSE"]),
        (TEAM, None, [None, "", "  ", float("nan")]),
    ],
)
def test_a_label_is_read_however_it_was_typed(question, place, spellings):
    assert [read(question, spelling) for spelling in spellings] == [place] * len(spellings)


def test_in_the_labelled_format_a_number_is_always_an_index():
    assert (read(STARS, 2, typed=True), read(STARS, "2", typed=True)) == (2, 1)


@pytest.mark.parametrize(
    ("question", "value", "message"),
    [
        (NOUL, "maybe", "'maybe' is not one of its labels, which are yes and no"),
        (NOUL, 0.5, "'0.5' is not"),
        (TEAM, "sales\x1b[2J", r"'sales\\x1b.* which are 'billing', 'tech_support', '2', '007'"),
        (TEAM, ["billing", "2"], "several labels.*--tags-column"),
        (MOOD, 2, "which are 0 or 'calm', 1 or 'very angry'"),
        (MOOD, True, "is not one of"),
        (STARS, "0", "which are '1', '2', '3'"),
        (CASED, "Us", "fits several"),
    ],
)
def test_an_unknown_label_is_refused_with_those_allowed(question, value, message):
    with pytest.raises(SettingsError, match=message):
        read(question, value)
