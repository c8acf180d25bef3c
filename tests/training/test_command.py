"""`train` and its folder, on tiny random encoders."""

import csv
import json
import random
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants
from PIL import Image

from nimble_worker import Classifier
from nimble_worker.core.errors import ModelError, SettingsError
from nimble_worker.tasks.folder import TASK_FILE
from nimble_worker.training.encoder import Encoder
from tests.evaluation.conftest import cli as cli
from tests.store.fake_hub import serving
from tests.tiny_encoders import LABELS, write_encoder
from tests.tiny_vits import write_tiny_vit

WORDS = {"billing": "charged twice card refund", "shipping": "parcel late never came"}
TEXT = "card charged twice"


def write_rows(name, rows):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows([("text", "team"), *rows])


def tickets(count=15):
    draw = random.Random(0).choices
    return [(" ".join(draw(words.split(), k=6)), team) for team, words in WORDS.items() for _ in range(count)]


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def result_of(model, **settings):
    with Classifier(model, device="cpu", **settings) as classifier:
        return classifier.classify(TEXT)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("models") / "tiny-bert")


@pytest.fixture
def train(cli, encoder):
    write_rows("rows.csv", tickets())
    return lambda flags="", file="rows.csv": cli(f"train {file} --model {encoder} -o routing {flags}")


def test_the_folder_answers_under_the_fingerprint_that_was_reported(train):
    report, result = train("--json").json(), result_of("routing")
    assert (result.model, result.answers["team"].choice) == ("routing", "billing")
    assert result.fingerprint.model_dump() == report["fingerprint"]
    assert report["questions"]["team"]["labels"]["billing"]["rows"] == 15


def test_eval_warns_of_rows_that_were_trained_on(train, cli):
    train()
    write_rows("new.csv", [(TEXT, "billing")])
    old, new = (cli(f"eval {name} --model routing --json").json() for name in ("rows.csv", "new.csv"))
    assert (old["accuracy"], new["accuracy"], new["notes"]) == (1, 1, [])
    assert "routing was fitted on texts that are here too (16 of the 16" in old["notes"][0]


def test_the_same_rows_give_the_same_bytes_in_any_order_and_none_of_their_texts(train):
    train("--threads 1")
    first = contents("routing")
    write_rows("sorted.csv", sorted(tickets()))
    assert train("--overwrite --threads 2", "sorted.csv").status == 0
    assert contents("routing") == first
    assert not any(word in data for data in first.values() for word in (b"charged", b"parcel"))


def test_each_distinct_text_is_embedded_once(train, monkeypatch):
    seen, embed = [], Encoder.embed
    monkeypatch.setattr(
        Encoder, "embed", lambda self, job, *rest: seen.append(job.state) or embed(self, job, *rest)
    )
    write_rows("rows.csv", tickets() * 2)
    assert train("--json").json()["rows"]["scored"] == 60
    assert sorted(seen) == sorted({*WORDS, *(text for text, _ in tickets())})


def test_a_wrong_label_and_the_rows_left_out_are_named(train):
    odd = [
        ("charged twice card refund twice card", "shipping"),
        ("late " * 20_000, "lost"),
        ("", "billing"),
        ("ok", ""),
    ]
    write_rows("rows.csv", odd + tickets(30))
    done = train("--report report.html")
    assert done.status == 3
    assert "2    team      shipping -> billing  charged twice card refund" in done.out
    assert "rows.csv, row 3: state: the prompt is" in done.out
    assert "rows.csv, row 4: text: is blank" in done.out
    assert "1 row without a label, left out (rows.csv, row 5)" in done.out
    assert list(result_of("routing").answers["team"].probabilities) == ["billing", "shipping"]
    assert "refund twice card" in Path("report.html").read_text().partition('id="suspects"')[2]


def test_many_labels_are_printed_briefly(train):
    write_rows("rows.csv", [(f"{n} {n} {word}", f"team {n}") for n in range(77) for word in "abcde"])
    printed = train().out
    assert "and 65 more, of F1" in printed
    assert len(printed.splitlines()) < 60


def test_only_a_trained_model_is_overwritten_and_only_when_asked(train):
    train()
    Path("routing/notes.txt").write_text("mine")
    before = contents("routing")
    write_rows("rows.csv", tickets(8))
    assert "--overwrite replaces it" in train().err
    assert contents("routing") == before
    assert train("--overwrite").status == 0
    after = contents("routing")
    assert (len(after), after.keys() & before.keys()) == (3, {"notes.txt", TASK_FILE})
    Path("routing", TASK_FILE).unlink()
    assert "holds other files" in train("--overwrite").err


