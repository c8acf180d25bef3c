"""What `batch` writes and says."""

import csv
import json
import re
from pathlib import Path

import pytest
from PIL import Image

from nimble_worker import Classifier
from nimble_worker.core.errors import DeviceError, ScoringError
from tests.batch.rig import HEADER, TICKETS, as_csv
from tests.support import run_command
from tests.tiny_lfm2 import write_tiny_lfm2_vl

CLEAN = as_csv().encode()


def csv_rows(path, **dialect):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, **dialect))


def test_each_row_gets_the_bits_that_the_model_gives_its_text_alone(tiny_t5, tmp_path):
    texts = [f"ticket {number} " + "was charged " * (number % 5) + "twice" for number in range(20)]
    piped = as_csv([["Body"], *([text] for text in texts)]).encode()
    done = run_command("batch", "-", "-q", "triage", "--text-column", "body", "--model", tiny_t5, stdin=piped)
    assert done.returncode == 0, done.stderr
    with Classifier(tiny_t5, device="cpu") as classifier:
        alone = [json.loads(classifier.classify(text, "triage").to_json())["answers"] for text in texts]
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    assert [(row["Body"], row["answers"]) for row in rows] == list(zip(texts, alone, strict=True))


@pytest.mark.parametrize(("name", "delimiter"), [("out.csv", ","), ("out.TSV", "\t")])
def test_flat_output_has_the_inputs_columns_and_then_each_questions(batch, name, delimiter):
    assert batch("-", "-o", name, stdin=CLEAN).status == 0
    rows = csv_rows(name, delimiter=delimiter)
    assert [[row[column] for column in HEADER] for row in rows] == TICKETS
    assert list(rows[0].items())[3:] == [
        *(("team_answer", "billing"), ("team_probability", "0.875")),
        *(("team_confidence", "0.75"), ("team_review", "false")),
        *(("long_answer", "yes"), ("long_probability", "0.75"), ("long_confidence", "0.5")),
        *(
            ("mood_answer", "1"),
            ("mood_score", "0.75"),
            ("mood_probability", "0.75"),
            ("mood_confidence", "0.5"),
        ),
        *(("warnings", ""), ("error", "")),
    ]
    assert [rows[2][f"long_{part}"] for part in ("answer", "probability", "confidence")] == [
        "no",
        "0.125",
        "0.75",
    ]


def test_a_spreadsheets_csv_comes_back_marked_as_utf_8(batch):
    batch("-", "-o", "out.csv", stdin=as_csv().encode("cp1252"))
    assert Path("out.csv").read_text(encoding="utf-8").startswith("\ufeffid,text")


def test_what_a_spreadsheet_would_run_stays_text_in_csv(batch):
    risky = ["=1+1", "+A1", "-1+1", "@SUM(A1)", " =1", "\t=1", "\r=1", "\uff1d1"]
    plain = ["-5", "+1.5", "-1,5", "a=b", "007"]
    table = [["text", "=cell"], *(["a", cell] for cell in risky + plain)]
    batch("-", "-o", "out.csv", stdin=as_csv(table, lineterminator="\r\n").encode())
    rows = csv_rows("out.csv")
    assert [row["'=cell"] for row in rows] == [f"'{cell}" for cell in risky] + plain
    assert rows[0]["team_answer"] == "'-other"


def test_a_row_that_cannot_be_scored_gets_an_error_in_its_place(batch):
    table = [["id", "text"], [1, "charged"], [2, " "], ["", ""], [3, "x" * 1001], [4, "nan"], [5, "fine"]]
    batch.scorer.faults["nan"] = ScoringError("the model gave a NaN")
    done = batch("-", stdin=as_csv(table).encode())
    assert done.status == 3
    assert [(row["id"], "answers" in row, row.get("error", {}).get("code")) for row in done.rows] == [
        *(("1", True, None), ("2", False, "invalid_job"), ("3", False, "prompt_too_long")),
        *(("4", False, "scoring_failed"), ("5", True, None)),
    ]
    assert "row 5: state: is too long; the limit is 1000" in done.stderr
    assert "2 rows answered, 3 failed, 1 skipped as blank" in done.stderr


def test_a_failure_that_may_pass_is_tried_again_and_a_dead_device_ends_the_run(batch):
    batch.scorer.faults = {
        "a": ScoringError("out of memory", retryable=True),
        "c": DeviceError("it fell off"),
    }
    done = batch("-", stdin=b"a\nb\nc\nd\n")
    assert (done.status, [(row["text"], "answers" in row) for row in done.rows]) == (
        1,
        [("a", True), ("b", True)],
    )


