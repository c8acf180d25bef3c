"""Labels as exports hold them, read alike by `eval`, `calibrate` and `train`."""

import json
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from nimble_worker.core.errors import SettingsError
from nimble_worker.core.job import questions_from
from nimble_worker.evaluation.reading import DatasetOptions, read_labelled
from nimble_worker.training.reading import open_dataset
from nimble_worker.training.run import labelling_of
from tests.batch.rig import as_csv, workbook
from tests.tiny_vits import write_tiny_vit

QUEUE = {"queue": {"type": "choice", "criteria": ["accounts", "repairs", "keys"]}}
NAMES = ["repairs", "repairs", "repairs", "keys", "keys", "accounts"]
INDICES = [1, 1, 1, 2, 2, 0]
TEXTS = [f"Request {letter}" for letter in "abcdef"]


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def graded(path, questions, **flags):
    """Each labelled row's option, and the notes."""
    labelled = read_labelled([str(path)], DatasetOptions(questions_from(questions), **flags))
    return [label for row in labelled.rows for label in row.labels.values()], labelled.notes


def taught(path, questions, **flags):
    given = questions_from(questions)
    with open_dataset([str(path)], DatasetOptions(given, **flags)) as dataset:
        labelling = labelling_of(dataset, given)
        rows = sorted(
            zip((each.source.row for each in dataset.examples), labelling.labels[:, 0], strict=True)
        )
    return [label for _, label in rows], labelling.notes


BOTH = pytest.mark.parametrize("labels_of", [graded, taught])


def written(kind, labels, column="queue", **others):
    rows = [
        {"text": f"Request {n}", column: label, **others} for n, label in zip("abcdefg", labels, strict=False)
    ]
    path = Path(f"a.{kind}")
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    else:
        table = [list(rows[0]), *(row.values() for row in rows)]
        path.write_text(as_csv(table) if kind == "csv" else "\n".join(map(json.dumps, rows)))
    return path


@BOTH
def test_a_merged_label_labels_each_of_its_rows(labels_of):
    book = openpyxl.load_workbook(
        workbook("a.xlsx", Sheet=[["queue", "text"], *zip(NAMES, TEXTS, strict=True)])
    )
    for cells in ("A2:A4", "A5:A6"):
        book.active.merge_cells(cells)
    book.save("a.xlsx")
    assert labels_of("a.xlsx", QUEUE)[0] == INDICES


@BOTH
@pytest.mark.parametrize("kind", ["jsonl", "parquet", "csv"])
def test_a_list_of_one_label_is_that_label_and_an_empty_one_is_none(labels_of, kind):
    assert labels_of(written(kind, [*([name] for name in NAMES), []]), QUEUE)[0] == INDICES


@BOTH
@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_a_nested_label_is_named_by_its_path(labels_of, kind):
    path = written(kind, [*({"field_7": {"value": name}} for name in NAMES), {"field_7": None}], "fields")
    assert labels_of(path, QUEUE, label_columns=["queue=fields.field_7.value"])[0] == INDICES


@BOTH
@pytest.mark.parametrize(
    ("levels", "labels", "indices", "is_noted"),
    [
        (["1 bell", "2 bells", "3 bells", "4 bells"], [1, 2, 3], [0, 1, 2], False),
        (["1 bell", "2 bells", "3 bells", "4 bells"], [1, 2, 4], [0, 1, 3], False),
        (["P3", "P2", "P1"], [1, 2, 3], [2, 1, 0], False),
        (["1 bell", "2 bells", "3 bells"], [0, 1, 2], [0, 1, 2], True),
        (["poor", "fair", "good", "fine"], [1, 2, 3], [1, 2, 3], True),
        (["poor", "fair", "good"], [0, 1, 2], [0, 1, 2], False),
        (["1.5 m", "2.5 m", "3.5 m"], [0, 1, 2], [0, 1, 2], False),
    ],
)
def test_a_scores_labels_go_by_the_numbers_in_its_levels(labels_of, levels, labels, indices, is_noted):
    found, notes = labels_of(written("csv", labels * 2), {"queue": {"type": "score", "criteria": levels}})
    assert (found, "counting from 0" in " ".join(notes)) == (indices * 2, is_noted)


@BOTH
def test_a_row_of_totals_without_a_text_is_not_taken_for_an_unknown_label(labels_of):
    Path("a.csv").write_text(as_csv([["text", "queue"], *zip(TEXTS, NAMES, strict=True), ["", "6 in all"]]))
    assert labels_of("a.csv", QUEUE)[0] == INDICES


def with_classes(names):
    features = {"label": {"_type": "ClassLabel", "names": names}}
    table = pq.read_table(written("parquet", [0, 0, 0, 1, 1, 2, -1], "label"))
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(table.replace_schema_metadata(metadata), "a.parquet")
    return "a.parquet"


@BOTH
def test_a_hubs_class_numbers_go_by_their_names_and_never_by_position(labels_of):
    assert labels_of(with_classes(["repairs", "keys", "accounts"]), QUEUE)[0] == INDICES
    for kind in ("choice", "score"):
        with pytest.raises(SettingsError, match="'red' is not one of its labels"):
            labels_of(with_classes(["red", "green", "blue"]), {"queue": QUEUE["queue"] | {"type": kind}})


@pytest.mark.parametrize("command", ["eval", "calibrate -o c.json"])
def test_a_tickets_state_is_not_taken_for_its_text(cli, loaded, command):
    Path("q.json").write_text(json.dumps(QUEUE))
    written("jsonl", [{"queue": name} for name in NAMES], "labels", state="open")
    done = cli(f"{command} a.jsonl -q q.json")
    assert (done.status, 'both "state" and "text"' in done.err, loaded) == (2, True, [])


@BOTH
def test_flags_read_the_text_beside_a_state(labels_of):
    path = written("jsonl", [{"queue": name} for name in NAMES], "labels", state="open")
    assert labels_of(path, QUEUE, text_columns=["text"], label_columns=["queue=labels.queue"])[0] == INDICES


def test_a_label_that_a_task_never_saw_is_its_rows_error(cli, routing):
    done = cli(f"eval {written('csv', ['billing', 'legal', 'shipping'], 'team')} --model {routing} --json")
    (failure,) = done.json()["failures"]
    assert (done.status, done.json()["rows"]) == (3, {"scored": 2, "unlabelled": 0, "failed": 1})
    assert failure["row"] == 3
    assert "'legal' is not one of its labels, which are 'billing', 'shipping'" in failure["message"]


def test_an_image_encoder_names_the_flag_that_leaves_a_files_text_out(cli, tmp_path):
    rows = [["text", "image", "label"]]
    for number in range(12):
        Image.new("RGB", (24, 24), (20 * number, 0, 255 * (number % 2))).save(f"{number}.png")
        rows.append([f"Photo {number}", f"{number}.png", ["dark", "blue"][number % 2]])
    Path("a.csv").write_text(as_csv(rows))
    train = f"train a.csv --model {write_tiny_vit(tmp_path / 'vit', 'vit')} -o shades"
    for line in (train, "eval a.csv --model shades", "batch a.csv --model shades --image-column image"):
        refused = cli(line)
        assert (refused.status in (2, 3), "--no-text" in refused.err) == (True, True), refused.err
        assert cli(f"{line} --no-text").status == 0
