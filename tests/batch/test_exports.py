"""Exports as help desks, issue trackers, databases and data set hubs write them."""

import base64
import csv
import datetime
import io
import json
import re
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from nimble_worker.core.errors import SettingsError
from nimble_worker.core.question_sets import load_questions
from tests.batch.rig import as_csv, read, workbook
from tests.batch.test_reading_text import saved

HEADER = ["key", "text", "queue"]
ROWS = [
    ["T-1", "The heater rattles", "repairs"],
    ["T-2", "Send me a receipt", "accounts"],
    ["T-3", "My key is lost", "repairs"],
]
TEXTS = [row[1] for row in ROWS]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
GRIDS = pytest.mark.parametrize("kind", ["csv", "tsv", "xlsx"])


def grid(folder, kind, rows):
    if kind == "xlsx":
        return workbook(folder / "a.xlsx", Sheet=rows)
    return saved(folder, f"a.{kind}", as_csv(rows, delimiter="," if kind == "csv" else "\t"))


def states(path, *columns, **options):
    return [state for _, state in read(path, *columns, **options)]


@GRIDS
@pytest.mark.parametrize("above", [1, 2, 70])
@pytest.mark.parametrize(
    "second",
    [["key", "tag", "tag", "text", "queue"], ["text", "key"], ["Queue", "Key", "Text"]],
    ids=["wider", "narrower", "reordered"],
)
def test_exports_with_different_headers_joined_end_to_end_are_refused(tmp_path, kind, above, second):
    below = [[f"{heading} {number}" for heading in second] for number in range(4)]
    path = grid(tmp_path, kind, [HEADER, *(ROWS * 30)[:above], second, *below])
    with pytest.raises(SettingsError, match=f"(line|row) {above + 2}: a second header, which differs"):
        read(path)
    assert len(read(path, header_row=above + 2)) == 4


@GRIDS
def test_a_row_that_is_like_the_header_is_read_once_the_header_is_named(tmp_path, caplog, kind):
    rows = [["name", "type", "text"], ["id", "int", "The key"], ["name", "text", "What it is called"]]
    with pytest.raises(SettingsError, match="--header-row 1 if it is only a row"):
        read(path := grid(tmp_path, kind, rows))
    assert states(path, header_row=1) == ["The key", "What it is called"]
    assert "3 is read as a row; if it is a second header" in caplog.text


@pytest.mark.parametrize("kind", ["csv", "tsv"])
def test_a_footer_is_error_rows_unless_short_rows_are_kept(batch, tmp_path, kind):
    rows = [[text, key, queue] for key, text, queue in (HEADER, *ROWS)]
    path = grid(tmp_path, kind, [*rows, [], ["Open requests"], ["Printed on Monday"]])
    done = batch(path)
    assert [row.get("error", {}).get("row") for row in done.rows] == [None, None, None, 6, 7]
    assert (done.status, "3 rows answered, 2 failed, 1 skipped as blank" in done.stderr) == (3, True)
    assert batch(path, "--keep-short-rows").status == 0


@GRIDS
@pytest.mark.parametrize("width", [2, 3])
def test_unlabelled_texts_after_a_blank_row_are_answered_with_a_warning(tmp_path, caplog, kind, width):
    rows = [[text, key, queue] for key, text, queue in (HEADER, *ROWS)]
    rows += [["", "", ""], ["It leaks", "", ""], ["No hot water", "", ""]]
    assert states(grid(tmp_path, kind, [row[:width] for row in rows])) == [*TEXTS, "It leaks", "No hot water"]
    assert "6 may begin a footer" in caplog.text


