import json
import logging
import math

import pytest

from nimble_worker import Classifier, InvalidJobError, ModelError
from nimble_worker.core.job import job_from, questions_from
from nimble_worker.engine.session import Session
from nimble_worker.store.bundle import bundle_calibration
from tests.reference_jobs import JOBS, TICKET
from tests.store.ollaya_bundle import write_bundle
from tests.support import REFERENCE, largest_gap, logits_of


@pytest.fixture
def bundle(tiny_llama, tmp_path):
    (tmp_path / "blobs").mkdir()
    return write_bundle(tmp_path / "bundle", tiny_llama, tmp_path / "blobs" / "sha256-0")


@pytest.mark.parametrize("job", ["ticket", "thirty options"])
def test_a_bundle_with_linked_weights_agrees_with_our_engine_and_with_transformers(bundle, tiny_llama, job):
    with Classifier(bundle, device="cpu") as theirs, Classifier(tiny_llama, device="cpu") as ours:
        found = logits_of(theirs, JOBS[job])
        assert largest_gap(found, logits_of(ours, JOBS[job])) < 1e-4
    assert largest_gap(found, REFERENCE["tiny-llama"][job]) < 1e-3


def test_a_bundle_s_temperatures_apply_by_kind(bundle):
    (bundle / "calibration.json").write_text('{"temperature": [1, 1, 4], "temperature_by_options": {}}')
    no, yes = REFERENCE["tiny-llama"]["ticket"]["refund"]
    with Classifier(bundle, device="cpu") as classifier:
        found = classifier.classify(**TICKET).answers["refund"].noul
    assert found == pytest.approx(1 / (1 + math.exp((no - yes) / 4)), abs=1e-3)


def test_an_override_for_a_size_wins_and_temperatures_are_clamped(tmp_path):
    stored = {"temperature": [9, 1, 1], "temperature_by_options": {"choice:3-5": 2}}
    (tmp_path / "calibration.json").write_text(json.dumps(stored))
    calibration = bundle_calibration(tmp_path / "calibration.json")
    two, three = questions_from({name: {"type": "choice", "criteria": list(name)} for name in ("ab", "abc")})
    rows = calibration.probabilities([two, three], [[5 * math.log(3), 0], [2 * math.log(2), 0, 0]])
    assert rows == [pytest.approx([0.75, 0.25]), pytest.approx([0.5, 0.25, 0.25])]


def test_the_log_names_the_faster_native_path(bundle, caplog):
    with caplog.at_level(logging.INFO, "nimble_worker"):
        Classifier(bundle, device="cpu").close()
    assert caplog.records[0].use == "--model test/llama --adapter test/lora"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda decision: decision.update(layout="other-v1"), "layout: Input should be 'nimble-codes-v1'"),
        (lambda decision: decision["codes"]["ids"].reverse(), "other ids than decision.json lists"),
    ],
)
def test_a_bundle_of_another_contract_is_refused(bundle, change, message):
    decision = json.loads((bundle / "decision.json").read_text())
    change(decision)
    (bundle / "decision.json").write_text(json.dumps(decision))
    with pytest.raises(ModelError, match=message):
        Classifier(bundle, device="cpu")


def test_a_broken_link_is_named(bundle):
    (bundle / "model.safetensors").resolve().unlink()
    with pytest.raises(ModelError, match=r"has no model\.safetensors"):
        Classifier(bundle, device="cpu")


def test_the_ticket_and_the_limit_count_every_token_that_the_graph_is_fed(bundle, monkeypatch):
    fed, run = [], Session.run

    def counted(session, feed, *others, **named):
        fed.append(feed["input_ids"].size)
        return run(session, feed, *others, **named)

    with Classifier(bundle, device="cpu") as classifier:
        monkeypatch.setattr(Session, "run", counted)
        ticket = classifier.submit(job_from(TICKET))
        assert ticket.result().usage.input_tokens < ticket.tokens == sum(fed)
        assert ticket.tokens_saved == 0
    with (
        Classifier(bundle, device="cpu", max_job_tokens=ticket.tokens - 1) as classifier,
        pytest.raises(InvalidJobError, match=f"{ticket.tokens} tokens to compute"),
    ):
        classifier.classify(**TICKET)


def test_a_code_that_merges_with_the_template_s_ending_is_refused(bundle):
    decision, spec = (json.loads((bundle / name).read_text()) for name in ("decision.json", "tokenizer.json"))
    for template in decision["templates"].values():
        template["post"] += "Answer: "
    (bundle / "decision.json").write_text(json.dumps(decision))
    Classifier(bundle, device="cpu").close()

    spec["model"]["vocab"]["\u0120A"] = len(spec["model"]["vocab"])
    spec["model"]["merges"].append(["\u0120", "A"])
    (bundle / "tokenizer.json").write_text(json.dumps(spec))
    with pytest.raises(ModelError, match="the code A merges with the end of the prompt's template"):
        Classifier(bundle, device="cpu")
