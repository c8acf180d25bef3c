"""Typed files, in and out."""

import datetime as dt
import json
import re
import zipfile
from decimal import Decimal
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openpyxl.utils.escape import unescape

from nimble_worker.core.errors import SettingsError
from tests.batch.rig import HEADER, TICKETS, as_csv, read, workbook


def rewrite_sheet(path, pattern, replacement):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    parts["xl/worksheets/sheet1.xml"], count = re.subn(
        pattern, replacement, parts["xl/worksheets/sheet1.xml"]
    )
    assert count
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, content)


def sheet_of(path):
    header, *rows = openpyxl.load_workbook(path).active.iter_rows()
    return [{heading.value: cell for heading, cell in zip(header, row, strict=True)} for row in rows]


def test_the_sheet_with_the_columns_is_found_under_its_title(tmp_path):
    path = workbook(tmp_path / "a.xlsx", Notes=[["Read me"]], Data=[["March"], [], HEADER, [], *TICKETS])
    assert [[cells["id"], state] for cells, state in read(path)] == [row[:2] for row in TICKETS]


def test_two_sheets_that_fit_need_the_flag(tmp_path):
    path = workbook(tmp_path / "a.xlsx", Jan=[["text"], ["a"]], Feb=[["text"], ["b"]])
    with pytest.raises(SettingsError, match=r'"Jan", "Feb"; choose one with --sheet'):
        read(path)
    with pytest.raises(SettingsError, match='its sheets are "Jan", "Feb"'):
        read(path, sheet="Mar")
    assert read(path, sheet="feb") == [({"text": "b"}, "b")]


def test_a_sheets_cells_are_what_its_author_saw(tmp_path):
    day, moment = dt.date(2024, 3, 1), dt.datetime(2024, 3, 1)
    cells = [
        "a_x000D_\nb",
        (7, "000"),
        (12345, "000"),
        (7, '"INV-"00\\-00'),
        (7, "0.00"),
        2.5,
        day,
        moment,
        "x",
    ]
    path = workbook(tmp_path / "a.xlsx", Data=[["text", *"abcdefg"], cells])
    rewrite_sheet(path, rb'<dimension ref="[^"]*"', b'<dimension ref="A1:A1"')
    ((found, state),) = read(path)
    assert list(found.values()) == ["a\r\nb", "007", "12345", "INV-00-07", 7, 2.5, day, moment, "x"]
    assert (state, list(found)[-1]) == ("a\nb", "column_9")


def test_a_formula_is_its_value_and_one_without_a_value_is_the_rows_error(tmp_path):
    path = workbook(
        tmp_path / "a.xlsx", Data=[["id", "text"], [1, "=B9"], [2, "=B8"], [3, "#N/A"], [4, "=B7"]]
    )
    rewrite_sheet(path, rb'<c r="B2".*?</c>', b'<c r="B2" t="str"><f>B9</f><v>hello</v></c>')
    rewrite_sheet(path, rb'<c r="B5".*?</c>', b'<c r="B5" t="str"><f>B7</f><v></v></c>')
    no_value = "text: holds an error, or a formula that was never calculated"
    blank = "text: is blank, so there is nothing to classify"
    assert [state for _, state in read(path)] == ["hello", no_value, no_value, blank]


def test_excel_output_keeps_types_and_text_stays_text(batch):
    row = {"text": "=1+1", "id": "007", "n": 7, "big": 2**60 + 1, "nan": float("nan"), "=h": "#N/A"}
    Path("in.jsonl").write_text(json.dumps(row | {"odd": "a\x1b\r_x0041_\ud800", "tags": ["a"]}))
    assert batch("in.jsonl", "-o", "out.xlsx").status == 0
    (cells,) = sheet_of("out.xlsx")
    assert [cells[name].value for name in row] == ["=1+1", "007", 7, str(2**60 + 1), None, "#N/A"]
    assert [cells[name].data_type for name in ("text", "=h")] == ["s", "s"]
    assert (cells["tags"].value, cells["team_answer"].value) == ('["a"]', "-other")
    assert (cells["team_review"].value, cells["mood_answer"].value, cells["error"].value) == (True, 1, None)
    with zipfile.ZipFile("out.xlsx") as archive:
        stored = "".join(archive.read(name).decode() for name in archive.namelist())
    assert "<f>" not in stored
    assert unescape(re.search(">(a_x001B_.*?)<", stored)[1]) == "a\x1b\r_x0041_\\ud800"


