"""Kills, full disks and second runs."""

import json
import os
import resource
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import openpyxl
import pyarrow.parquet as pq
import pytest

from nimble_worker.batch.row_jobs import RowJobs
from nimble_worker.batch.run import fill, open_output
from nimble_worker.batch.scoring import score_in_order
from nimble_worker.batch.table import open_table
from nimble_worker.core.blocking import wait_for
from nimble_worker.core.errors import OverdueError, QuarantinedError, ScoringError, UnavailableError
from nimble_worker.core.job import Job
from nimble_worker.core.question_sets import load_questions
from tests.batch.rig import HEADER, QUESTIONS, TICKETS, InstantScorer, as_csv

ALL_FORMATS = pytest.mark.parametrize("name", ["out.jsonl", "out.csv", "out.xlsx", "out.parquet"])
FILE_CALLS = {"open", "write", "truncate", "unlink", "replace", "close", "flush"}


@pytest.fixture(autouse=True)
def _input(batch):
    Path("in.csv").write_text(
        as_csv([HEADER, *TICKETS[:2], ["", "", "a,\nb"], TICKETS[2]]), encoding="utf-8-sig"
    )


def files():
    return {path.name: path.read_bytes() for path in Path().glob("out*")}


def restore(state):
    for name in files():
        Path(name).unlink()
    for name, content in state.items():
        Path(name).write_bytes(content)


def content_of(name):
    if name.endswith(".xlsx"):
        return list(openpyxl.load_workbook(name).active.values)
    return pq.read_table(name).to_pylist() if name.endswith(".parquet") else Path(name).read_bytes()


@contextmanager
def every_state_on_disk():
    """What a kill would leave at each moment: the files, after every call that could change one."""
    states = []

    def look(frame, event, function):
        is_ours = "nimble_worker" in frame.f_code.co_filename or "pathlib" in frame.f_code.co_filename
        if event == "c_return" and is_ours and function.__name__ in FILE_CALLS and files() not in states:
            states.append(files())

    sys.setprofile(look)
    try:
        yield states
    finally:
        sys.setprofile(None)


@ALL_FORMATS
def test_a_kill_between_any_two_writes_resumes_to_the_unbroken_output(batch, name):
    assert batch("in.csv", "-o", name).status == 3
    unbroken = content_of(name)
    restore({})
    with every_state_on_disk() as states:
        batch("in.csv", "-o", name)
    assert len(states) >= 8
    for state in states:
        restore(state)
        assert batch("in.csv", "-o", name, "--resume").status == 3
        assert (content_of(name), sorted(files())) == (unbroken, [name, f"{name}.resume"])


@ALL_FORMATS
def test_a_kill_while_overwriting_never_mixes_two_runs(batch, name):
    batch("in.csv", "-o", name)
    wanted = content_of(name)
    batch("-", "-o", name, "--overwrite", stdin=b"another input")
    earlier = content_of(name)
    with every_state_on_disk() as states:
        batch("in.csv", "-o", name, "--overwrite")
    for state in states:
        restore(state)
        is_refused = batch("in.csv", "-o", name, "--resume").status == 2
        assert content_of(name) == (earlier if is_refused else wanted)


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_an_output_cut_at_any_byte_resumes_to_the_unbroken_one(batch, name):
    Path("in.csv").write_text(as_csv([HEADER, ["", "", "Größe,\nb"], TICKETS[1]]), encoding="utf-8-sig")
    with open_table("in.csv") as table:
        jobs = RowJobs(table, load_questions("q.json"))

        def resume():
            with open_output(jobs, name, on_existing="resume") as output:
                fill(output, InstantScorer())
                output.finish()
            return Path(name).read_bytes(), output.summary

        unbroken, summary = resume()
        for size in range(len(unbroken)):
            # After a power cut, a file may also end in zeros.
            Path(name).write_bytes(unbroken[:size] + b"\0" * (size % 3))
            assert resume() == (unbroken, summary)


@ALL_FORMATS
def test_ctrl_c_keeps_the_rows_and_they_are_not_scored_again(batch, name, monkeypatch):
    def interrupted_wait(future):
        if isinstance(future.exception(), InterruptedError):
            raise KeyboardInterrupt
        return wait_for(future)

    monkeypatch.setattr("nimble_worker.batch.scoring.wait_for", interrupted_wait)
    piped = Path("in.csv").read_bytes()
    batch.scorer.faults["Größe"] = InterruptedError()
    stopped = batch("-", "-o", name, stdin=piped)
    assert (stopped.status, stopped.stderr) == (
        130,
        "stopped with 3 of 4 rows kept; --resume goes on from there\n",
    )
    assert "--resume" in batch("-", "-o", name, stdin=piped).stderr
    batch.scorer.jobs.clear()
    resumed = batch("-", "-o", name, "--resume", stdin=piped)
    assert ([job.state for job in batch.scorer.jobs], resumed.status) == (["Größe"], 3)
    assert "3 rows answered, 1 failed" in resumed.stderr


