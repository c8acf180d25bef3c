import pytest

from nimble_worker.core.errors import SettingsError
from nimble_worker.core.settings import load_settings


def toml(tmp_path, text):
    (tmp_path / "worker.toml").write_text(text, encoding="utf-8-sig")
    return tmp_path / "worker.toml"


def test_flags_outrank_variables_which_outrank_the_file(tmp_path):
    config = toml(tmp_path, 'slots = 1\nthreads = 1\nname = "file"')
    environ = {"NIMBLE_SLOTS": "2", "NIMBLE_THREADS": "2", "NIMBLE_CONFIG": str(config)}
    settings = load_settings({"slots": 3, "threads": None}, environ=environ)
    assert (settings.slots, settings.threads, settings.name) == (3, 2, "file")


@pytest.mark.parametrize(
    ("flags", "environ", "file", "message"),
    [
        ({}, {}, "slotz = 2", "worker.toml: slotz: unknown setting; did you mean slots"),
        ({}, {"NIMBLE_DEVISE": "cpu"}, "", "NIMBLE_DEVISE: unknown setting; did you mean NIMBLE_DEVICE"),
        ({}, {}, 'slots = "2"', "slots: Input should be a valid integer"),
        ({}, {}, "slots = true", "slots: Input should be a valid integer"),
        ({"slots": 2}, {"NIMBLE_SLOTS": "two"}, "", "NIMBLE_SLOTS: "),
        ({}, {"NIMBLE_API_KEY": ""}, "", "NIMBLE_API_KEY: .*at least 1 character"),
        ({"slots": 0}, {}, "", "--slots: .* greater than or equal to 1"),
        ({"device": "gpu"}, {}, "", "--device: .*'auto', 'cpu' or 'cuda'"),
        ({"gpu_tuning": "turbo"}, {}, "", "--gpu-tuning: 'turbo' is not one of"),
        ({}, {}, "version = 2", "version: Input should be 1"),
        ({}, {}, "slots = ", "not valid TOML"),
    ],
)
def test_a_bad_setting_is_named_as_it_was_given(tmp_path, flags, environ, file, message):
    with pytest.raises(SettingsError, match=message):
        load_settings(flags, toml(tmp_path, file), environ)


def test_the_variables_that_kubernetes_injects_do_not_stop_the_worker(caplog):
    assert load_settings({}, environ={"NIMBLE_GATEWAY_SERVICE_HOST": "x"}) == load_settings({}, environ={})
    assert caplog.records[0].variable == "NIMBLE_GATEWAY_SERVICE_HOST"
