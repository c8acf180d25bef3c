"""From a file to questions and labels. No model is loaded."""

import csv
import json

import pytest

from nimble_worker.core.errors import SettingsError
from nimble_worker.core.job import questions_from
from nimble_worker.evaluation.labels import option_name
from nimble_worker.evaluation.reading import DatasetOptions
from nimble_worker.training.reading import open_dataset
from nimble_worker.training.run import labelling_of


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Columns by name. `text` is made up unless given."""
    monkeypatch.chdir(tmp_path)

    def run(columns, name="rows.csv", given=None, **flags):
        count = len(next(iter(columns.values())))
        columns = {"text": [f"text {number}" for number in range(count)]} | columns
        rows = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
        with (tmp_path / name).open("w", newline="") as file:
            if name.endswith(".json"):
                json.dump(rows, file)
            else:
                csv.writer(file).writerows([columns, *(row.values() for row in rows)])
        questions = questions_from(given) if given else ()
        with open_dataset([name], DatasetOptions(questions, **flags)) as dataset:
            return dataset, labelling_of(dataset, questions)

    return run


def in_file_order(dataset, labelling, column=0):
    question = labelling.questions[column]
    rows = sorted(
        zip((each.source.row for each in dataset.examples), labelling.labels[:, column], strict=True)
    )
    return [option_name(question, label) if label >= 0 else None for _, label in rows]


@pytest.mark.parametrize(
    ("values", "kind", "options"),
    [
        (["Sales", "billing"], "choice", ["billing", "Sales"]),
        (["Yes", "n", "TRUE", "0"], "noul", ["false", "true"]),
        (["yes", "no", "maybe"], "choice", ["maybe", "no", "yes"]),
        (["1", "2"], "choice", ["1", "2"]),
        (["10", "9.0", "1", "-2"], "score", ["-2", "1", "9", "10"]),
        (["0,5", "1", "1,5"], "score", ["0,5", "1", "1,5"]),
        (["1.5", "1.50", "2,5", "2.5", "+2", "2"], "score", ["1.5", "2", "2,5"]),
        (["1E+00", "2.0E+00", "5E-01"], "score", ["5E-01", "1", "2"]),
        (["1,000", "2", "3"], "choice", ["1,000", "2", "3"]),
        (["01", "1", "2"], "choice", ["01", "1", "2"]),
        (["25", "50", "75", "100"], "score", ["25", "50", "75", "100"]),
        (["200", "404", "1500"], "choice", ["200", "404", "1500"]),
        ([str(n) for n in range(12)], "choice", [str(n) for n in range(12)]),
    ],
)
def test_a_columns_values_decide_its_question(read, values, kind, options):
    (question,) = read({"q": values * 5}, label_columns=["q"])[1].questions
    assert (question.id, question.kind) == ("q", kind)
    assert [option.description or option.key for option in question.options] == options


@pytest.mark.parametrize(("values", "kind"), [("123", "score"), ("yn", "noul")])
def test_a_stray_value_that_changes_the_type_is_named(read, values, kind):
    notes = read({"label": [*values * 5, "n/a"]})[1].notes
    assert notes[0] == f'label: a choice, because of "n/a". With those left blank it would be a {kind}.'


def test_an_accent_is_stored_composed(read):
    assert read({"label": ["cafe\u0301", "tea"] * 3})[1].questions[0].options[0].key == "caf\u00e9"


def test_a_level_is_read_by_its_number_and_not_as_an_index(read):
    assert in_file_order(*read({"stars": [3, 1, 2] * 2}))[:3] == ["2 (3)", "0 (1)", "1 (2)"]


def test_spellings_of_a_label_are_merged_under_the_commonest_and_named(read):
    dataset, labelling = read({"team": ["billing", "Billing", "Billing", "BILLING ", "log in", "log_in"]})
    assert in_file_order(dataset, labelling) == [*["Billing"] * 4, "log in", "log in"]
    assert '"Billing" = "BILLING " = "billing"; "log in" = "log_in"' in labelling.notes[0]


def test_rare_blank_and_conflicting_labels_are_kept_and_named(read):
    texts = [*"abcdefghij", "A ", "k", "l"]
    teams = [*"xxxxxyyyyy", "y", "rare", ""]
    columns = {"text": texts, "team": teams, "paid": ["yes", "no"] * 6 + ["no"]}
    dataset, labelling = read(columns, label_columns=["team", "paid"])
    assert in_file_order(dataset, labelling) == [*teams[:-1], None]
    assert labelling.notes == [
        'team: 1 label with under 5 different rows, kept but unreliable: "rare" (1).',
        "team: blank in 1 row, which only train the others (rows.csv, row 14).",
        "team: duplicates with different labels, all kept: rows.csv, rows 2, 12.",
    ]
    assert len(set(labelling.groups)) == 12


def test_every_row_is_an_example_a_failure_or_unlabelled(read):
    labels = [*"xyxyx", "x", None, ["x", "y"]]
    dataset, _ = read({"text": [*"abcde", " ", "f", "g"], "label": labels}, "rows.json")
    assert len(dataset.examples) == 5
    assert [source.row for source in dataset.unlabelled] == [7]
    assert [failure.row for failure in dataset.failures] == [6, 8]
    assert "--tags-column" in dataset.failures[1].message


@pytest.mark.parametrize(
    "cell",
    ["late;Lost item", "lost_item , late", "late|lost item", '["late", "lost item"]', "['late' 'lost item']"],
)
def test_each_tag_is_a_noul_however_the_list_is_written(read, cell):
    dataset, labelling = read({"tags": [cell, "late", "", "lost item", "lost item"]})
    assert [(q.id, q.kind) for q in labelling.questions] == [("late", "noul"), ("lost item", "noul")]
    assert in_file_order(dataset, labelling, 0) == ["yes", "yes", "no", "no", "no"]
    assert in_file_order(dataset, labelling, 1) == ["yes", "no", "no", "yes", "yes"]
    assert "tags: blank in 1 row, taken to have none (rows.csv, row 4)." in labelling.notes


def test_a_question_set_gives_the_types_and_what_it_lacks_labels_for_is_named(read):
    given = {
        "mood": {"type": "score", "criteria": ["calm", "cross", "furious"], "threshold": 0.5},
        "text": {"type": "noul", "instructions": "Is a text message mentioned?"},
        "late": {"type": "noul"},
    }
    columns = {"Mood": ["cross", "calm"] * 3, "topics": ["text", "", "new"] * 2}
    dataset, labelling = read(columns, given=given, tags_columns=["topics"])
    mood, text, _ = questions_from(given)
    assert [labelling.questions[0], labelling.questions[1].id, labelling.questions[2]] == [mood, "new", text]
    assert in_file_order(dataset, labelling)[:2] == ["1 (cross)", "0 (calm)"]
    assert '"2 (furious)" (0)' in labelling.notes[0]
    assert labelling.notes[-1] == 'No row has a label for "late", which the model will not answer.'


def test_with_no_flag_the_one_column_whose_values_repeat_is_the_labels(read):
    assert read({"id": range(8), "Team": "xy" * 4, "site": "a" * 8})[1].questions[0].id == "Team"


def test_a_label_may_lie_inside_a_json_record(read):
    _, labelling = read(
        {"fields": [{"team": t} for t in "xy" * 3]}, "rows.json", label_columns=["t=fields.team"]
    )
    assert [option.key for option in labelling.questions[0].options] == ["x", "y"]


@pytest.mark.parametrize(
    ("columns", "flags", "message"),
    [
        (
            {"a": "xy" * 3, "b": "uv" * 3},
            {},
            'has the columns "text", "a", "b"; of those, "a", "b" look like',
        ),
        ({"team": "xy" * 3}, {"label_columns": ["taem"]}, 'did you mean "team"'),
        ({"team": "xy" * 3}, {"label_columns": ["text"]}, "both a label and part of the text"),
        ({"team": "xy" * 3}, {"label_columns": ["team", "team=text"]}, "a name of its own"),
        ({"label": ["yes", ""] * 5}, {}, 'only the label "yes".*a blank is not a label'),
        ({"label": "xyxy"}, {}, "too few rows"),
        ({"label": "abcdef"}, {}, "two that share a label"),
        ({"label": [*range(256), 0]}, {}, "256 different labels; the limit is 255"),
        ({"label": " " * 5}, {}, "no row of rows.csv has a label"),
        ({"tags": "aaaaa"}, {}, "nothing to learn"),
        (
            {"a": "xy" * 3, "tags": "ab" * 3},
            {"label_columns": ["a"], "tags_columns": ["tags"]},
            "is a tag and",
        ),
        (
            {"label": "xy" * 3, "photo": "p" * 6},
            {"text_columns": ["text"], "image_columns": ["photo"]},
            "one or the other",
        ),
        ({"q": "yynnzz"}, {"given": {"q": {"type": "noul"}}}, "rows.csv, row 6 and 1 more: 'q': 'z' is not"),
    ],
)
def test_labels_that_cannot_be_learnt_are_refused_with_the_cause(read, columns, flags, message):
    with pytest.raises(SettingsError, match=message):
        read(columns, **flags)


@pytest.mark.parametrize(
    ("values", "note"),
    [("1 2 5", "1 is 0, 2 is 1, 5 is 2."), ("500 1,000 1.500", '"1,000", "1.500" may have thousands or')],
)
def test_numbers_that_may_be_misread_are_named(read, values, note):
    assert note in read({"label": values.split() * 5})[1].notes[0]