def test_the_summary_gives_each_answers_share_and_those_to_review(batch):
    lines = [" ".join(line.split()) for line in batch("-", stdin=CLEAN).stderr.splitlines()]
    assert lines[1:7] == [
        *("team -other 2 66.7%", "billing 1 33.3%", "(to review) 2 66.7%"),
        *("long yes 2 66.7%", "no 1 33.3%", "mood 1 cross 3 100.0%"),
    ]


def test_an_input_column_that_the_output_needs_is_kept_under_another_name(batch):
    piped = b"text,answers,input_answers,Error,team_answer\na,1,2,3,4\n"
    done = batch("-", stdin=piped)
    assert list(done.rows[0].items())[1:4] == [
        ("input_answers_", "1"),
        ("input_answers", "2"),
        ("input_Error", "3"),
    ]
    assert 'the input\'s column "Error" is written as "input_Error"' in done.logged
    batch("-", "-o", "out.csv", stdin=piped)
    (row,) = csv_rows("out.csv")
    assert (row["answers"], row["input_team_answer"], row["team_answer"]) == ("1", "4", "'-other")


def test_json_lines_are_valid_whatever_the_cells_hold(batch):
    done = batch("-", stdin=b'{"text": "a\\u2028\\u009b", "x": NaN, "y": "\\ud800"}\n{"oops\n')
    assert done.stdout.isascii()
    assert list(done.rows[0].values())[:3] == ["a\u2028\x9b", None, "\ud800"]
    assert list(done.rows[1]) == ["error"]


def test_image_paths_are_relative_to_the_input_and_a_missing_one_is_its_rows_error(batch):
    Path("export").mkdir()
    Path("export/a.png").write_bytes(b"picture")
    Path("export/in.csv").write_text(
        "text,shot\nsee,a.png\n,a.png\nnone,\ngone,b.png\nweb,https://example.com/a\n"
    )
    done = batch("export/in.csv", "--image-column", "Shot")
    sent = [(job.state, [image.data for image in job.images]) for job in batch.scorer.jobs]
    assert sent == [("see", [b"picture"]), ("", [b"picture"]), ("none", [])]
    assert "b.png" in done.rows[3]["error"]["message"]
    assert "never fetched" in done.rows[4]["error"]["message"]


def test_without_a_text_column_the_column_image_is_read(batch):
    Path("a.png").write_bytes(b"picture")
    Path("photos.csv").write_text("id,Image\n1,a.png\n")
    batch("photos.csv")
    assert [[image.data for image in job.images] for job in batch.scorer.jobs] == [[b"picture"]]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-o out.json", "one of jsonl, csv"),
        ("-o nowhere/out.csv", "no folder nowhere"),
        ("-o .", "is a folder"),
        ("--resume", "needs an --output"),
        ("-o out.csv --resume --overwrite", "not both"),
        ("--output-format xlsx", "only to a file"),
        ("-o out.csv --logits", "needs JSON Lines"),
        ("--sheet Jan", "--sheet is for xlsx"),
        ("--encoding hex", "is unknown"),
        ("--delimiter ab", "one character"),
        ("--format pdf", "expected one of"),
    ],
)
def test_flags_that_cannot_work_are_refused_before_any_row_is_scored(batch, flags, cause):
    done = batch("-", *flags.split(), stdin=CLEAN)
    assert (done.status, batch.scorer.jobs) == (2, [])
    assert cause in done.stderr


def test_the_manual_names_every_flag(batch):
    manual = (Path(__file__).parents[2] / "docs" / "batch.md").read_text(encoding="utf-8")
    own = re.sub(r"─ (Model|Settings|Balancer behind a proxy) ─[^╰]*", "", batch("--help").stdout)
    flags = set(re.findall(r"│ (--[a-z-]+)", own)) - {"--help"}
    assert len(flags) > 15
    assert [flag for flag in flags if flag not in manual] == []


def test_a_picture_that_cannot_be_decoded_is_its_rows_error(tmp_path):
    model = write_tiny_lfm2_vl(tmp_path / "tiny-vl")
    for colour in ("red", "blue"):
        Image.new("RGB", (40, 30), colour).save(tmp_path / f"{colour}.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "red.png").read_bytes()[:50])
    (tmp_path / "in.csv").write_text("shot\nred.png\ncut.png\nblue.png\n")
    done = run_command(
        "batch", tmp_path / "in.csv", "-q", "sentiment", "--image-column", "shot", "--model", model
    )
    assert done.returncode == 3, done.stderr
    red, cut, blue = map(json.loads, done.stdout.splitlines())
    assert red["answers"] != blue["answers"]
    assert cut["error"]["message"].startswith("images[0]: ")