def test_a_write_that_fails_half_way_leaves_the_old_model(train, monkeypatch):
    train()
    before, replace = result_of("routing"), Path.replace

    def fail_at_the_end(self, target):
        if target.name == TASK_FILE:
            raise OSError("no space left")
        return replace(self, target)

    monkeypatch.setattr(Path, "replace", fail_at_the_end)
    write_rows("rows.csv", tickets(8))
    assert train("--overwrite").status == 1
    assert result_of("routing") == before


def test_damage_and_edits_are_refused_but_a_threshold_may_be_added(train):
    train()
    path = Path("routing", TASK_FILE)
    text = path.read_text()
    for old, new, message in [
        ('"format": 1', '"format": 2', "has the format 2, and this release reads 1"),
        ('"format": 1', '"format": 1, "later": 1', "later"),
        ('"billing"', '"sales"', "not those that were trained"),
        ("embedding-1", "embedding-0", "made with the layout embedding-0"),
    ]:
        path.write_text(text.replace(old, new))
        with pytest.raises(ModelError, match=message):
            result_of("routing")
    path.write_text(text.replace('"type"', '"threshold": 1, "type"'))
    assert result_of("routing").answers["team"].review
    (head,) = Path("routing").glob("head-*")
    head.write_bytes(head.read_bytes()[:-1] + b"!")
    with pytest.raises(ModelError, match="has changed since it was trained"):
        result_of("routing")


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_changed_encoder_is_refused_and_a_pulled_copy_needs_none(train, cli, encoder, name):
    own = shutil.copytree(encoder, Path("encoder"))
    train("--model encoder")
    before = result_of("routing")
    assert cli("pull --model routing --output carried/routing").status == 0
    data = (own / name).read_bytes()
    (own / name).write_bytes(
        data[:-4] + bytes(4) if "model" in name else data[:-1] + b', "hidden_act": "relu"}'
    )
    with pytest.raises(ModelError, match="has changed since"):
        result_of("routing")
    shutil.rmtree(own)
    with pytest.raises(ModelError, match="needs its model in"):
        result_of("routing")
    assert result_of(shutil.move("carried", "moved") + "/routing", cache_dir="empty") == before


def test_an_encoder_on_the_hub_is_named_by_its_commit_and_pull_fetches_it(train, cli, encoder, monkeypatch):
    with serving({"test/bert": encoder}) as hub:
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        train("--model test/bert --cache-dir first")
        assert cli("pull --model routing --cache-dir second").out.startswith("second/built/")
        hub.requests.clear()
        assert result_of("routing", cache_dir="second") == result_of("routing", cache_dir="first")
        assert hub.requests == []
    model = json.loads(Path("routing", TASK_FILE).read_text())["model"]
    assert (model["repository"], model["revision"], model.get("folder")) == ("test/bert", hub.commit, None)


def test_auto_is_the_precision_that_it_was_trained_in_and_another_warns(train, caplog):
    train("--precision w8a8")
    assert result_of("routing").fingerprint.precision == "w8a8"
    assert "another build" not in caplog.text
    assert result_of("routing", precision="fp32").answers["team"].choice == "billing"
    assert "another build" in caplog.text


def test_a_calibration_is_tied_to_the_head(train, cli):
    train()
    write_rows(
        "swapped.csv", [(text, "billing" if n % 3 else "shipping") for n, (text, _) in enumerate(tickets())]
    )
    assert cli("calibrate swapped.csv --model routing -o fit.json").status == 0
    plain, calibrated = result_of("routing"), result_of("routing", calibration="fit.json")
    assert calibrated.answers["team"].confidence < plain.answers["team"].confidence
    train("--overwrite", "swapped.csv")
    with pytest.raises(SettingsError, match="in its head"):
        result_of("routing", calibration="fit.json")


def test_a_classifier_or_a_trained_folder_lends_its_encoder(train, cli):
    write_encoder(Path("classifier"), labels=LABELS)
    assert train("--model classifier").status == 0
    assert result_of("routing").answers["team"].choice == "billing"
    assert cli("train rows.csv --model routing -o again").status == 0
    assert contents("again") == contents("routing")