@ALL_FORMATS
def test_resuming_a_finished_output_does_nothing_and_tells_of_its_error_row(batch, name):
    batch("in.csv", "-o", name)
    before, written_at, scored = files(), Path(name).stat().st_mtime_ns, len(batch.scorer.jobs)
    assert batch("in.csv", "-o", name, "--resume").status == 3
    assert (files(), Path(name).stat().st_mtime_ns, len(batch.scorer.jobs)) == (before, written_at, scored)


def fail_on(batch, *texts):
    batch.scorer.faults = {text: ScoringError("the model gave a NaN") for text in texts}
    batch.scorer.jobs.clear()


def scored(batch):
    return [job.state for job in batch.scorer.jobs]


@ALL_FORMATS
def test_a_resume_scores_the_failed_rows_alone_and_ends_with_the_unbroken_output(batch, name):
    texts = ["charged", "=first", "a,\n_x0041_\x01", "second", "third"]
    Path("in.csv").write_text(as_csv([["text"], *([text] for text in texts)]))
    batch("in.csv", "-o", name)
    unbroken = content_of(name)
    fail_on(batch, "=first", "second", "third")
    assert batch("in.csv", "-o", name, "--overwrite").status == 3
    Path(name).chmod(0o600)

    fail_on(batch, "second")
    partly = batch("in.csv", "-o", name, "--resume")
    assert (partly.status, scored(batch)) == (3, ["=first", "second", "third"])
    assert "4 rows answered, 1 failed" in partly.stderr

    fail_on(batch)
    assert (batch("in.csv", "-o", name, "--resume").status, scored(batch)) == (0, ["second"])
    assert (content_of(name), Path(name).stat().st_mode & 0o777) == (unbroken, 0o600)


@ALL_FORMATS
def test_a_kill_while_failed_rows_are_finished_resumes_to_the_unbroken_output(batch, name):
    batch("in.csv", "-o", name)
    unbroken = content_of(name)
    batch.scorer.faults = {TICKETS[0][1]: ScoringError("a NaN"), "Größe": UnavailableError("no device")}
    assert batch("in.csv", "-o", name, "--overwrite").status == 1
    with every_state_on_disk() as states:
        batch("in.csv", "-o", name, "--resume")
    for state in states:
        restore(state)
        assert batch("in.csv", "-o", name, "--resume").status == 3
        assert content_of(name) == unbroken


def test_a_stop_among_the_failed_rows_keeps_those_that_were_finished(batch):
    fail_on(batch, TICKETS[0][1], "Größe")
    batch("in.csv", "-o", "out.csv")
    batch.scorer.faults["Größe"] = UnavailableError("no device")
    assert batch("in.csv", "-o", "out.csv", "--resume").status == 1
    fail_on(batch)
    batch("in.csv", "-o", "out.csv", "--resume")
    assert scored(batch) == ["Größe"]


def test_a_quarantined_row_is_tried_again_only_after_ten_minutes(batch):
    # In the first release's words.
    batch.scorer.faults["Größe"] = QuarantinedError((), "was on 3 workers when they died, and is refused")
    batch("in.csv", "-o", "out.csv")
    for age, expected in ((590, []), (610, ["Größe"])):
        fail_on(batch)
        os.utime("out.csv", (time.time() - age,) * 2)
        batch("in.csv", "-o", "out.csv", "--resume")
        assert scored(batch) == expected


def test_a_workbook_keeps_its_owners_notes_and_is_refused_once_its_rows_have_moved(batch):
    fail_on(batch, "Größe")
    batch("in.csv", "-o", "out.xlsx")
    book = openpyxl.load_workbook("out.xlsx")
    book.active.insert_cols(1)
    book.active["A2"] = "a note"
    book.save("out.xlsx")
    assert "3 rows answered" in batch("in.csv", "-o", "out.xlsx", "--resume").stderr
    assert content_of("out.xlsx")[1][:2] == ("a note", "007")

    book.active.move_range("A5:Z5", rows=-3)
    book.save("out.xlsx")
    assert "changed by something else" in batch("in.csv", "-o", "out.xlsx", "--resume").stderr


