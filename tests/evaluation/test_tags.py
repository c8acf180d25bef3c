import json
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics as reference

from nimble_worker.batch import scoring
from nimble_worker.evaluation.labels import tags_in
from tests.evaluation.rig import scorer_of

TAGS = ("late", "lost", "date")
# The model says yes to the tags that a text names.
ROWS = [("late lost", "Late; lost"), ("late", "lost"), ("date", "date|new"), ("lost", ""), ("none", "late")]


@pytest.fixture
def tagged(cli, monkeypatch):
    scorer = scorer_of(lambda text, question: [1, 2 * (question.id in text)])
    monkeypatch.setattr(scoring, "open_scorer", lambda *_, **__: nullcontext(scorer))
    Path("set.json").write_text(json.dumps({tag: {"type": "noul"} for tag in TAGS}))

    def run(header, flags=""):
        Path("rows.csv").write_text("\n".join([header, *(f"{text},{tags},1 May" for text, tags in ROWS)]))
        return cli(f"eval rows.csv -q set.json {flags}")

    return run


@pytest.mark.parametrize(("header", "flags"), [("text,tags,when", ""), ("text,on,date", "--tags-column on")])
def test_a_column_of_tags_labels_each_noul_and_gives_scikit_learns_micro_f1(tagged, header, flags):
    report = tagged(header, f"{flags} --json").json()
    truth, said = ([[tag in row[side].lower() for tag in TAGS] for row in ROWS] for side in (1, 0))
    assert report["tags"]["micro"]["f1"] == pytest.approx(reference.f1_score(truth, said, average="micro"))
    recalls = [report["tags"]["each"][tag]["recall"] for tag in TAGS]
    assert recalls == pytest.approx(reference.recall_score(truth, said, average=None))
    assert report["notes"] == ['rows.csv has the tags "new", which no question asks.']


def test_tags_are_printed_as_one_table(tagged):
    printed = tagged("text,tags,when").out
    assert printed.startswith("3 tags, each a noul\n")
    assert "threshold" not in printed


def test_a_column_of_other_tags_is_not_taken_for_labels(tagged):
    Path("set.json").write_text(json.dumps({tag: {"type": "noul"} for tag in ("urgent", "angry")}))
    assert "has no column named after a question" in tagged("text,tags,when").err


def test_a_row_of_many_tags_is_not_taken_for_the_header(tagged, cli):
    Path("set.json").write_text(json.dumps({tag: {"type": "noul"} for tag in "abcde"}))
    Path("many.csv").write_text("text,tags\none,a\ntwo,a;b;c;d;e\nthree,b\n")
    assert cli("eval many.csv -q set.json --json").json()["tags"]["micro"]["rows"] == 7


@pytest.mark.parametrize("write", [list, json.dumps, repr, lambda tags: str(np.array(tags))])
def test_a_list_in_a_cell_keeps_its_tags_whole(write):
    tags = ["Shipping, returns", "a|b; [c]", 'won\'t "start"', "caf\u00e9"]
    assert tags_in(write(tags)) == tags


@pytest.mark.parametrize("flags", ["", "--tags-column tags"])
def test_a_tag_that_no_row_has_is_never_read_from_a_column_unasked(tagged, cli, flags):
    def run(cell, more=""):
        Path("few.csv").write_text(f"text,tags,date\nlate,late,{cell}\nlost,lost,{cell}\n")
        return cli(f"eval few.csv -q set.json --json {flags} {more}")

    assert run("1 May").json()["tags"]["each"]["date"]["rows"] == 0
    assert '--label-column "date=tags" for the tag' in run("yes").err
    assert run("yes", "--label-column date=tags").json()["tags"]["each"]["date"]["rows"] == 0
    assert run("yes", "--label-column date").json()["questions"]["date"]["labels"]["true"]["rows"] == 2
