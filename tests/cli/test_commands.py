import json
import subprocess
import sys
from pathlib import Path

import pytest

from nimble_worker.cli.fleet_apply import wanted_state
from nimble_worker.core.errors import SettingsError
from tests.reference_jobs import TICKET
from tests.support import REFERENCE, run_command

PICTURE = Path(__file__).parents[2] / "docs" / "images" / "playground.png"
JOB = json.dumps(TICKET).encode()


def test_a_job_from_standard_input_gives_a_json_result(tiny_llama):
    done = run_command(
        "classify", "--job", "-", "--json", "--logits", "--model", tiny_llama, "--layout", "nimble", stdin=JOB
    )
    result = json.loads(done.stdout)
    assert list(result) == ["model", "answers", "usage", "fingerprint"]
    assert list(result["answers"]) == list(TICKET["questions"])
    expected = dict(
        zip(TICKET["questions"]["team"]["criteria"], REFERENCE["tiny-llama"]["ticket"]["team"], strict=True)
    )
    assert result["answers"]["team"]["logits"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("encoding", "bar"), [("utf-8", "░"), ("ascii", "...")])
def test_the_table_has_bars_and_shows_users_text_as_text(tiny_llama, tmp_path, encoding, bar):
    questions = {"[red]é\x1b[2J": {"type": "choice", "criteria": ["[/bold]", "b"], "threshold": 1}}
    questions["sure"] = {"type": "noul", "threshold": 0}
    (tmp_path / "set.json").write_text(json.dumps(questions))
    flags = ("--questions", tmp_path / "set.json", "--model", tiny_llama)
    done = run_command("classify", "A text", *flags, PYTHONIOENCODING=encoding, COLUMNS="120")
    assert all(part in done.stdout for part in ("[red]", "\\x1b[2J", "[/bold]", bar, "%")), done.stderr
    assert "\x1b" not in done.stdout
    assert [line[:5] for line in done.stdout.splitlines() if "(review)" in line] == ["[red]"]


@pytest.mark.parametrize(
    ("arguments", "stdin", "message"),
    [
        (["classify"], b"", "give a TEXT"),
        (["classify", "text"], b"", "--questions is needed"),
        (["classify", " ", "--questions", "triage"], b"", "state: is blank"),
        (["classify", "text", "--questions", "{" * 300], b"", "neither a readable file"),
        (["classify", "--job", "~nobody-at-all/job.json"], b"", "cannot read"),
        (["classify", "--image", "no-such.png", "-q", "triage"], b"", "images[0]: cannot read 'no-such.png'"),
        (["classify", PICTURE, "-q", "triage"], b"", "put --image before each file"),
        (["classify", "-", "--image", "-", "-q", "triage"], b"", "give - only once"),
        (["classify", "--job", "-"], b"{", "not valid JSON at line 1"),
        (["classify", "--job", "-"], b"\x81{", "not UTF-8"),
        (["classify", "--job", "no-such.json"], b"", "cannot read no-such.json"),
        (["classify", "--job", "-", "--device", "tpu"], JOB, "--device"),
        (["classify", "--job", "-", "--model", "nimbel"], JOB, "did you mean nimble?"),
        (["prompt", "--job", "-", "--model", "nimble", "--tokenizer", "none.json"], JOB, "none.json"),
    ],
)
def test_invalid_input_exits_2_with_one_line(arguments, stdin, message):
    done = run_command(*arguments, stdin=stdin)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert message in done.stderr


def test_a_layout_that_the_model_lacks_is_refused_by_name(tiny_t5):
    done = run_command("prompt", "Hello", "-q", "sentiment", "--model", tiny_t5, "--layout", "lables")
    assert done.returncode == 2
    assert done.stderr.startswith("error: layout: ")
    assert "labels" in done.stderr
    assert "lables" in done.stderr


def test_help_loads_no_runtime():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "nimble_worker", "classify", "--help"],
        capture_output=True,
        text=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--questions" in done.stdout
    assert "typer" in imported
    assert not imported & {"numpy", "onnx", "onnxruntime", "huggingface_hub", "fastapi"}


def test_the_commands_import_no_pydantic_of_their_own():
    # Recent releases of Typer import it once a command is built, so `--help` cannot show this.
    script = "import sys, nimble_worker.cli.main; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "pydantic" not in loaded.stdout.split()


def test_fleet_apply_says_when_standard_input_is_closed(monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    with pytest.raises(SettingsError, match="standard input is closed"):
        wanted_state("-", None)
