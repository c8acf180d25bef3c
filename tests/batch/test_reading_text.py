"""Text files as people save them."""

import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nimble_worker.batch.table import open_table
from nimble_worker.core.errors import SettingsError
from nimble_worker.core.question_sets import load_questions
from nimble_worker.core.settings import load_settings
from tests.batch.rig import HEADER, TICKETS, as_csv, read

CLEAN = as_csv()
RECORDS = [dict(zip(HEADER, ticket, strict=True)) for ticket in TICKETS]
JSON_LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
SAVED = {
    "clean.csv": CLEAN,
    "marked.csv": CLEAN.encode("utf-8-sig"),
    "utf-16.csv": CLEAN.encode("utf-16"),
    "unmarked-utf-16.csv": CLEAN.encode("utf-16-be"),
    "windows-1252.csv": CLEAN.encode("cp1252"),
    "semicolons.csv": as_csv(delimiter=";"),
    "pipes.csv": as_csv(delimiter="|"),
    "tabs.csv": as_csv(delimiter="\t"),
    "unicode-text.txt": as_csv(delimiter="\t").encode("utf-16"),
    "no-ending": CLEAN,
    "crlf.csv": CLEAN.replace("\n", "\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r"),
    "ctrl-z.csv": CLEAN + "\x1a",
    "sep.csv": "sep=^\n" + as_csv(delimiter="^"),
    "title.csv": "Tickets, March\nExported by,someone\n\n" + CLEAN,
    "title-as-wide.csv": "Tickets, March, all teams\n" + as_csv(),
    "title-like-the-column.csv": "Text;;\n" + as_csv(delimiter=";"),
    "title-of-three-cells.csv": "Report,Tickets,Q1\n" + CLEAN,
    "title-names-the-column.csv": "Text,March export,\nOwner,Ann,\n,,\n" + CLEAN,
    "empty-rows.csv": as_csv([[], HEADER, ["", " ", ""], *TICKETS, [], ["", "", ""]]),
    "empty-columns.csv": as_csv([["", *row, "", ""] for row in (HEADER, *TICKETS)]),
    "header-case.csv": as_csv([[" ID", "Text\xa0 ", "TEAM"], *TICKETS]),
    "short-rows.csv": as_csv([HEADER, *(ticket[:2] for ticket in TICKETS)]),
    "typed.csv": as_csv(quoting=1).replace('","', '", "'),
    "zipped.csv.gz": gzip.compress(CLEAN.encode()),
    "lines.jsonl": JSON_LINES,
    "lines.json": "\n" + JSON_LINES.replace("\n", "\r\n\r\n"),
    "joined.jsonl": "\ufeff" + JSON_LINES.replace("\n", "\n\ufeff"),
    "windows-1252.jsonl": JSON_LINES.encode("cp1252"),
    "array.json": json.dumps(RECORDS, indent=2).encode("utf-16"),
    "array.jsonl": json.dumps(RECORDS),
    "wrapped.json": json.dumps({"count": 3, "tickets": RECORDS}),
    "nested.json": json.dumps({"ok": True, "data": {"users": [{"id": 1}], "tickets": RECORDS}}),
    "one-after-another.json": "".join(json.dumps(record, indent=2) for record in RECORDS),
}


