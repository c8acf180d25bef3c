"""What `--precision auto` means."""

import json

import pytest

from nimble_worker import Classifier, SettingsError
from nimble_worker.core.calibration import Calibration
from nimble_worker.core.errors import DownloadError
from nimble_worker.core.settings import Settings, model_settings
from nimble_worker.evaluation.against import both_sides
from nimble_worker.graph.builder import Target
from nimble_worker.store import resolve
from nimble_worker.store.built import MANIFEST_FILE
from nimble_worker.store.cache import built_folder
from nimble_worker.store.calibration_file import calibration_json
from nimble_worker.store.recipe import recipe_for
from nimble_worker.store.resolve import device_wanted, target_for
from nimble_worker.worker.preparation import precision_of
from tests.evaluation.rig import FINGERPRINT
from tests.support import run_command


def precision(device="cpu", **options):
    settings = model_settings(**options)
    return target_for(recipe_for(settings), settings, device).precision


@pytest.fixture
def fitted_on(tmp_path):
    def write(precision, device):
        fingerprint = FINGERPRINT.model_copy(update={"precision": precision, "device": f"{device}: any"})
        (path := tmp_path / "fit.json").write_text(calibration_json(Calibration(), "any", fingerprint, []))
        return str(path)

    return write


def test_only_a_model_that_was_measured_takes_w8a8_and_only_on_a_cpu(tiny_t5, tiny_adapter):
    assert [precision(), precision(model="google/flan-t5-base")] == ["w8a8", "w8a8"]
    assert [precision("cuda"), precision(model=tiny_t5), precision(adapter=tiny_adapter)] == ["fp32"] * 3


@pytest.mark.parametrize(
    ("fitted", "device", "expected"),
    [
        (("fp32", "cpu"), "cpu", "fp32"),
        (("int8", "cpu"), "cpu", "int8"),
        (("w8a8", "cpu"), "cpu", "w8a8"),
        (("fp16", "cuda"), "cuda", "fp16"),
        (("fp16", "cuda"), "cpu", "fp32"),
        (("w8a8", "cpu"), "cuda", "fp32"),
        (("bf16", "cpu"), "cpu", "fp32"),
    ],
)
def test_auto_follows_a_calibration_from_the_same_kind_of_device(fitted_on, fitted, device, expected):
    assert precision(device, calibration=fitted_on(*fitted)) == expected


def test_a_flag_outranks_the_calibration(fitted_on):
    assert precision(calibration=fitted_on("fp32", "cpu"), precision="w8a8") == "w8a8"


def test_a_calibration_that_names_no_precision_keeps_fp32(tmp_path):
    (tmp_path / "ollaya.json").write_text('{"temperature": [2, 2, 2]}')
    assert precision(calibration=tmp_path / "ollaya.json") == "fp32"


def test_a_comparison_changes_the_precision_only_when_asked(fitted_on, tiny_adapter):
    def precisions(*changes, **first):
        return [precision_of(side) for side in both_sides(Settings(device="cpu", **first), changes)]

    fit, adapter = fitted_on("fp32", "cpu"), str(tiny_adapter)
    assert precisions("uncalibrated", calibration=fit) == ["fp32", "fp32"]
    assert precisions("uncalibrated", "device=cpu", calibration=fit) == ["fp32", "fp32"]
    assert precisions(fit) == ["fp32", "fp32"]
    assert precisions("adapter=", adapter=adapter) == ["fp32", "fp32"]
    assert precisions(f"adapter={adapter}") == ["w8a8", "w8a8"]
    assert precisions("fp32") == ["w8a8", "fp32"]


def test_fitting_again_keeps_the_precision_of_the_calibration_in_use(tiny_t5, tmp_path):
    (tmp_path / "q.json").write_text('{"late": {"type": "noul"}}')
    (tmp_path / "rows.csv").write_text("text,late\n" + "".join(f"Parcel {n},{n % 2}\n" for n in range(24)))
    fit = tmp_path / "fit.json"
    calibrate = ("calibrate", tmp_path / "rows.csv", "-q", tmp_path / "q.json", "--model", tiny_t5, "-o", fit)
    assert run_command(*calibrate, "--precision", "int8").returncode == 0
    assert run_command(*calibrate, "--overwrite", "--calibration", fit).returncode == 0
    assert json.loads(fit.read_text())["model"]["precision"] == "int8"


def test_a_calibration_that_is_not_there_is_refused(tiny_t5, tmp_path):
    with pytest.raises(SettingsError, match=r"later\.json"):
        Classifier(tiny_t5, calibration=tmp_path / "later.json")


def test_w8a8_means_the_cpu_and_is_refused_on_cuda():
    assert device_wanted(model_settings(precision="w8a8")) == "cpu"
    with pytest.raises(SettingsError, match="w8a8 runs on a CPU only"):
        precision("cuda", precision="w8a8")


def test_an_offline_cache_with_only_fp32_is_named_and_not_taken(tmp_path, monkeypatch):
    def offline(*_):
        raise DownloadError("no network")

    monkeypatch.setattr(resolve, "cached_build", offline)
    with pytest.raises(DownloadError, match=r"no network$"):
        Classifier(device="cpu", cache_dir=tmp_path)
    folder = built_folder(recipe_for(model_settings()), Target("cpu", "fp32"), str(tmp_path))
    folder.mkdir(parents=True)
    (folder / MANIFEST_FILE).touch()
    with pytest.raises(DownloadError, match="no network; the cache has this model for --precision fp32"):
        Classifier(device="cpu", cache_dir=tmp_path)


def test_a_batch_begun_in_fp32_goes_on_in_fp32(real_model, tmp_path):
    real_model(precision="fp32")  # skips if it cannot be downloaded
    (tmp_path / "in.txt").write_text("I love it.\nIt broke.\n")
    output = tmp_path / "out.jsonl"
    batch = ("batch", tmp_path / "in.txt", "-q", "sentiment", "--logits", "--output", output)
    assert run_command(*batch, "--precision", "fp32").returncode == 0
    whole = output.read_bytes()
    output.write_bytes(whole.splitlines(keepends=True)[0])

    refused = run_command(*batch, "--resume", "--precision", "w8a8")
    assert (refused.returncode, "the model has changed" in refused.stderr) == (2, True)
    assert run_command(*batch, "--resume").returncode == 0
    assert output.read_bytes() == whole

    assert run_command(*batch, "--overwrite").returncode == 0
    assert json.loads((tmp_path / "out.jsonl.resume").read_text())["fingerprint"]["precision"] == "w8a8"
