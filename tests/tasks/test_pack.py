"""`pack`, and the other commands that write a task or carry a calibration."""

import json
import shutil
from pathlib import Path

import pytest

from nimble_worker import Classifier, InvalidJobError
from nimble_worker.agent.configured_model import with_fitting_calibration
from nimble_worker.checkpoints.files import ignore_progress
from nimble_worker.core.errors import ModelError
from nimble_worker.core.settings import model_settings
from nimble_worker.paddler.model_choice import ModelChoice
from tests.rigs.own_models import MOOD, run_command
from tests.tiny_models import write_llama

TEXT = "where is my parcel"


def answer(model, questions=None, **settings):
    with Classifier(model, threads=1, **settings) as classifier:
        return classifier.classify(TEXT, questions, logits=True)


def fitted(folder, model):
    """Nearly every row says yes, which only an offset can learn."""
    rows = "".join(
        f"ticket {n},{'yes' if n % 15 else 'no'},{'upset' if n % 10 else 'calm'}\n" for n in range(60)
    )
    (folder / "rows.csv").write_text(f"text,angry,tone\n{rows}")
    (folder / "mood.json").write_text(json.dumps(MOOD))
    run_command(
        "calibrate",
        folder / "rows.csv",
        "-q",
        folder / "mood.json",
        "--model",
        model,
        "-o",
        folder / "fit.json",
    )
    return folder / "fit.json"


@pytest.fixture(scope="module")
def fit(tmp_path_factory, tiny_llama):
    return fitted(tmp_path_factory.mktemp("fit"), tiny_llama)


def test_a_packed_task_answers_a_bare_text_as_its_parts_did(cli, tiny_llama, fit):
    cli(f"pack -q {fit.with_name('mood.json')} --model {tiny_llama} --calibration {fit} -o mood")
    packed, loose = answer("mood"), answer(tiny_llama, MOOD, calibration=fit)
    assert packed.answers == loose.answers != answer(tiny_llama, MOOD).answers
    assert (packed.model, packed.warnings, packed.answers["angry"].review) == ("mood", (), False)
    assert packed.fingerprint.model_copy(update={"task": None}) == loose.fingerprint


def test_one_question_of_a_task_gets_the_bits_that_it_has_among_all(catalogue):
    task = catalogue / "mood"
    assert answer(task, {"angry": {"type": "noul"}}).answers == {"angry": answer(task).answers["angry"]}
    with pytest.raises(InvalidJobError, match="angry: is worded otherwise"):
        answer(task, {"angry": {"type": "noul", "instructions": "Is the writer glad?"}})


@pytest.mark.parametrize("name", ["mood", "routing"])
def test_a_threshold_is_part_of_a_tasks_fingerprint(cli, catalogue, name):
    assert cli(f"pack --model {catalogue / name} --threshold 1 -o strict").status == 0
    before, after = answer(catalogue / name), answer("strict")
    assert all(each.review for each in after.answers.values())
    assert [each.logits for each in after.answers.values()] == [
        each.logits for each in before.answers.values()
    ]
    assert [part for part, value in after.fingerprint if value != getattr(before.fingerprint, part)] == [
        "task"
    ]


def test_a_classifier_of_a_thousand_classes_can_be_packed(cli, many_labels):
    assert cli(f"pack --model {many_labels} -o many").status == 0
    assert answer("many").answers == answer(many_labels).answers


def test_what_cannot_answer_is_not_packed(cli, bare_encoder, tiny_llama, routing):
    assert "run `nimble-worker train`" in cli(f"pack --model {bare_encoder} -q triage -o a").err
    assert "--questions is needed" in cli(f"pack --model {tiny_llama} -o a").err
    assert "is not one of this model's" in cli(f"pack --model {routing} -q sentiment -o a").err
    assert not Path("a").exists()


def test_a_task_refuses_a_model_that_has_changed(cli):
    write_llama(Path("model"))
    cli("pack --model model -q sentiment -o task")
    weights = bytearray(Path("model/model.safetensors").read_bytes())
    weights[-2048:] = bytes(2048)
    Path("model/model.safetensors").write_bytes(weights)
    with pytest.raises(ModelError, match=r"has changed since .* pack it again"):
        answer("task")


