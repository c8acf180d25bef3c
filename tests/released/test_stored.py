"""Files that the release wrote open whole, and the same commands still write all that they held."""

import csv
import json
import shutil
from pathlib import Path

import openpyxl
import pyarrow.parquet
import pytest

from nimble_worker import Classifier
from tests.released import stored
from tests.released.compare import losses, shape_of
from tests.released.internals import load_settings
from tests.released.rig import FIXTURES, attempt, recorded, run
from tests.released.stored import ROWS_KEPT, SOME_ROWS_FAILED, off_the_machine

T5 = FIXTURES / "built" / "t5"
CALIBRATION = FIXTURES / "calibration" / "calibration.json"
# Far above what the order of a processor's sums does to a logit in fp32.
TOLERANCE = 1e-3
# These follow the order of confidences so close that rounding can swap two.
RANKED = ("curve", "best", "held_out", "safe", "mistakes", "flips")


@pytest.fixture(autouse=True)
def _beside_the_inputs(tmp_path, monkeypatch):
    stored.copy_inputs(tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def this_machine():
    with Classifier(T5, threads=1) as classifier:
        return classifier.fingerprint.model_dump(include={"device", "runtime"})


@pytest.fixture
def restore(tmp_path, this_machine):
    """Puts a stored run in the working folder, as if this machine had begun it."""

    def copy(stage, name):
        for path in (FIXTURES / "batch" / stage).glob(f"{name}*"):
            shutil.copy(path, tmp_path)
        sidecar = recorded(f"batch/{stage}/{name}.resume")
        sidecar["fingerprint"] |= this_machine
        (tmp_path / f"{name}.resume").write_text(json.dumps(sidecar))
        return tmp_path / name

    return copy


def rows_of(path):
    if path.suffix == ".jsonl":
        return [json.loads(line) for line in path.read_bytes().splitlines()]
    if path.suffix == ".parquet":
        return pyarrow.parquet.read_table(path).to_pylist()
    if path.suffix == ".xlsx":
        header, *rows = openpyxl.load_workbook(path).active.values
        return [dict(zip(header, row, strict=True)) for row in rows]
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = csv.DictReader(file, delimiter="," if path.suffix == ".csv" else "\t")
        return [{column: number_or_text(cell) for column, cell in row.items()} for row in rows]


def number_or_text(cell):
    try:
        return float(cell)
    except ValueError:
        return cell


def unranked(report):
    if not isinstance(report, dict):
        return report
    return {key: shape_of(value) if key in RANKED else unranked(value) for key, value in report.items()}


@pytest.mark.parametrize("name", stored.SETTINGS_FILES)
def test_a_settings_file_gives_the_same_settings(name):
    settings = load_settings({}, FIXTURES / "settings" / f"{name}.toml", environ={})
    assert losses(recorded("settings/read.json")[name], settings.model_dump()) == []


def test_every_setting_keeps_its_variable():
    released = recorded("settings/read.json")["every-key"]
    variables = {
        f"NIMBLE_{key.upper()}": ",".join(value) if isinstance(value, list) else str(value)
        for key, value in released.items()
        if key != "version"
    }
    assert losses(released, load_settings({}, environ=variables).model_dump()) == []


@pytest.mark.parametrize("folder", stored.FOLDERS)
def test_a_built_folder_gives_the_same_answers_under_the_same_fingerprint(folder):
    released = recorded("built/answers.json")[folder]
    assert losses(released, stored.answer_of(folder), tolerance=TOLERANCE) == []


def test_a_calibration_file_gives_the_same_probabilities():
    answer = stored.classify("--model", T5, "--calibration", CALIBRATION)
    assert losses(recorded("calibration/answer.json"), answer, tolerance=TOLERANCE) == []


def test_a_calibration_file_still_fits_another_build_of_its_checkpoint(cache):
    flags = ("--model", "tiny/t5", "--precision", "int8", "--cache-dir", cache)
    found = stored.classify(*flags, "--calibration", CALIBRATION)["fingerprint"]
    released = recorded("calibration/answer.json")["fingerprint"]
    assert found["weights"] != released["weights"]
    assert found["calibration"] == released["calibration"]


@pytest.mark.parametrize("name", stored.OUTPUTS)
def test_a_half_done_batch_goes_on_from_its_last_row(restore, name):
    output = restore("half-done", name)
    outcome = attempt(*stored.BATCH, "--output", name, "--resume")
    assert outcome.status == SOME_ROWS_FAILED, outcome.err
    assert f"after {ROWS_KEPT} from an earlier run" in outcome.err
    released, rows = rows_of(FIXTURES / "batch" / "finished" / name), rows_of(output)
    assert losses(released[:ROWS_KEPT], rows[:ROWS_KEPT]) == []
    assert losses(released, rows, tolerance=TOLERANCE) == []


@pytest.mark.parametrize("name", stored.OUTPUTS)
def test_a_finished_batch_is_left_as_it_is(restore, name):
    output = restore("finished", name)
    run(*stored.BATCH, "--output", name, "--resume", status=SOME_ROWS_FAILED)
    assert output.read_bytes() == (FIXTURES / "batch" / "finished" / name).read_bytes()


@pytest.mark.parametrize("name", stored.OUTPUTS)
def test_a_finished_batch_gets_the_answer_that_a_device_fault_cost_it(restore, name):
    output, error = restore("finished", name), "the run failed on the device: out of memory"
    released = rows_of(output)
    fail_last_row(output, len(Path("tickets.csv").read_bytes().splitlines()), error)
    assert error in str(rows_of(output)[-1]["error"])

    run(*stored.BATCH, "--output", name, "--resume", status=SOME_ROWS_FAILED)
    rows = rows_of(output)
    assert (rows[:-1], rows[-1].get("error") or None) == (released[:-1], None)
    assert losses(released, rows, tolerance=TOLERANCE) == []


def fail_last_row(path, number, message):
    """As the release writes a failed row, after the input's two columns."""
    error = f"row {number}: {message}"
    if path.suffix == ".parquet":
        table = pyarrow.parquet.read_table(path)
        *rows, last = table.to_pylist()
        rows.append({"id": last["id"], "text": last["text"], "error": error})
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows, table.schema), path)
    elif path.suffix == ".xlsx":
        book = openpyxl.load_workbook(path)
        for cell in book.active[book.active.max_row][2:]:
            cell.value = None
        cell.value = error
        book.save(path)
    else:
        *lines, last = path.read_bytes().splitlines(keepends=True)
        if path.suffix == ".jsonl":
            failure = json.dumps({"row": number, "code": "scoring_failed", "message": message})
            last = last.partition(b'"answers"')[0] + f'"error":{failure}}}\n'.encode()
        else:
            cells = last.split(delimiter := b"," if path.suffix == ".csv" else b"\t")
            last = delimiter.join([*cells[:2], *[b""] * (len(cells) - 3), f"{error}\r\n".encode()])
        path.write_bytes(b"".join([*lines, last]))


def test_the_json_of_eval_keeps_its_fields_and_figures():
    shutil.copy(CALIBRATION, "calibration.json")
    reports = recorded("reports/eval.json"), json.loads(run(*stored.EVAL, status=SOME_ROWS_FAILED))
    assert losses(*(unranked(off_the_machine(report)) for report in reports), tolerance=TOLERANCE) == []
    assert losses(*map(shape_of, reports)) == []


def test_calibrate_keeps_the_fields_of_its_report_and_its_file(tmp_path):
    report = json.loads(run(*stored.CALIBRATE, status=SOME_ROWS_FAILED))
    assert losses(shape_of(recorded("reports/calibrate.json")), shape_of(report)) == []
    released, written = recorded(CALIBRATION), json.loads((tmp_path / "calibration.json").read_bytes())
    assert losses(shape_of(released), shape_of(written)) == []
    assert losses(released["model"], written["model"]) == []


def test_the_json_of_bench_keeps_its_fields():
    released, report = recorded("reports/bench.json"), json.loads(run(*stored.BENCH))
    assert losses(shape_of(released), shape_of(report)) == []
    untimed = {key: released[key] for key in ("format", "model", "precision", "tokens", "clients")}
    assert losses(untimed, report) == []