def test_text_too_long_for_a_cell_goes_on_in_further_columns(batch):
    text = "a" * 32_766 + "😀" * 20_000 + "end"
    Path("in.csv").write_text(as_csv([["text", "id"], [text, "1"], ["short", "2"]]), encoding="utf-8")
    done = batch("in.csv", "-o", "out.xlsx")
    long, short = sheet_of("out.xlsx")
    parts = [long[name].value for name in ("text", "text (part 2)", "text (part 3)")]
    assert "".join(parts) == text
    assert max(len(part.encode("utf-16-le")) // 2 for part in parts) <= 32_767
    assert (long["id"].value, short["id"].value, short["text (part 2)"].value) == ("1", "2", None)
    assert (done.status, done.logged) == (3, ["text too long for a cell goes on in the next columns"])


def test_more_rows_than_a_sheet_holds_are_refused_before_any_is_scored(batch, monkeypatch):
    monkeypatch.setattr("nimble_worker.batch.writers.excel._MAX_ROWS", 3)
    done = batch("-", "-o", "out.xlsx", stdin=b"a\nb\nc\n")
    assert (done.status, batch.scorer.jobs) == (2, [])
    assert "a sheet holds 2 rows, and the input has 3" in done.stderr


TYPED = pa.table(
    {
        "text": pa.array(["charged", None, "b"], pa.large_string()),
        "id": pa.array([2**63 + 1, None, 2], pa.uint64()),
        "at": pa.array([1, None, 10**9], pa.timestamp("ns", "UTC")),
        "price": pa.array([Decimal("1.50"), None, None], pa.decimal128(5, 2)),
        "ratio": pa.array([0.5, None, float("inf")], pa.float32()),
        "kind": pa.array(["a", None, "a"]).dictionary_encode(),
        "tags": pa.array([[{"k": 1}], None, []]),
        "raw": pa.array([b"\xff", None, None]),
    }
)


def test_parquet_columns_pass_through_with_their_types(batch):
    pq.write_table(TYPED, "in.parquet", row_group_size=2)
    assert batch("in.parquet", "-o", "out.parquet").status == 0
    written = pq.read_table("out.parquet")
    assert written.select(TYPED.column_names).equals(pq.read_table("in.parquet").take([0, 2]))
    assert written["team_answer"].to_pylist() == ["billing", "-other"]
    kinds = [str(written[name].type) for name in ("mood_answer", "long_probability", "team_review", "error")]
    assert kinds == ["int64", "double", "bool", "string"]


def test_parquet_values_that_json_or_excel_lack_become_text(batch):
    pq.write_table(TYPED, "in.parquet")
    first, second = batch("in.parquet").rows
    assert [first[name] for name in ("id", "price", "tags", "raw")] == [2**63 + 1, "1.50", [{"k": 1}], "/w=="]
    assert (first["at"], second["ratio"]) == ("1970-01-01 00:00:00.000000001Z", "inf")
    assert batch("in.parquet", "-o", "out.xlsx").status == 0
    assert [sheet_of("out.xlsx")[0][name].value for name in ("id", "price")] == [str(2**63 + 1), 1.5]


def test_parquet_output_gives_a_column_the_type_that_holds_all_its_cells(batch):
    rows = [
        {"text": "a", "n": 1, "x": 1, "mixed": 1, "big": 2**60 + 1},
        {"text": "b", "x": 0.5, "mixed": "007"},
    ]
    Path("in.json").write_text(json.dumps([*rows, {"text": "c", "big": 0.5}]))
    assert batch("in.json", "-o", "out.parquet").status == 0
    assert pq.read_table("out.parquet", columns=["n", "x", "mixed", "big"]).to_pydict() == {
        "n": [1, None, None],
        "x": [1.0, 0.5, None],
        "mixed": ["1", "007", None],
        "big": [str(2**60 + 1), None, "0.5"],
    }


@pytest.mark.parametrize(("name", "extra"), [("out.xlsx", "excel"), ("out.parquet", "parquet")])
def test_a_missing_library_is_named_before_any_row_is_scored(batch, monkeypatch, name, extra):
    monkeypatch.setattr("nimble_worker.batch.table.find_spec", lambda library: None)
    done = batch("-", "-o", name, stdin=b"a\n")
    assert (done.status, batch.scorer.jobs) == (2, [])
    assert f"nimble-worker[{extra}]" in done.stderr
