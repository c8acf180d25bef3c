"""Compose's one-shot check, as a plain process. Workers start only if it exits with 0."""

import shutil
from contextlib import closing

import pytest

from tests.deploy.files import compose, from_compose
from tests.deploy.stack import PATIENCE, Stack
from tests.rigs.own_models import run_command
from tests.store.fake_hub import serving

pytestmark = pytest.mark.deploy


@pytest.fixture
def hub(tiny_llama):
    with serving({"test/llama": tiny_llama}) as server:
        yield server


@pytest.fixture
def check(tmp_path, hub):
    """Gives the exit status and the log. Every run has the same volumes."""

    def run(model, *overrides, command=None, **variables):
        services = compose(*overrides, NIMBLE_MODEL=str(model), HF_ENDPOINT=hub.url, **variables)
        container = from_compose("model-check", services["model-check"])
        container.command[1:] = command or container.command[1:]
        del container.environment["NIMBLE_MANAGEMENT_ADDR"]  # there is no balancer to give it a port
        with closing(Stack(tmp_path, [container])) as stack:
            (replica,) = stack.replicas
            replica.log_path.write_text("")
            stack.start(replica)
            return replica.process.wait(PATIENCE), replica.log_path.read_text()

    return run


@pytest.mark.parametrize("overrides", [(), ("gpu",)], ids=["cpu", "gpu"])
def test_every_worker_waits_for_a_check_that_sees_what_it_sees(overrides):
    services = compose(*overrides)
    check = services["model-check"]
    assert (check["restart"], check["environment"]) == ("no", services["worker"]["environment"])
    for name in {"worker", "second-worker", "canary"} & services.keys():
        assert services[name]["depends_on"]["model-check"]["condition"] == "service_completed_successfully"
        assert services[name]["volumes"] == check["volumes"]


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        ("flan-t5-bse", "did you mean flan-t5-base?"),
        ("test/lama", "test/lama is neither a folder nor on Hugging Face"),
        ("/catalogues/v9", "v9 is not"),
    ],
)
def test_a_bad_name_fails_with_the_reason(check, model, reason):
    status, log = check(model)
    assert (status, reason in log) == (2, True), log


def test_a_repository_passes_with_no_weights_fetched_and_out_of_reach_only_once_it_is_cached(check, hub):
    assert check("test/llama")[0] == 0
    assert ("GET", "config.json") in hub.requests
    assert not [name for _, name in hub.requests if name.endswith(".safetensors")]

    status, log = check("test/llama", HF_HUB_OFFLINE="1")
    assert (status, "is not in the cache" in log) == (1, True), log

    assert check("test/llama", command=["pull"])[0] == 0
    assert check("test/llama", HF_HUB_OFFLINE="1")[0] == 0
    hub.refusal = 403, {}
    assert check("test/llama")[0] == 0


def test_a_folder_built_for_a_gpu_passes_without_one(check, tiny_llama, tmp_path):
    run_command("pull", "--model", tiny_llama, "--device", "cuda", "--output", built := tmp_path / "built")
    assert check(built, "gpu", HF_HUB_OFFLINE="1") == (0, "No fault found.\n")


def test_a_catalogue_passes_unless_a_task_is_broken(check, catalogue, tmp_path):
    folder = shutil.copytree(catalogue, tmp_path / "tasks")
    assert check(folder)[0] == 0
    (folder / "refunds" / "nimble-task.json").write_text("{}")
    status, log = check(folder)
    assert (status, "refunds" in log) == (1, True), log
