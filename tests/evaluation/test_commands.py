import json
from html.parser import HTMLParser
from pathlib import Path

import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

from nimble_worker.core.calibration import Calibration
from nimble_worker.store.calibration_file import load_calibration
from tests import tiny_models
from tests.evaluation.rig import FINGERPRINT

QUESTIONS = {"team": {"type": "choice", "criteria": ["sales", "legal"]}, "late": {"type": "noul"}}
MARKUP = "<img src=x onerror=alert(1)></td></svg>\x1b[2J"


@pytest.fixture(autouse=True)
def _questions(cli):
    Path("q.json").write_text(json.dumps(QUESTIONS))


def write_csv(*lines, name="rows.csv"):
    Path(name).write_text("\n".join(lines) + "\n")


def write_jobs(*rows):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_export(rows=60, name="rows.csv", start=0):
    teams = [("sales", "legal")[number % 2] for number in range(rows)]
    write_csv("text,team", *(f"{team} {start + n},{team}" for n, team in enumerate(teams)), name=name)


def job(state, label, **question):
    return {"state": state, "questions": {"q": {"type": "noul", **question}}, "labels": {"q": label}}


def test_every_row_is_accounted_for(cli, loaded):
    write_csv(
        "Body; TEAM ;Was late",
        "sales;Sales;no",
        "sales;legal;",
        "sales;;",
        ";sales;no",
        "endless;legal;yes",
        ";;",
    )
    done = cli("eval rows.csv -q q.json --text-column body --label-column late=was_late --json")
    found = done.json()
    assert (done.status, found["format"], found["answers"]) == (3, 1, 3)
    assert found["accuracy"] == pytest.approx(2 / 3)
    assert found["rows"] == {"scored": 2, "unlabelled": 1, "failed": 2}
    assert [(f["row"], f["code"]) for f in found["failures"]] == [(5, "invalid_job"), (6, "prompt_too_long")]
    assert [mistake["row"] for mistake in found["questions"]["team"]["mistakes"]] == [3]


def test_one_id_with_two_wordings_is_two_questions_and_with_many_is_one(cli, loaded):
    write_jobs(job("a", False, instructions="One?"), job("b", True, instructions="Two?"), {"state": "c"})
    found = cli("eval rows.jsonl --json").json()
    assert {name: q["accuracy"] for name, q in found["questions"].items()} == {"q (1)": 1, "q (2)": 0}
    assert found["rows"]["failed"] == 1
    write_jobs(*(job(f"text {number}", False, instructions=f"Is it {number}?") for number in range(20)))
    assert cli("eval rows.jsonl --json").json()["questions"]["q"]["wordings"] == 20


def test_a_question_set_replaces_those_in_the_rows(cli, loaded):
    write_jobs({**job("sales", True), "labels": {"q": True, "Team": "sales"}})
    found = cli("eval rows.jsonl -q q.json --json").json()
    assert list(found["questions"]) == ["team"]
    assert found["notes"] == ['rows.jsonl has labels for "q", which the set does not ask.']
    assert '"Team" is labelled, but the row asks "q"' in cli("eval rows.jsonl").err


@pytest.mark.parametrize(
    ("lines", "flags", "message"),
    [
        (["text,team", "a,sale", "b,sale"], "", "row 2 and 1 more: 'team': 'sale' is not one of its labels"),
        (["text,desk", "a,sales"], "", 'its columns are "text", "desk"'),
        (["text,team", "a,sales"], "--label-column desk=team", '"desk" is not a question'),
        (["text,team", "a,sales"], "--label-column team=desk", 'has no column "desk"'),
        (["text,team", "a,sales"], "--text-column text --text-column team", "both a label and part of"),
        (["text,team"], "", "rows.csv has no rows"),
        (["text,team", "a,"], "", "no row of rows.csv has a label"),
        (["text,team", ",sales"], "", "no labelled row could be scored; rows.csv, row 2"),
        (["text,team", "a,sales"], "--report ./rows.csv", "is also an input"),
        (["text,team", "a,sales"], "--report q.json", "is also an input"),
        (["text,team", "a,sales"], "--report absent/page.html", "does not exist"),
        (["text,team", "a,sales"], "--against precision=int4", "--against: precision"),
        (["text,team", "a,sales"], "--against absent.json", "cannot read absent.json"),
    ],
)
def test_a_fault_in_the_input_is_found_before_a_model_is_loaded(cli, loaded, lines, flags, message):
    write_csv(*lines)
    done = cli(f"eval rows.csv -q q.json {flags}")
    assert (done.status, loaded) == (2, [])
    assert message in done.err