@GRIDS
def test_a_blank_row_within_the_table_makes_no_footer_of_what_follows(tmp_path, kind):
    rows = [HEADER, ROWS[0], [], ["", "No key yet"], ROWS[1], [], ROWS[2][:2]]
    assert states(grid(tmp_path, kind, rows)) == [TEXTS[0], "No key yet", *TEXTS[1:]]


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize(
    ("header", "broken", "lines"),
    [
        ("key,text,queue", "T-9,Good morning\nthe tap drips,repairs", 2),
        ("key,text,queue", "T-9,Hi\nthe tap drips\nRegards,repairs", 3),
        ("key,text,queue", "T-9,Hi\n\nmy 2 taps drip,repairs", 3),
    ],
)
def test_each_line_of_a_row_that_a_line_break_split_gets_an_error(tmp_path, delimiter, header, broken, lines):
    whole = [",".join(record[name] for name in header.split(",")) for record in RECORDS]
    path = saved(tmp_path, "a.csv", "\n".join([header, broken, *whole]).replace(",", delimiter))
    found = states(path)
    assert len(found) == len(list(filter(None, broken.split("\n")))) + len(TEXTS)
    assert all(f"lines 2 to {lines + 1} look like one row" in state for state in found[: -len(TEXTS)])
    assert found[-len(TEXTS) :] == TEXTS


def test_a_full_row_is_answered_whatever_line_follows_it(batch, tmp_path):
    done = batch(saved(tmp_path, "a.csv", "key,text\n1,Too hot\n2,Too cold\nApril\n3,No light\n"))
    assert [row["key"] for row in done.rows if "answers" in row] == ["1", "2", "3"]
    assert re.search("line 4 has fewer cells.*a line break.*--keep-short-rows", "".join(done.logged))


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ("key,text,queue\n1,Too hot\n2,Too cold\n3,No light,repairs\n", ["Too hot", "Too cold", "No light"]),
        ("key,text,queue\n1,Too hot\n,Too cold\n3,No light,repairs\n", ["Too hot", "Too cold", "No light"]),
        ("by,text,queue\nAl,Too hot\nJo Li,Thanks\nBo,No light,repairs\n", ["Too hot", "Thanks", "No light"]),
        ("text,note\nToo hot,call back\nThanks\nNo light,sent on\n", ["Too hot", "Thanks", "No light"]),
        ("text,queue\nToo hot\nThanks,accounts\nNo light,repairs\n", ["Too hot", "Thanks", "No light"]),
    ],
)
def test_rows_that_only_leave_out_their_last_blanks_are_read(tmp_path, content, texts):
    assert states(saved(tmp_path, "a.csv", content)) == texts


@pytest.mark.parametrize(
    "content",
    [
        'text\n"Roomy, at last\nQuiet\nA gap of 2"\nCheap\n',
        'n,text\n1,"Roomy\n2,Quiet\n3,A 2"\n4,Cheap\n',
        'n;text\n1;"Roomy\n\n2;Quiet\n3;A 2"\n4;Cheap\n',
        'n\ttext\n1\t"Roomy\t\n2\tQuiet\n3\tA 2"\n4\tCheap\n',
    ],
)
def test_stray_quotes_that_may_join_rows_get_a_warning(tmp_path, caplog, content):
    path = saved(tmp_path, "a.csv", content)
    assert (len(read(path, no_quotes=True)), caplog.text) == (4, "")
    assert len(read(path)) == 2
    assert re.search("line 2 .*--no-quotes", caplog.text)


@pytest.mark.parametrize(("delimiter", "within"), [(",", ";"), (",", "|"), (";", ","), ("\t", ",")])
def test_a_list_in_a_cell_does_not_choose_the_delimiter(tmp_path, delimiter, within):
    lists = ["post text fax call", "post fax call web", "web fax call post"]
    rows = [[key, text, its.replace(" ", within)] for (key, text, _), its in zip(ROWS, lists, strict=True)]
    path = saved(tmp_path, "a.csv", as_csv([HEADER, *rows], delimiter=delimiter))
    assert [list(cells.values()) for cells, _ in read(path)] == rows


@pytest.mark.parametrize(
    ("name", "form"), [("a.csv", "text\r{}\r{}"), ("a.txt", "{}\n{}"), ("a.json", '["{}", "{}"]')]
)
def test_mac_roman_is_read(tmp_path, name, form):
    texts = ["The door doesn’t shut and I can’t lock it", "That’s all"]  # noqa: RUF001
    assert states(saved(tmp_path, name, form.format(*texts).encode("mac_roman"))) == texts