def test_calibrating_a_task_writes_a_task_whose_questions_cannot_be_edited(cli, catalogue, fit, tiny_llama):
    run = cli(f"calibrate {fit.with_name('rows.csv')} --model {catalogue} --task mood -o mood")
    assert "Wrote the task mood" in run.out
    assert answer("mood").answers == answer(tiny_llama, MOOD, calibration=fit).answers
    assert "too hopeful" in cli(f"eval {fit.with_name('rows.csv')} --model mood").out
    file = Path("mood/nimble-task.json")
    file.write_text(file.read_text().replace("angry?", "glad?"))
    with pytest.raises(ModelError, match="not those that were calibrated"):
        answer("mood")


def test_a_pulled_folder_keeps_its_calibration(cli, tiny_llama, tiny_t5, fit):
    assert cli(f"pull --model {tiny_llama} --calibration {fit} --output built").status == 0
    assert answer("built", MOOD) == answer(tiny_llama, MOOD, calibration=fit)
    assert "fitted for another model" in cli(f"pull --model {tiny_t5} --calibration {fit} --output other").err
    assert cli(f"pull --model {tiny_llama} --calibration missing.json").status == 2


def test_a_pull_that_stores_no_calibration_says_so(cli, tiny_llama, fit, caplog):
    line = f"pull --model {tiny_llama} --calibration {fit}"
    assert cli(line).status == 0
    assert "holds no calibration" in caplog.text
    assert f"not checked: whether {fit} fits" in cli(f"{line} --dry-run").out


def test_a_pulled_task_needs_nothing_else(cli):
    write_llama(Path("model"))
    cli("pack --model model -q sentiment -o task")
    expected = answer("task").answers
    assert cli("pull --model task --output carried").status == 0
    shutil.rmtree("model")
    assert answer("carried").answers == expected


def test_a_worker_keeps_a_calibration_that_fits_another_model_and_warns_of_one_that_does_not(
    cli, tiny_llama, tiny_t5, fit
):
    cli(f"pull --model {tiny_llama} --output copy")
    own = model_settings(model=tiny_llama, calibration=fit)
    kept, warnings = with_fitting_calibration(own, ModelChoice("copy"), ignore_progress)
    assert (kept.calibration, warnings) == (str(fit), ())
    dropped, (warning,) = with_fitting_calibration(own, ModelChoice(str(tiny_t5)), ignore_progress)
    assert dropped.calibration is None
    assert warning.endswith("it was fitted for another model")


def test_a_fit_follows_its_question_into_another_set_where_questions_are_read_apart(tmp_path, tiny_t5):
    fit = fitted(tmp_path, tiny_t5)
    among = answer(tiny_t5, MOOD, calibration=fit).answers["angry"].noul
    alone = answer(tiny_t5, {"cross": MOOD["angry"], "other": {"type": "noul"}}, calibration=fit)
    assert (alone.answers["cross"].noul, alone.warnings) == (pytest.approx(among, abs=1e-6), ())
    assert abs(among - answer(tiny_t5, MOOD).answers["angry"].noul) > 0.05
    reworded = answer(tiny_t5, {"angry": {"type": "noul", "instructions": "Cross?"}}, calibration=fit)
    assert 'the fit for "angry"' in reworded.warnings[-1]


def test_where_questions_see_each_other_a_fit_that_does_not_apply_is_a_warning(tiny_llama, fit):
    (warning,) = answer(tiny_llama, {"angry": MOOD["angry"]}, calibration=fit).warnings
    assert warning.startswith('calibration: the fit for "angry" was made')
    assert answer(tiny_llama, "sentiment", calibration=fit).warnings == ()


def test_a_strict_worker_refuses_another_models_name(tiny_llama):
    with Classifier(tiny_llama, strict_model=True) as strict:
        assert strict.classify(TEXT, MOOD, task=tiny_llama.name).warnings == ()
        with pytest.raises(InvalidJobError, match='model: "nimble" is not served here'):
            strict.classify(TEXT, MOOD, task="nimble")