def test_a_model_that_is_no_encoder_is_refused_before_it_is_downloaded(train):
    done = train("--model nimble")
    assert (done.status, "nimble is not an encoder" in done.err, Path("routing").exists()) == (2, True, False)


def test_images_train_with_no_flag_and_one_that_is_damaged_is_named(cli):
    write_tiny_vit(Path("vit"), "dinov2")
    colours = {f"{n}.png": (250 - n, 0, n) if n % 2 else (n, 0, 250 - n) for n in range(0, 60, 5)}
    for name, colour in colours.items():
        Image.new("RGB", (30, 30), colour).save(name)
    Path("5.png").write_bytes(b"no image")
    lines = [f"{name},{'red' if red > blue else 'blue'}" for name, (red, _, blue) in colours.items()]
    Path("photos.csv").write_text("\n".join(["image,colour", *lines]))
    report = cli("train photos.csv --model vit -o colours --json").json()
    assert (report["accuracy"], [failure["row"] for failure in report["failures"]]) == (1, [3])
    with Classifier("colours", device="cpu") as classifier:
        assert classifier.classify("", images=["15.png"]).answers["colour"].choice == "red"


def test_a_printed_threshold_automates_what_batch_does_not_send_to_review(train, cli):
    trained = train("--json").json()
    most = trained["questions"]["team"]["automation"]["curve"][-1]["coverage"]
    assert most == pytest.approx(1 - trained["unfamiliar"])
    odd = [(f"{n} zq {n}?!", "billing") for n in range(5)]
    write_rows("new.csv", tickets() + odd)
    report = cli("eval new.csv --model routing --json").json()
    point = report["questions"]["team"]["automation"]["curve"][-1]
    cli(f"batch new.csv --model routing --threshold {point['threshold']} -o out.jsonl")
    reviewed = Path("out.jsonl").read_text().replace(" ", "").count('review":true')
    assert 5 <= reviewed == 35 - point["automated"] == round(35 * report["unfamiliar"])
    write_rows("odd.csv", odd)
    assert "100.0% of these rows are unfamiliar" in cli("eval odd.csv --model routing --report r.html").out
    assert "100.0% of these rows are unfamiliar" in Path("r.html").read_text()


def test_rows_that_the_encoder_warns_of_are_counted_and_named(train):
    write_rows(
        "rows.csv", [(text, "billing") for text in ("退款没有到账", "退款没有到账", "重复收费")] + tickets()
    )
    (note,) = (note for note in train("--json").json()["notes"] if "like this" in note)
    assert note.startswith("3 warnings like this: state:")
    assert note.endswith("(rows.csv, rows 2, 3, 4).")


def test_the_closing_lines_say_how_to_ask_a_model_of_several_columns(train):
    Path("two.csv").write_text("\n".join(["subject,body,team", *(f"Hi,{a},{b}" for a, b in tickets())]))
    flags = "--text-column subject --text-column body"
    closing = train(flags, "two.csv").out.splitlines()[-2]
    assert flags in closing
    assert '{"subject": "...", "body": "..."}' in closing


def test_near_duplicates_do_not_flatter_the_report_and_are_counted(train):
    draw = random.Random(1)
    rows = [(" ".join(draw.choices(" ".join(WORDS.values()).split(), k=6)), "xy"[n % 2]) for n in range(30)]
    write_rows("rows.csv", [(text + mark, label) for text, label in rows for mark in ("", "?", ".")])
    report = train("--json").json()
    assert report["accuracy"] < 0.75  # the labels are arbitrary
    assert any("rows nearly repeated another" in note for note in report["notes"])
    write_rows("rows.csv", [(text + mark, label) for text, label in rows[:4] for mark in ("", "?", ".")])
    assert "too few rows to train on, as 8 nearly repeat" in train("--overwrite").err


def test_a_refusal_for_too_few_labels_counts_the_rows_that_could_not_be_read(train):
    Path("rows.csv").write_text("text,team\nLate, again,shipping\nLost, I fear,shipping\nA fee,billing\n")
    refused = train("--label-column team")
    assert (refused.status, 'only the label "billing"' in refused.err) == (2, True)
    assert "without 2 rows that could not be read; rows.csv, row 2: " in refused.err
    assert "has 3 cells, and the header 2" in refused.err