def saved(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_files_ids_and_states(tmp_path, name):
    rows = read(saved(tmp_path, name, SAVED[name]))
    assert [[next(iter(cells.values())), state] for cells, state in rows] == [row[:2] for row in TICKETS]


@given(
    st.lists(st.lists(st.text("ab ,;|\t\"\n\r'=é"), min_size=2, max_size=2), max_size=5),
    st.sampled_from(",;\t|"),
)
def test_any_cells_that_a_csv_writer_wrote_come_back(tmp_path_factory, cells, delimiter):
    rows = [[str(number), *pair] for number, pair in enumerate(cells)]
    content = as_csv([HEADER, *rows], delimiter=delimiter, lineterminator="\r\n")
    path = saved(tmp_path_factory.getbasetemp(), "any.csv", content)
    assert [list(cells.values()) for cells, _ in read(path)] == rows


@pytest.mark.parametrize(
    ("name", "content", "states"),
    [
        ("one.csv", 'text\nHello, you\n"a; b"\n', ["Hello, you", "a; b"]),
        ("prose.txt", 'Hello, you\n\n"Fine", thanks\ntext\n', ["Hello, you", '"Fine", thanks', "text"]),
        ("tags.txt", "[urgent] help\n{name} wrote\n", ["[urgent] help", "{name} wrote"]),
        ("strings.json", '["a", null, "b"]', ["a", "b"]),
        ("values.jsonl", '{"text": 12}\n{"text": {"a": [1, NaN]}}', ["12", {"a": [1, None]}]),
        ("types.csv", ",text,type\n0,hello,text\n1,bye,text\n", ["hello", "bye"]),
        ("na.csv", "name,text,type\nann,hi,text\nbob,order 12,mail\n", ["hi", "order 12"]),
        ("year.csv", "Report,Tickets,Q1\nid,text,2024\n1,a,3\n", ["a"]),
        ("call.csv", "text\nCall, text, or mail\nA, b, c\n", ["Call, text, or mail", "A, b, c"]),
        ("sums.csv", "text\nPaid, twice\nSum, 1000\nNo, 2000\n", ["Paid, twice", "Sum, 1000", "No, 2000"]),
        ("call.txt", "Call, text, or mail\nFine\n", ["Call, text, or mail", "Fine"]),
        ("typed.txt", "id, text\n1, a\n", ["a"]),
        ("keyed.json", '{"texts": ["a", "b"]}', ["a", "b"]),
        ("single.json", '{"text": "a", "tags": [{"id": 1}]}', ["a"]),
        ("fr.csv", "text\nééééé\n«déjà\xa0»\n".encode("cp1252"), ["ééééé", "«déjà\xa0»"]),
        ("ru.csv", "text\nПляж\n".encode("cp1251"), ["Пляж"]),
        ("ja.csv", "text\nこんにちは\n".encode("sjis"), ["こんにちは"]),
        ("pl.csv", "text\nProszę o zwrot pieniędzy\n".encode("cp1250"), ["Proszę o zwrot pieniędzy"]),
        ("el.csv", "text\n1 Καθυστέρηση\n".encode("cp1253"), ["1 Καθυστέρηση"]),
        ("zh.csv", "text\n我的包裹沒有到\n".encode("big5"), ["我的包裹沒有到"]),
        ("padded.csv", f"text\na\0\n{'b' * 40_000}\né\n", ["a\0", "b" * 40_000, "é"]),
        ("colours.txt", "\x1b[31mfailed\x1b[0m\n", ["\x1b[31mfailed\x1b[0m"]),
        ("boundary.txt", "a" * (2**13 - 1) + "é", ["a" * (2**13 - 1) + "é"]),
        ("huge.csv", f"id,text\n1,{'a' * 300_000}\n", ["a" * 300_000]),
        ("late.csv", ("text\n" + (" " * 999 + "\n") * 300 + "é").encode("cp1252"), ["é"]),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 14 else "",
)
def test_texts_are_found(tmp_path, name, content, states):
    assert [state for _, state in read(saved(tmp_path, name, content))] == states


@pytest.mark.parametrize(
    ("name", "content", "cause", "settled", "states"),
    [
        (
            "a.csv",
            'id,text\n1,"open\n2,b\n',
            "line 2.*never closed.*--no-quotes",
            {"no_quotes": True},
            ['"open', "b"],
        ),
        ("a.tsv", 'id\ttext\n1\t"Good" one\n', "line 2.*--no-quotes", {"no_quotes": True}, ['"Good" one']),
        ("a.csv", "a;text;b,text,c\n1;2;3,4,5\n", "--delimiter", {"delimiter": ";"}, ["2"]),
        ("a.csv", "Text,March\nname,text,team\nann,a,b\n", "row 1 or row 2", {"header_row": 2}, ["a"]),
        ("a.csv", "Text,March\n\nid,text\n1,a\n", "row 1 or row 3", {"header_row": 3}, ["a"]),
        ("a.xls", "<html>\n", "is HTML.*--format lines", {"format": "lines"}, ["<html>"]),
        ("a.txt", "a,b\nc,d\ne\n", "--format lines", {"format": "lines"}, ["a,b", "c,d", "e"]),
        ("a.txt", "1,a\n2,b\n", "--format lines", {"format": "lines"}, ["1,a", "2,b"]),
        ("a.csv", "a,b\n" + "1,2\n" * 60 + "id,text\n1,a", "--header-row", {"header_row": 62}, ["a"]),
    ],
)
def test_an_ambiguous_file_names_the_flag_that_settles_it(tmp_path, name, content, cause, settled, states):
    path = saved(tmp_path, name, content)
    with pytest.raises(SettingsError, match=cause):
        read(path)
    assert [state for _, state in read(path, **settled)] == states


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (
            "a.csv",
            "Title\nid,Texts\n1,a\n",
            r'no column "text" \(did you mean "Texts"\?\); its columns are "id", "Texts"',
        ),
        ("a.csv", "id,body,type\n1,hello,text\n2,bye,photo\n", 'its columns are "id", "body", "type"'),
        ("a.csv", "id,body,via\nT-1,a,mail\nT-2,b,text\nT-3,c,mail\n", 'columns are "id", "body", "via"'),
        *(("a.csv", f"Text{pad}\nid;body\n1;a\n", "row 1 or row 2") for pad in ("", ";")),
        ("a.csv", "body\nHello, you\nBye, now\n", 'its columns are "body" .*--format lines'),
        *(("a.csv", f"text\n{word}".encode()[:-1], "not UTF-8") for word in ("Привет", "你好", "Cześć")),
        ("a.json", '{"text": "a", "comments": [{"text": "b"}]}', "say which with --records"),
        ("a.csv", "id,\x1b[2J\n1,a\n", r'"\\u001b\[2J"'),
        ("a.csv", "Text,TEXT\na,b\n", 'any of "Text", "TEXT"'),
        ("a.csv", 'id,text\n1,"open\n2,b\n3,"c"\n', "line 2: .* closes it on line 4"),
        ("a.csv", f"text\né{'a' * 40_000}\n".encode() + b"\xe9\n", r"not UTF-8 \(line 3\).*--encoding"),
        ("a.csv", "text\nab".encode("utf-16")[:-1], "not UTF-16"),
        ("a.csv", "", "has no rows"),
        ("a.json", '[{"text": "a"},\n]', "line 2, column 1"),
        ("a.json", '{"id": {"0": 1}, "text": {"0": "a"}}', "one array of objects"),
        ("a.json", "[" * 5000, "nested too deeply"),
        ("a.jsonl", "{'text': 'a'}\n", "row 1 is not valid JSON"),
        ("a.xls", b"\xd0\xcf\x11\xe0", "save it as .xlsx"),
        ("a.xlsx", "id,text", "not an .xlsx workbook"),
        ("a.parquet", b"PAR1 cut off", "cannot be read as Parquet"),
        ("a.csv.gz", gzip.compress(b"text\na\n")[:-6], "damaged gzip"),
        ("a.bin", b"\x7fELF\x02\x01\x01\0\0\x03", "is not text"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.startswith("a.") else "",
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(tmp_path, name, content, cause):
    with pytest.raises(SettingsError, match=cause):
        read(saved(tmp_path, name, content))


@pytest.mark.parametrize("word", ["naïve", "½ price", "à bientôt", "mañana", "José", "€5"])
def test_one_western_word_among_english_rows_is_not_taken_for_another_alphabet(tmp_path, word):
    content = f"text\nMy parcel has not arrived and I want a refund\nPlease call back about {word}\n"
    assert read(saved(tmp_path, "a.csv", content.encode("cp1252")))[1][1].endswith(word)


def test_a_question_file_in_a_guessed_code_page_gets_a_warning(tmp_path, caplog):
    asked = '{"q": {"type": "noul", "instructions": "Größe “ok”?"}}'
    load_questions(saved(tmp_path, "q.json", asked))
    assert not caplog.text
    load_questions(saved(tmp_path, "q.json", asked.encode("cp1252")))
    assert "q.json is not UTF-8, and is read as cp1252" in caplog.text


def test_a_guessed_code_page_gets_a_warning_and_the_flag_overrides_it(tmp_path, caplog):
    path = saved(tmp_path, "a.csv", "text\ncafé\n".encode("mac_roman"))
    assert (read(path, encoding="mac_roman")[0][1], caplog.text) == ("café", "")
    read(path)
    assert "name its encoding with --encoding" in caplog.text
    with pytest.raises(SettingsError, match=r"not UTF-8 \(line 2\)"):
        read(path, encoding="utf8")


def test_blank_and_repeated_headings_get_names_and_lose_no_cell(tmp_path):
    path = saved(tmp_path, "a.csv", ",note,note,note_1,text,\n0,a,b,c,d,\n,e,f,g,h,\n")
    assert read(path, "NOTE_2") == [
        ({"column_1": "0", "note_1_": "a", "note_2": "b", "note_1": "c", "text": "d"}, "b"),
        ({"column_1": "", "note_1_": "e", "note_2": "f", "note_1": "g", "text": "h"}, "f"),
    ]
    assert read(saved(tmp_path, "b.csv", "1,a\n"), "column_2", header_row=0)[0][1] == "a"


def test_several_columns_make_an_object_under_the_names_asked_for(tmp_path):
    path = saved(tmp_path, "a.csv", "Body,Subject Line,id\nb,s,1\n,only,2\n,,3\n")
    assert [state for _, state in read(path, "subject_line", "body")] == [
        {"subject_line": "s", "body": "b"},
        {"subject_line": "only"},
        '["Subject Line"]: is blank, so there is nothing to classify',
    ]


def test_a_file_of_texts_without_a_header_is_not_cut_at_its_commas(tmp_path):
    path = saved(tmp_path, "a.csv", "Hello, you\nBye, now\n")
    assert [state for _, state in read(path, "column_1", header_row=0)] == ["Hello, you", "Bye, now"]


def test_a_nested_field_is_named_by_its_path(tmp_path):
    path = saved(tmp_path, "a.json", '{"issues": [{"fields": {"body": "a"}}, {"fields": 1}], "b": [{}]}')
    first, second = (state for _, state in read(path, "fields.body"))
    assert (first, "is blank" in second) == ("a", True)
    with pytest.raises(SettingsError, match=r'no column "fields\.title"'):
        read(path, "fields.title")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("id,text,team\n1,Hello, you,\n2,b,\n", "has 4 cells, and the header 3"),
        ("id,text\n\ufeffid,text\n2,b\n", "repeats the header"),
        ('id\ttext\n0\t"open\n1\t5"\n2\tb\n', "2 rows joined by quotes; give --no-quotes"),
    ],
)
def test_a_row_that_would_be_misread_gets_an_error(tmp_path, content, cause):
    first, second = (state for _, state in read(saved(tmp_path, "a.csv", content)))
    assert (cause in first, second) == (True, "b")


def test_a_bad_row_is_that_rows_fault_alone(tmp_path):
    shifted = read(saved(tmp_path, "a.csv", "id,text\n1,a, b\n2,c,\n"))
    assert [state[:36] for _, state in shifted] == ["row: has 3 cells, and the header 2; ", "c"]
    lines = ['{"text": "a"}', '{"text": "b', "7", '{"text": "c", "text": "d"}', '{"text": "\\ud800"}']
    deep = '{"text": ' + "[" * 70 + "]" * 70 + "}"
    states = [state for _, state in read(saved(tmp_path, "a.jsonl", "\n".join([*lines, deep, '"e"'])))]
    causes = ["a", "not valid JSON", "neither an object", '"text" twice', "lone surrogate", "deeper", "e"]
    assert [cause in state for cause, state in zip(causes, states, strict=True)] == [True] * 7


def test_an_input_that_is_written_to_meanwhile_stops_the_reading(tmp_path):
    path = saved(tmp_path, "a.csv", CLEAN)
    with open_table(path) as table:
        path.write_text("id,text\n1,other\n")
        with pytest.raises(SettingsError, match="was written to"):
            next(table.rows())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_question_and_settings_files_are_read_however_they_were_saved(tmp_path, encoding, line_end):
    asked = '{"q": {"type": "noul",\n"instructions": "Größe “ok”?"}}'.replace("\n", line_end)
    assert load_questions(saved(tmp_path, "q.json", asked.encode(encoding)))[0].instructions == "Größe “ok”?"
    config = saved(tmp_path, "c.toml", f'lanes = 2{line_end}name = "café"{line_end}'.encode(encoding))
    assert load_settings({}, config, {}).name == "café"
