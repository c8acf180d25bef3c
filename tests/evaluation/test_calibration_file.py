import hashlib
import json
import math
from dataclasses import replace

import pytest

from nimble_worker import Classifier, SettingsError
from nimble_worker.core.calibration import ANY_ID, Adjustment, Calibration, set_digest
from nimble_worker.core.job import questions_from
from nimble_worker.core.settings import model_settings
from nimble_worker.images import decoding
from nimble_worker.store.built import MANIFEST_FILE
from nimble_worker.store.calibration_file import calibration_json, load_calibration
from nimble_worker.store.cards import DEFAULT_MODEL, find_card
from nimble_worker.store.resolve import open_model, origin_of
from tests import tiny_models
from tests.evaluation.rig import FINGERPRINT
from tests.images import cases

SET = {"late": {"type": "noul", "instructions": "Late?"}, "team": {"type": "choice", "criteria": ["a", "b"]}}
LATE, TEAM = questions_from(SET)
FITTED = Calibration(
    {"noul:2": 2.0}, {set_digest([LATE, TEAM]): {"late": Adjustment(0.5, {"true": math.log(3)})}}
)


def chance_of_late(questions, calibration=FITTED):
    rows = calibration.probabilities(questions, [[0.0, math.log(4)]] * len(questions))
    return next(row[1] for row, question in zip(rows, questions, strict=True) if question.id == "late")


@pytest.fixture
def path(tmp_path):
    (tmp_path / "calibration.json").write_text(calibration_json(FITTED, "fake", FINGERPRINT, [], "origin"))
    return tmp_path / "calibration.json"


def test_offsets_apply_to_their_own_set_whatever_its_thresholds():
    assert chance_of_late([LATE, TEAM]) == pytest.approx(48 / 49)
    assert chance_of_late([replace(LATE, threshold=0.9), TEAM]) == pytest.approx(48 / 49)


@pytest.mark.parametrize(
    "questions",
    [
        [LATE],
        [TEAM, LATE],
        [LATE, replace(TEAM, id="desk")],
        [LATE, replace(TEAM, options=TEAM.options[::-1])],
        [replace(LATE, instructions="Is it late?"), TEAM],
    ],
)
def test_any_other_set_gets_the_general_temperature_alone(questions):
    assert chance_of_late(questions) == pytest.approx(2 / 3)


def test_what_a_file_leaves_out_keeps_the_models_own_temperature():
    own = Calibration({"choice": 3.0, "choice:2": 4.0, "noul": 3.0})
    assert FITTED.over(own).temperatures == {**own.temperatures, "noul:2": 2.0}
    assert Calibration.uniform(1.5).over(own) == Calibration.uniform(1.5)


def test_the_digest_of_plain_temperatures_is_as_published_and_an_offset_moves_it():
    spelled = b'{"choice": 1.0, "noul": 1.0, "score": 1.0}'
    assert Calibration.uniform(1.0).digest == hashlib.sha256(spelled).hexdigest()
    moved = {digest: {"late": Adjustment(0.5, {"true": 1.0})} for digest in FITTED.question_sets}
    assert replace(FITTED, question_sets=moved).digest != FITTED.digest


@pytest.mark.parametrize(("name", "is_shared"), [("late", True), (ANY_ID, False)])
def test_the_first_release_shares_a_digest_only_if_it_applies_every_fit(name, is_shared):
    theirs = f'{{"abc": {{"{name}": {{"offsets": {{}}, "temperature": 0.5}}}}}}'
    ours = Calibration({}, {"abc": {name: Adjustment(0.5)}}).digest
    assert (ours == hashlib.sha256(theirs.encode()).hexdigest()) == is_shared


@pytest.mark.parametrize("change", [{"runtime": "2"}, {"device": "fake: newer"}, {"graph": "2"}])
def test_a_file_survives_another_machine_and_another_editor(path, change):
    path.write_text(path.read_text(), encoding="utf-16")
    assert load_calibration(path, "renamed", FINGERPRINT.model_copy(update=change)) == FITTED


