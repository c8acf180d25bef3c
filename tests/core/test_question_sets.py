import json

import pytest

from nimble_worker.core.errors import SettingsError
from nimble_worker.core.question_sets import load_questions

SET = {"café": {"type": "noul", "instructions": "Is it “urgent”?"}}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("document", [SET, {"questions": SET}])
def test_a_set_reads_the_same_however_it_was_saved(tmp_path, encoding, document):
    path = tmp_path / "set.json"
    path.write_bytes(
        json.dumps(document, indent=1, ensure_ascii=False).replace("\n", "\r\n").encode(encoding)
    )
    assert [(q.id, q.instructions) for q in load_questions(path)] == [("café", "Is it “urgent”?")]


def test_a_question_may_be_named_questions(tmp_path):
    (tmp_path / "set.json").write_text('{"questions": {"type": "noul"}}')
    assert [q.id for q in load_questions(tmp_path / "set.json")] == ["questions"]


def test_a_fault_names_the_file_and_the_field(tmp_path):
    (tmp_path / "set.json").write_text('{"a": {"type": "yesno"}}')
    with pytest.raises(SettingsError, match=r"set\.json: questions\.a\.type"):
        load_questions(tmp_path / "set.json")


def test_a_misspelt_set_gets_a_suggestion():
    with pytest.raises(SettingsError, match="did you mean triage"):
        load_questions("traige")