def test_users_text_stays_text_and_the_page_needs_nothing_else(cli, loaded):
    question = {MARKUP: {"type": "choice", "instructions": MARKUP, "criteria": [MARKUP, f"{MARKUP} two"]}}
    rows = [
        {"state": text, "questions": question, "labels": {MARKUP: f"{MARKUP} two"}} for text in (MARKUP, 1)
    ]
    write_jobs(*rows)
    done = cli("eval rows.jsonl --report page.html --against uncalibrated")
    assert "\x1b" not in done.out
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed(Path("page.html").read_text())
    assert MARKUP in texts
    assert [tag for tag, _ in tags if tag in ("img", "script", "link", "svg")] == ["svg", "svg"]
    assert {attributes["href"] for _, attributes in tags if "href" in attributes} == {"#q1"}


def test_a_file_name_that_is_not_utf8_is_reported(cli, loaded):
    write_export(4, name="caf\udce9.csv")
    assert list(cli("eval caf\udce9.csv -q q.json --json --report page.html").json()["files"]) == [
        "caf\udce9.csv"
    ]


def test_a_report_replaces_only_an_earlier_report(cli, loaded):
    write_export(4)
    assert [cli("eval rows.csv -q q.json --report page.html").status for _ in range(2)] == [0, 0]
    Path("page.html").write_text("mine")
    assert cli("eval rows.csv -q q.json --report page.html").status == 2
    assert Path("page.html").read_text() == "mine"


@pytest.mark.parametrize(
    ("against", "expected"),
    [
        ("int8", {"model": "a/b", "adapter": "lora", "precision": "int8", "calibration": "c.json"}),
        ("nimble", {"model": "nimble", "adapter": None, "precision": "auto", "calibration": None}),
        ("uncalibrated", {"model": "a/b", "precision": "fp32", "calibration": None}),
        ("nimble --against c.json", {"model": "nimble", "calibration": "c.json"}),
        ("adapter=", {"model": "a/b", "adapter": None, "calibration": None}),
        ("balancer=127.0.0.1:8061", {"balancer": ["127.0.0.1:8061"], "calibration": None}),
    ],
)
def test_against_changes_what_it_names_and_what_belongs_to_that(cli, loaded, against, expected):
    write_export(2)
    Path("c.json").write_text('{"temperature": [2, 2, 2]}')
    flags = "--model a/b --adapter lora --precision fp32 --calibration c.json"
    assert cli(f"eval rows.csv -q q.json {flags} --against {against}").status == 0
    assert loaded[0].model_dump(include=set(expected)) == expected


def test_a_calibration_mends_a_bias_on_new_rows_and_its_own_rows_get_a_warning(cli, loaded):
    write_export()
    write_export(name="new.csv", start=100)
    fit = cli("calibrate rows.csv -q q.json --output c.json --calibration c.json --json")
    assert (fit.status, fit.json()["format"], fit.json()["questions"]["team"]["offsets"]) == (0, 1, True)
    found = cli("eval new.csv -q q.json --against c.json --json").json()
    assert found["accuracy"] < 0.85
    assert found["against"]["other"]["accuracy"] == 1
    assert "too hopeful" not in str(found["notes"])
    assert "too hopeful" in cli("eval rows.csv -q q.json --calibration c.json").out
    Path("q.json").write_text(json.dumps({"team": QUESTIONS["team"] | {"instructions": "Whose is it?"}}))
    assert "another question set" in cli("eval new.csv -q q.json --calibration c.json").out


def test_calibrate_overwrites_only_when_asked_and_never_its_input(cli, loaded):
    write_export()
    Path("c.json").write_text("mine")
    assert "--overwrite" in cli("calibrate rows.csv -q q.json -o c.json").err
    assert "also an input" in cli("calibrate rows.csv -q q.json -o rows.csv --overwrite").err
    assert cli("calibrate rows.csv -q q.json -o c.json --overwrite").status == 0


