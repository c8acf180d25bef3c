"""The routes that read a playground user's files."""

import base64
import gzip
import json

import pytest

from tests.server.rig import FakePipeline, Running, refusal

KEY = {"Authorization": "Bearer s3cret"}


@pytest.fixture(scope="module")
def http():
    running = Running(FakePipeline, api_key="s3cret")
    yield running.when_ready().http
    running.stop()


def upload(http, data, route="rows", **fields):
    body = {"file": base64.b64encode(data).decode(), **fields}
    return http.post(f"/v1/playground/{route}", json=body, headers=KEY)


@pytest.mark.parametrize("route", ["rows", "answers", "questions"])
def test_the_key_guards_them_and_a_bad_body_is_refused(http, route):
    path = f"/v1/playground/{route}"
    assert refusal(http.post(path, content=b"{}")) == (401, "unauthorized")
    assert http.post(path, content=b"[", headers=KEY).status_code == 400
    assert refusal(http.post(path, content=bytes(16 * 2**20 + 1), headers=KEY)) == (413, "body_too_large")


@pytest.mark.parametrize(
    ("encoding", "delimiter", "end"),
    [("utf-8", ",", "\n"), ("utf-8-sig", ";", "\r\n"), ("utf-16", "\t", "\r\n")],
)
def test_every_row_has_a_text_or_an_error_or_is_counted_as_blank(http, encoding, delimiter, end):
    text = 'id|Text\n1|"Café\nclosed"\n|\n3|\n4|late\n'.replace("|", delimiter).replace("\n", end)
    table = upload(http, text.encode(encoding)).json()
    assert (table["column"], table["total"], table["skipped"]) == ("Text", 3, "1 row skipped as blank")
    first, empty, last = table["rows"]
    assert (first, last) == ({"number": 2, "state": "Café\nclosed"}, {"number": 6, "state": "late"})
    assert (empty["number"], "is blank" in empty["error"]["message"]) == (5, True)


@pytest.mark.parametrize(
    ("header", "columns", "column"),
    [(b"Text,TEXT", ["Text", "TEXT"], None), (b"text,text", ["text_1", "text_2", "text"], "text")],
)
def test_columns_of_like_names_are_offered_to_choose_from(http, header, columns, column):
    table = upload(http, header + b"\na,b\n").json()
    assert (table["columns"], table["column"]) == (columns, column)


def test_a_cell_never_names_a_file_on_the_server(http):
    data = f"id,image\n1,{__file__}\n".encode()
    table = upload(http, data).json()
    assert (table["columns"], table["column"], table["rows"]) == (["id", "image"], None, [])
    assert upload(http, data, column="image").json()["rows"] == [{"number": 2, "state": __file__}]


@pytest.mark.parametrize(
    ("data", "fields", "cause"),
    [
        (b"", {}, "no rows"),
        (b"text\n" + b"a\n" * 1001, {}, "the file has 1,001 rows, and the limit is 1,000"),
        (b"text\n" + b"a" * 2**20, {}, "limit of 1,048,576 bytes"),
        (b"text" + b"," * 4000 + b"\na" * 4000, {}, "limit of 10,000,000 cells"),
        (gzip.compress(b"text\na\n"), {}, "save it as CSV"),
        (b'id,text\n1,"open\n', {}, "the file, line 2"),
        (b"text\na\n", {"encoding": "hex"}, "is unknown"),
        (b"text\na\n", {"route": "answers", "column": "text", "results": []}, "the file has 1 rows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_is_refused_with_its_cause(http, data, fields, cause):
    response = upload(http, data, **fields)
    assert refusal(response) == (400, "invalid_request")
    assert cause in response.json()["error"]["message"]


def test_a_question_set_is_read_as_the_flag_reads_it(http):
    questions = {"café": {"type": "choice", "criteria": ["10", "2"]}}
    read = http.post("/v1/playground/questions", content=json.dumps(questions).encode("utf-16"), headers=KEY)
    assert read.json() == {"questions": questions}
    twice = http.post("/v1/playground/questions", content=b'{"a": {"type": "noul"}, "a": {}}', headers=KEY)
    assert refusal(twice) == (422, "invalid_job")