@pytest.mark.parametrize(
    ("row", "text"),
    [
        (r'"1","It shows \"no signal\", in C:\tv"', r'It shows "no signal", in C:\tv'),
        (r'"1","A 32\" screen, in C:\\"', 'A 32" screen, in C:\\'),
        (r'"1","It is in C:\tv\"', "It is in C:\\tv\\"),
    ],
)
def test_a_backslash_escapes_a_quote_only_where_the_file_is_not_valid_otherwise(tmp_path, row, text):
    assert states(saved(tmp_path, "a.csv", f'"id","text"\n{row}\n"2","b, c"\n')) == [text, "b, c"]


@pytest.mark.parametrize("kind", ["csv", "xlsx", "parquet"])
def test_columns_under_one_heading_are_one_text(batch, tmp_path, kind):
    rows = [["key", "Note", "Note", "Note"], ["T-1", "Rang twice", "", "No reply"], ["T-2", "", "", ""]]
    if kind == "parquet":
        columns = [list(column) for column in zip(*rows[1:], strict=True)]
        pq.write_table(pa.table(columns, names=rows[0]), path := tmp_path / "a.parquet")
    else:
        path = grid(tmp_path, kind, rows)
    done = batch(path, "--text-column", "note")
    assert [job.state for job in batch.scorer.jobs] == ["Rang twice\n\nNo reply"]
    assert (done.status, "is blank" in done.rows[1]["error"]["message"]) == (3, True)


COLUMNS = {name: [record[name] for record in RECORDS] for name in HEADER}
PAGES = [RECORDS[:2], RECORDS[2:]]
DOCUMENTS = {
    "columns": json.dumps({"made": "today", **COLUMNS}, indent=1),
    "columns-on-a-line": json.dumps(COLUMNS),
    "columns-within": json.dumps({"data": COLUMNS}),
    "pages": "".join(map(json.dumps, PAGES)),
    "a-page-a-line": "\n".join(map(json.dumps, [*PAGES, []])),
    "an-array-of-pages": json.dumps(PAGES),
    "wrapped-pages": "".join(json.dumps({"next": None, "items": page}, indent=1) for page in PAGES),
}


@pytest.mark.parametrize("name", DOCUMENTS)
def test_json_in_columns_or_pages_gives_each_row(tmp_path, name):
    assert read(saved(tmp_path, "a.json", DOCUMENTS[name])) == list(zip(RECORDS, TEXTS, strict=True))


@pytest.mark.parametrize(
    ("name", "content", "path"),
    [
        ("a.json", json.dumps({"cases": RECORDS, "macros": [{"text": "Dear"}]}), "cases"),
        ("a.json", json.dumps({"data": {"cases": RECORDS}, "macros": [{"text": "Dear"}]}), "data.cases"),
        ("a.json", json.dumps({"id": 7, "text": TEXTS}), "text"),
        ("a.jsonl", "\n".join(json.dumps({"cases": page}) for page in PAGES), "cases"),
    ],
)
def test_records_names_the_array_where_it_is_not_plain(tmp_path, name, content, path):
    file = saved(tmp_path, name, content)
    with pytest.raises(SettingsError, match="--records"):
        read(file)
    assert states(file, records=path) == TEXTS
    with pytest.raises(SettingsError, match=f'no array "case"; it has "{path}"'):
        read(file, records="case")


def test_a_lone_row_whose_text_is_a_list_gets_a_warning(tmp_path, caplog):
    pq.write_table(pa.table({"text": [TEXTS]}), tmp_path / "a.parquet")
    assert states(tmp_path / "a.parquet") == [TEXTS]
    assert "is a list and gets one answer" in caplog.text