def test_a_fit_for_lfm2_vl_outlives_an_upgrade_of_pillow(tmp_path, monkeypatch):
    def fingerprint():
        layout = cases.layout_in(cases.write_processor_files(tmp_path, {}))
        return FINGERPRINT.model_copy(update={"layout": layout.version})

    before = fingerprint()
    monkeypatch.setattr(decoding, "DECODERS_VERSION", "a later Pillow")
    after = fingerprint()
    (tmp_path / "fit.json").write_text(calibration_json(FITTED, "fake", before, []))
    assert after.id != before.id
    assert load_calibration(tmp_path / "fit.json", "fake", after) == FITTED


@pytest.mark.parametrize("part", ["weights", "tokenizer", "layout"])
def test_a_file_is_refused_for_another_model(path, part):
    with pytest.raises(SettingsError, match=f"another model.*in its {part};"):
        load_calibration(path, "fake", FINGERPRINT.model_copy(update={part: "other"}))


@pytest.mark.parametrize("change", [{"precision": "int8"}, {"device": "cuda: H100"}])
def test_another_build_is_taken_with_a_warning_only_if_of_the_same_origin(path, change, caplog):
    rebuilt = FINGERPRINT.model_copy(update={"weights": "other", **change})
    assert load_calibration(path, "renamed", rebuilt, "origin") == FITTED
    assert "another build" in caplog.text
    for fitted, loaded in (("origin", "retrained"), ("origin", None), (None, "origin"), (None, None)):
        path.write_text(calibration_json(FITTED, "fake", FINGERPRINT, [], fitted))
        with pytest.raises(SettingsError, match="another model"):
            load_calibration(path, "fake", rebuilt, loaded)


def test_a_pulled_folder_has_its_repositorys_origin_but_a_folders_name_is_none(tiny_t5, tmp_path):
    plain = model_settings(model=tiny_t5)
    manifest = json.loads((open_model(plain, "cpu", print).spec.path.parent / MANIFEST_FILE).read_text())
    pin = find_card(DEFAULT_MODEL).weights

    def origin(sources):
        (tmp_path / MANIFEST_FILE).write_text(json.dumps({**manifest, "sources": sources}))
        return origin_of(model_settings(model=tmp_path))

    assert origin(manifest["sources"]) is None
    assert origin([f"{pin.repository}@{pin.revision}"]) == origin_of(model_settings())
    assert origin([f"{pin.repository}@{'0' * 40}"]) not in (None, origin_of(model_settings()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "has the format 2, and this release reads 1"),
        ({"temperatures": {"noul:2": 0}}, "temperatures.*noul:2"),
        ({"temperatures": {"noul:2": math.nan}}, "NaN"),
        ({"temperatures": {"nuol": 1}}, "nuol"),
        ({"offsets": {}}, "calibration.offsets"),
    ],
)
def test_a_damaged_file_is_refused_by_field(path, change, message):
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(SettingsError, match=message):
        load_calibration(path, "fake", FINGERPRINT)


@pytest.mark.parametrize("text", ["", "[]", "{}", json.dumps(SET), '{"temperature": 2}'])
def test_a_file_of_another_kind_is_refused(path, text):
    path.write_text(text)
    with pytest.raises(SettingsError, match=r"calibration\.json"):
        load_calibration(path, "fake", FINGERPRINT)


def test_ollayas_file_lists_choice_score_and_noul(path):
    path.write_text('{"temperature": [2, 3, 9], "temperature_by_options": {"choice:11+": 4}, "source": "x"}')
    expected = {"choice": 2, "score": 3, "noul": 5, "choice:11+": 4}
    assert load_calibration(path, "fake", FINGERPRINT).temperatures == expected


def test_a_classifier_applies_the_file_under_a_new_fingerprint(tiny_t5, path, tmp_path):
    with Classifier(tiny_t5, device="cpu") as plain:
        before = plain.classify("It is late.", SET, logits=True)
    path.write_text(calibration_json(FITTED, before.model, before.fingerprint, []))
    with Classifier(tiny_t5, device="cpu", calibration=path) as calibrated:
        after = calibrated.classify("It is late.", SET, logits=True)
    no, yes = before.answers["late"].logits.values()
    assert after.answers["late"].noul == pytest.approx(1 / (1 + math.exp(2 * (no - yes)) / 3))
    assert after.answers["late"].logits == before.answers["late"].logits
    assert after.answers["team"] == before.answers["team"]
    assert after.fingerprint.id != before.fingerprint.id

    with pytest.raises(SettingsError, match="another model"):
        Classifier(tiny_models.write_llama(tmp_path / tiny_t5.name), device="cpu", calibration=path)
