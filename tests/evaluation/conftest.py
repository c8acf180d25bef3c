import contextlib
import json
import sys
import zlib
from pathlib import Path
from types import SimpleNamespace

import pytest

from nimble_worker.batch import scoring
from nimble_worker.cli.main import main
from nimble_worker.store.calibration_file import load_calibration
from tests.evaluation.rig import FINGERPRINT, scorer_of


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Runs a command in this process, in a scratch folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("nimble_worker.cli.logs.configure_logging", lambda *_, **__: None)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["nimble-worker", *line.split()])
        with pytest.raises(SystemExit) as stopped:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stopped.value.code, out=out, err=err, json=lambda: json.loads(out))

    return run


@pytest.fixture
def loaded(monkeypatch):
    """The settings of each model loaded. That model favours the option that a text names, and the first."""
    opened = []

    def logits_of(state, question):
        noise = zlib.crc32(str(state).encode()) % 100 / 100
        return [
            4 * (option.key in str(state)) + (3.5 + noise) * (place == 0)
            for place, option in enumerate(question.options)
        ]

    @contextlib.contextmanager
    def open_scorer(settings, *_, **__):
        opened.append(settings)
        fitted = settings.calibration and load_calibration(Path(settings.calibration), "fake", FINGERPRINT)
        yield scorer_of(logits_of, fitted)

    monkeypatch.setattr(scoring, "open_scorer", open_scorer)
    return opened