def test_a_merged_cell_is_in_each_row_that_it_spans(tmp_path):
    book = openpyxl.load_workbook(path := grid(tmp_path, "xlsx", [HEADER, *ROWS, [], ["T-4", "Hello"]]))
    book.active.merge_cells("C3:C5")
    book.save(path)
    assert [cells["queue"] for cells, _ in read(path)] == ["repairs", "accounts", "accounts", None]


def strict(name, data):
    old = rb"http://schemas\.openxmlformats\.org/(spreadsheetml|officeDocument)/2006/"
    return name, re.sub(old, rb"http://purl.oclc.org/ooxml/\1/", data)


@pytest.mark.parametrize(
    "change",
    [
        strict,
        lambda name, data: None if name.endswith("styles.xml") else (name, data),
        lambda name, data: (name.replace("sharedS", "SharedS").replace("sheet1", "Sheet1"), data),
    ],
    ids=["strict", "without-styles", "capitals"],
)
def test_a_workbook_that_another_program_packed_is_read(tmp_path, change):
    rows = [HEADER, *([(number, "0.0"), *row[1:]] for number, row in enumerate(ROWS))]
    with (
        zipfile.ZipFile(grid(tmp_path, "xlsx", rows)) as old,
        zipfile.ZipFile(tmp_path / "b.xlsx", "w") as new,
    ):
        for part in filter(None, (change(name, old.read(name)) for name in old.namelist())):
            new.writestr(*part)
    assert [(cells["key"], state) for cells, state in read(tmp_path / "b.xlsx")] == list(enumerate(TEXTS))


def test_sparks_times_beyond_the_range_of_nanoseconds_are_kept(batch):
    times = [datetime.datetime(*day) for day in ((1, 1, 1), (2025, 5, 6, 7, 8, 9, 10), (9999, 12, 31))]
    table = pa.table({"text": TEXTS, "until": times, "past": [[time] for time in times]})
    pq.write_table(table, "a.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    written = [time.isoformat() for time in times]
    assert [(row["until"], *row["past"]) for row in batch("a.parquet").rows] == [(t, t) for t in written]
    batch("a.parquet", "-o", "out.parquet")
    assert pq.read_table("out.parquet")["until"].to_pylist() == times


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_an_image_that_is_stored_with_its_path_is_read_from_its_bytes(batch, tmp_path, kind):
    Image.new("RGB", (4, 4), "red").save(stored := io.BytesIO(), "PNG")
    Image.new("RGB", (4, 4), "blue").save("near.png")
    data = stored.getvalue() if kind == "parquet" else base64.b64encode(stored.getvalue()).decode()
    pairs = [(data, "far/away.png"), (data, "near.png"), (None, "near.png")]
    rows = [{"image": {"bytes": data, "path": path}} for data, path in pairs]
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), "a.parquet")
    else:
        saved(tmp_path, "a.jsonl", "\n".join(map(json.dumps, rows)))
    assert batch(f"a.{kind}", "--image-column", "image").status == 0
    expected = [stored.getvalue(), stored.getvalue(), (tmp_path / "near.png").read_bytes()]
    assert [job.images[0].data for job in batch.scorer.jobs] == expected


def test_a_question_files_ignored_fields_are_named(tmp_path, caplog):
    asked = {"type": "choice", "instructions": "Which?", "criteria": ["a", "b"], "threshold": 0.5}
    plain = load_questions(saved(tmp_path, "q.json", json.dumps({"questions": {"q": asked}})))
    assert not caplog.text
    foreign = {"questions": {"q": asked | {"multi_label": True, "template": "On {}"}}, "top_k": 2}
    assert load_questions(saved(tmp_path, "q.json", json.dumps(foreign))) == plain
    assert re.search('"top_k", "multi_label", "template".*a noul per label', caplog.text)


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_the_columns_are_listed_though_a_footer_is_longer_than_the_table(tmp_path, quoting):
    rows = [["key", "body", "queue"], *ROWS[:2], [], ["Open requests"], ["Private"], ["Printed on Monday"]]
    with pytest.raises(SettingsError, match='its columns are "key", "body", "queue"'):
        read(saved(tmp_path, "a.csv", as_csv(rows, quoting=quoting)))
