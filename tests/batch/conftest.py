import io
import json
import sys
import tempfile
from contextlib import nullcontext
from dataclasses import dataclass

import pytest

from nimble_worker.cli.main import main
from tests.batch.rig import QUESTIONS, InstantScorer


@dataclass
class Done:
    status: int
    stdout: str
    stderr: str
    logged: list[str]

    @property
    def rows(self):
        return [json.loads(line) for line in self.stdout.splitlines()]


@pytest.fixture
def batch(tmp_path, monkeypatch, capsys, caplog):
    """Runs the command in this process and in `tmp_path`, over `batch.scorer`."""

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["nimble-worker", "batch", "-q", "q.json", *map(str, arguments)])
        with tempfile.TemporaryFile() as piped:
            piped.write(stdin)
            piped.seek(0)
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(piped))
            with pytest.raises(SystemExit) as ended:
                main()
        return Done(ended.value.code, *capsys.readouterr(), caplog.messages)

    run.scorer = InstantScorer()
    (tmp_path / "q.json").write_text(json.dumps(QUESTIONS))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("nimble_worker.cli.logs.configure_logging", lambda level: None)
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    monkeypatch.setattr("nimble_worker.batch.scoring.open_scorer", lambda *_, **__: nullcontext(run.scorer))
    return run