def test_a_row_that_hangs_the_model_gets_its_error_so_that_a_resume_passes_it():
    failures = [OverdueError("too long"), UnavailableError("a run hung")]

    class Hanging(InstantScorer):
        async def score(self, job):
            raise failures.pop(0)

    ((_, outcome),) = score_in_order(Hanging(), [(1, Job("row", ()))])
    assert (type(outcome), failures) == (OverdueError, [])


def edit(name, old, new):
    content = Path(name).read_bytes()
    assert old in content
    Path(name).write_bytes(content.replace(old, new))


CHANGES = {
    "the input has changed": lambda batch: edit("in.csv", b"sales", b"other"),
    "the questions have changed": lambda batch: Path("q.json").write_text(
        json.dumps(dict(reversed(QUESTIONS.items())))
    ),
    "the model has changed, in its weights": lambda batch: setattr(batch, "scorer", InstantScorer("other")),
    '--text-column was ["text"]': lambda batch: ["--text-column", "team"],
    "changed by something else, after its first 0 rows": lambda batch: edit("out.csv", b"007", b"7"),
    "which describes the run, is missing": lambda batch: Path("out.csv.resume").unlink(),
    "is damaged": lambda batch: edit("out.csv.resume", b"}", b""),
    "of another version": lambda batch: edit("out.csv.resume", b'"version": 1', b'"version": 2'),
}


@pytest.mark.parametrize("cause", CHANGES)
@pytest.mark.parametrize("cut", [0, 5])
def test_resuming_is_refused_after_a_change_and_touches_nothing(batch, cause, cut):
    batch("in.csv", "-o", "out.csv")
    os.truncate("out.csv", Path("out.csv").stat().st_size - cut)
    flags = CHANGES[cause](batch)
    before = files()
    done = batch("in.csv", "-o", "out.csv", "--resume", *(flags if isinstance(flags, list) else []))
    assert (done.status, files()) == (2, before)
    assert cause in done.stderr


@ALL_FORMATS
def test_an_existing_file_is_replaced_only_when_asked(batch, name):
    Path(name).write_bytes(b"precious")
    assert [batch("in.csv", "-o", name, *flags).status for flags in ([], ["--resume"])] == [2, 2]
    assert batch("in.csv", "-o", name, "--overwrite", "--text-column", "absent").status == 2
    assert files() == {name: b"precious"}
    assert batch("in.csv", "-o", name, "--overwrite").status == 3


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_the_input_is_never_the_output(batch, link):
    before = Path("in.csv").read_bytes()
    link(Path("out.csv"), "in.csv")
    for name in ("in.csv", "out.csv"):
        assert "is the input" in batch("in.csv", "-o", name, "--overwrite").stderr
    assert Path("in.csv").read_bytes() == before


def test_a_second_run_on_one_output_is_refused_under_any_name(batch):
    Path("link.csv").symlink_to("out.csv")
    with open_table("in.csv") as table, open_output(RowJobs(table, load_questions("q.json")), "out.csv"):
        for name in ("out.csv", "link.csv"):
            done = batch("in.csv", "-o", name, "--overwrite")
            assert (done.status, "another run is writing" in done.stderr) == (2, True)
    assert batch("in.csv", "-o", "out.csv").status == 3


@contextmanager
def room_for(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    ("name", "rows"), [("out.jsonl", 20), ("out.csv", 40), ("out.xlsx", 4), ("out.parquet", 4)]
)
def test_a_full_disk_loses_nothing_that_was_written(batch, name, rows):
    Path("in.txt").write_text("".join(f"ticket {number}\n" for number in range(rows)))
    batch("in.txt", "-o", name)
    unbroken = content_of(name)
    restore({})
    # Four rows fit in a journal, but not in the file that is made from it.
    with room_for(2000):
        done = batch("in.txt", "-o", name)
    assert (done.status, f"error: cannot write {name}" in done.stderr) == (1, True)
    kept = files().get(name) or files()[f"{name}.journal"]
    assert (kept.endswith(b"\n"), kept.count(b"\n") >= 4) == (True, True)
    assert batch("in.txt", "-o", name, "--resume").status == 0
    assert content_of(name) == unbroken


def test_a_failure_among_jobs_sent_together_keeps_every_row_before_it():
    scorer, kept = InstantScorer(), []
    scorer.capacity, scorer.faults["70"] = 16, RuntimeError("the model broke")
    with pytest.raises(RuntimeError, match="the model broke"):
        kept.extend(tag for tag, _ in score_in_order(scorer, ((n, Job(str(n), ())) for n in range(1000))))
    assert kept == list(range(70))
    assert len(scorer.jobs) < 200