def test_too_few_rows_write_nothing_and_a_few_get_a_caution(cli, loaded):
    write_export(19)
    done = cli("calibrate rows.csv -q q.json -o c.json")
    assert (done.status, loaded, Path("c.json").exists()) == (2, [], False)
    assert "too few rows" in done.err
    write_export(20)
    done = cli("calibrate rows.csv -q q.json -o c.json")
    assert done.status == 0
    assert "20 texts are few" in done.out
    assert "same label" not in done.out


def test_a_fit_on_a_single_label_gets_a_caution(cli, loaded):
    write_csv("text,late", *(f"text {number},no" for number in range(20)))
    assert "every row has the same label" in cli("calibrate rows.csv -q q.json -o c.json").out


@pytest.mark.parametrize(("flags", "changes"), [("", False), ("--balancer 127.0.0.1:8061", True)])
def test_no_gain_is_said_and_leaves_a_file_that_a_script_can_load(cli, loaded, flags, changes):
    # The model gives "no" about 98%, and that is how often it is right.
    write_csv("text,late", *(f"text {number},{number % 50 == 0}" for number in range(200)))
    done = cli(f"calibrate rows.csv -q q.json -o c.json {flags}")
    assert done.status == 0
    assert "No gain" in done.out
    assert (load_calibration(Path("c.json"), "fake", FINGERPRINT) != Calibration()) == changes


def test_a_file_follows_its_checkpoint_into_another_precision_but_not_a_retrained_one(cli):
    write_export(20)
    folder = tiny_models.write_t5(Path("model"))
    flags = "rows.csv -q q.json --model model --device cpu --cache-dir cache"
    assert cli(f"calibrate {flags} -o c.json").status == 0
    write_export(1)
    assert cli(f"eval {flags} --precision int8 --calibration c.json").status == 0
    weights = next(folder.glob("*.safetensors"))
    save_file({name: tensor[::-1].copy() for name, tensor in load_file(weights).items()}, weights)
    done = cli(f"eval {flags} --precision int8 --calibration c.json")
    assert done.status == 2
    assert "another model" in done.err


@pytest.mark.parametrize(("text", "is_noted"), [("vague", True), ("legal advice", False)])
def test_an_accuracy_that_the_commonest_label_would_match_is_noted(cli, loaded, text, is_noted):
    write_csv("text,team", *["sales,sales"] * 9, f"{text},legal")
    assert ("always answering 'sales'" in cli("eval rows.csv -q q.json").out) == is_noted


@pytest.mark.parametrize(("options", "row"), [(3, ["t01", "1", ".", "."]), (13, ["t01", "t00", "1"])])
def test_confusion_is_a_matrix_or_with_many_options_the_commonest_pairs(cli, loaded, options, row):
    teams = [f"t{number:02}" for number in range(options)]
    Path("q.json").write_text(json.dumps({"team": {"type": "choice", "criteria": teams}}))
    write_csv("text,team", "vague,t01", "unclear,t00")
    printed = cli("eval rows.csv -q q.json --report page.html").out
    assert row in [line.split() for line in printed.splitlines()]
    assert ("<td>t01</td><td>t00</td><td>1</td>" in Path("page.html").read_text()) == (options == 13)


def test_a_mistake_on_a_picture_names_the_picture(cli, loaded):
    Image.new("RGB", (8, 8)).save("dent.png")
    write_csv("photo,text,late", "dent.png,,yes", "dent.png,A dent,yes")
    found = cli("eval rows.csv -q q.json --image-column photo --json").json()["questions"]["late"]
    assert {mistake["text"] for mistake in found["mistakes"]} == {"[dent.png]", "[dent.png] A dent"}


def test_warnings_that_differ_only_in_a_number_are_counted_together(cli, tiny_t5):
    write_csv("text,late", *(f"{'ж' * number} text,no" for number in range(2, 8)))
    notes = cli(f"eval rows.csv -q q.json --model {tiny_t5} --json").json()["notes"]
    assert [note.split(":")[0] for note in notes if "unknown" in note] == ["6 warnings like this"]


def test_two_precisions_of_a_real_graph_are_compared(cli, tiny_t5):
    write_export(4)
    against = cli(f"eval rows.csv -q q.json --model {tiny_t5} --against int8 --json").json()["against"]
    assert against["fingerprint"]["precision"] == "int8"
    assert 0 < against["largest_probability_gap"] < 1
