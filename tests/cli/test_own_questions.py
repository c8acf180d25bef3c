"""The commands and the library, with no questions given."""

import csv
import json
import re
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from nimble_worker import Classifier, SettingsError
from tests.evaluation.conftest import cli as cli
from tests.rigs.own_models import MANY_LABELS, STRANGE, TICKETS
from tests.server.rig import PIXEL
from tests.tiny_encoders import write_encoder

TEXT = TICKETS[0][0]


def test_a_thousand_labels_show_as_the_likeliest_few(cli, many_labels):
    with Classifier(many_labels) as classifier:
        answer = classifier.classify("late", threshold=1).answers["label"]
    assert (list(answer.probabilities), answer.review) == (MANY_LABELS, True)
    table = cli(f"classify late --model {many_labels} --threshold 1").out
    assert (
        re.findall(r"(label \d+) +[█░]", table) == sorted(MANY_LABELS, key=answer.probabilities.get)[:-9:-1]
    )
    assert ("and 992 more" in table, "(review)" in table) == (True, True)
    assert cli(f"prompt late --model {many_labels}").out.count("late") == 1
    assert "for 80%, write 0.8" in cli(f"classify late --model {many_labels} --threshold 80").err


def test_of_many_tags_the_table_leaves_out_only_those_answered_no(cli, tmp_path):
    tags = [f"tag{number}" for number in range(60)]
    model = write_encoder(tmp_path / "tags", labels=tags, problem_type="multi_label_classification")
    answers = cli(f"classify late --model {model} --json").json()["answers"]
    chosen = [tag for tag in tags if answers[tag]["noul"] > 0.5]
    table = cli(f"classify late --model {model}").out
    assert re.findall(r"tag\d+", table) == chosen
    assert f"and {60 - len(chosen)} more" in table


def test_a_model_without_questions_of_its_own_still_needs_them(cli, tiny_llama):
    Path("in.txt").write_text("late")
    for line in ("classify late", "prompt late", "batch in.txt"):
        done = cli(f"{line} --model {tiny_llama}")
        assert (done.status, "--questions is needed" in done.err) == (2, True)


def test_a_bare_encoder_says_to_run_train(cli, bare_encoder):
    Path("in.txt").write_text("late")
    for line in ("classify late", "classify late -q triage", "batch in.txt", "eval in.txt", "bench"):
        done = cli(f"{line} --model {bare_encoder}")
        assert (done.status, "run `nimble-worker train`" in done.err) == (2, True), line
    with Classifier(bare_encoder) as classifier, pytest.raises(SettingsError, match="nimble-worker train"):
        classifier.classify("late")


def test_a_trained_task_marks_unfamiliar_rows_and_resumes(cli, routing):
    Path("in.txt").write_text(f"{TEXT}\n{STRANGE}\n{TICKETS[-1][0]}\n")
    line = f"batch in.txt --model {routing} -o out.csv"
    assert "3 rows answered, 1 unfamiliar" in cli(line).err
    whole = Path("out.csv").read_bytes()
    rows = csv.DictReader(whole.decode().splitlines())
    found = [(row["team_answer"], row["team_review"], row["unfamiliar"]) for row in rows]
    assert (found[0], found[1][1:]) == (("billing", "false", "false"), ("true", "true"))

    Path("out.csv").write_bytes(whole[:-9])
    assert "the questions have changed" in cli(f"{line} --resume --threshold 0.5").err
    assert "3 rows answered, 1 unfamiliar" in cli(f"{line} --resume").err
    assert Path("out.csv").read_bytes() == whole

    cli(f"batch in.txt --model {routing} -o out.parquet")
    assert pq.read_table("out.parquet")["unfamiliar"].to_pylist() == [False, True, False]
    assert "unfamiliar: " in cli(f"classify {STRANGE} --model {routing}").out


def test_a_run_is_not_resumed_after_its_tasks_threshold_was_edited(cli, routing):
    Path("in.txt").write_text(f"{TEXT}\n{STRANGE}\n")
    copy = shutil.copytree(routing, routing.with_name("edited"))
    cli(f"batch in.txt --model {copy} -o out.jsonl")
    task = json.loads((copy / "nimble-task.json").read_text())
    task["questions"]["team"]["threshold"] = 0.99
    (copy / "nimble-task.json").write_text(json.dumps(task))
    assert "the model has changed" in cli(f"batch in.txt --model {copy} -o out.jsonl --resume").err


def test_a_classifiers_output_has_the_usual_columns_and_other_questions_write_nothing(cli, many_labels):
    Path("in.txt").write_text("late")
    done = cli(f"batch in.txt --model {many_labels} -o out.csv -q triage")
    assert (done.status, 'answers only "label"' in done.err, list(Path().glob("out*"))) == (2, True, [])
    header, _ = cli(
        f"batch in.txt --model {many_labels} --output-format csv --threshold 0.5"
    ).out.splitlines()
    assert header == "text,label_answer,label_probability,label_confidence,label_review,warnings,error"


def test_eval_and_calibrate_take_the_models_questions(cli, many_labels, routing):
    best = cli(f"classify late --model {many_labels} --json").json()["answers"]["label"]["choice"]
    other = next(label for label in MANY_LABELS if label != best)
    rows = [{"state": "late", "labels": {"label": label}} for label in (best, other)]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert cli(f"eval in.jsonl --model {many_labels} --json").json()["accuracy"] == 0.5
    done = cli(f"calibrate {routing.with_name('tickets.csv')} --model {routing} -o fit.json --json")
    assert list(done.json()["questions"]) == ["team", "refund"]


def test_a_model_that_reads_only_images_is_checked_and_measured_on_its_own(cli, image_classifier):
    Path("a.png").write_bytes(PIXEL)
    Path("in.csv").write_text("photo\na.png\n")
    alone = cli(f"classify --image a.png --model {image_classifier} --json").json()
    assert (
        cli(f"batch in.csv --image-column photo --model {image_classifier}").json()["answers"]
        == alone["answers"]
    )
    report = cli(f"bench --model {image_classifier} --seconds 0.01 --jobs 1 --json").json()
    assert report["job"] == "an image, the model's own questions"
