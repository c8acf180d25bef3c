"""What `docker-compose config` makes of the files, and their services run as plain processes."""

import json
import re
import shutil
from contextlib import closing

import pytest

from nimble_worker.core.settings import load_settings
from tests.deploy.files import DEPLOY, ROOT, alerts, compose, from_compose, instructions
from tests.deploy.stack import PATIENCE, Stack
from tests.deploy.traffic import traffic
from tests.rigs.fakes import eventually

pytestmark = pytest.mark.deploy

DASHBOARD = json.loads((DEPLOY / "grafana" / "dashboards" / "fleet.json").read_text())
VARIABLES = {"$task": ".+", "$__rate_interval": "1m", "$question_set": "sentiment", "$question": "sentiment"}
SELECTOR = re.compile(r"\b(?:nimble[_:]|paddler_|process_|up\b)[\w:]*(?:\{.*?\})?")


@pytest.fixture(scope="module")
def stack(tmp_path_factory, tiny_llama, tiny_qwen):
    """As after `up --scale worker=2` with a canary. The workers build their model in one volume, at once."""
    services = compose(NIMBLE_MODEL=str(tiny_llama), CANARY_MODEL=str(tiny_qwen), NIMBLE_THREADS="1")
    names = ["prometheus", "paddler", "worker", "worker", "canary", "gateway"]
    containers = [from_compose(name, services[name]) for name in names]
    for container in containers:
        if "NIMBLE_CACHE_DIR" in container.environment:
            container.environment["NIMBLE_DEVICE"] = "cpu"
    with closing(Stack(tmp_path_factory.mktemp("compose"), containers)) as stack:
        stack.up()
        yield stack


@pytest.fixture(scope="module")
def watched(stack):
    """Prometheus has seen enough answers to judge their drift."""
    eventually(lambda: stack.values("sum(up)") == [5], PATIENCE)
    with traffic(stack):
        eventually(lambda: stack.values("nimble:answer_drift:ratio"), PATIENCE)
    eventually(lambda: stack.values("nimble:confidence:mean1d"), PATIENCE)
    return stack


def filled(query):
    for variable, value in VARIABLES.items():
        query = query.replace(variable, value)
    return query


def seconds_in(duration):
    minutes, seconds = re.fullmatch(r"(?:(\d+)m)?(\d+)s", duration).groups(0)
    return 60 * int(minutes) + int(seconds)


def test_only_the_gateway_and_dashboards_are_published_and_on_loopback():
    published = {
        (name, port.get("host_ip")) for name, each in compose("gpu").items() for port in each.get("ports", [])
    }
    assert published == {("gateway", "127.0.0.1"), ("grafana", "127.0.0.1"), ("prometheus", "127.0.0.1")}


def test_our_images_are_not_root_and_own_their_volumes():
    for service in compose().values():
        if "build" in service:
            assert set(instructions(service["image"], "USER")) == {"10001:10001"}
            made = " ".join(instructions(service["image"], "RUN"))
            for volume in service["volumes"]:
                if volume["type"] == "volume":
                    assert re.search(rf"install --directory --owner .* {volume['target']}\b", made)


def test_the_gpu_override_gives_each_worker_nimble_and_a_card():
    services = compose("gpu", CANARY_GPU="2")
    cards = []
    for name in ("worker", "second-worker", "canary"):
        container = from_compose(name, services[name])
        settings = load_settings({}, environ=container.environment)
        assert (settings.model, settings.device) == ("nimble", "cuda")
        assert services[name]["image"].endswith("-gpu")
        assert "workers" in container.names
        cards += services[name]["deploy"]["resources"]["reservations"]["devices"][0]["device_ids"]
    assert cards == ["0", "1", "2"]


def test_a_stop_waits_out_the_drain_and_the_gateways_last_job():
    services = compose()
    for name, setting in [("worker", "drain_grace_seconds"), ("gateway", "job_deadline_seconds")]:
        settings = load_settings({}, environ=from_compose(name, services[name]).environment)
        assert seconds_in(services[name]["stop_grace_period"]) >= getattr(settings, setting) + 10
        assert services[name]["init"], "a stop during the imports would take the whole period"


def test_every_query_of_the_dashboard_has_data(watched):
    queries = [filled(each["expr"]) for panel in DASHBOARD["panels"] for each in panel.get("targets", [])]
    assert len(queries) > 30
    assert [query for query in queries if not watched.values(query)] == []
    # `or vector(0)` would hide a misspelt name.
    selectors = {selector for query in queries for selector in SELECTOR.findall(query)}
    assert [selector for selector in selectors if not watched.values(selector)] == []


def test_the_dashboards_menus_list_the_watched_questions(watched):
    menus = {}
    for variable in DASHBOARD["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", filled(variable["query"])).groups()
        menus[variable["name"]] = watched.prometheus(f"label/{label}/values", **{"match[]": selector})
    assert menus == {
        "task": ["tiny-llama", "tiny-qwen"],
        "question_set": ["moderation", "sentiment", "triage"],
        "question": ["sentiment"],
    }


def test_every_alert_reads_series_that_exist(watched):
    selectors = {selector for rule in alerts().values() for selector in SELECTOR.findall(rule["expr"])}
    assert len(selectors) >= len(alerts())
    assert [selector for selector in selectors if not watched.values(selector)] == []
    rules = [rule for group in watched.prometheus("rules")["groups"] for rule in group["rules"]]
    assert [rule["name"] for rule in rules if rule["health"] != "ok"] == []


def test_a_canary_takes_a_share_of_jobs_and_is_rolled_back_without_an_error(watched):
    def fingerprints(replies):
        return {reply.headers.get("X-Nimble-Fingerprint") for reply in replies}

    (canary,) = watched.named("canary")
    assert watched.values('count(ALERTS{alertname="NimbleMixedFingerprints"})') == [1]
    with traffic(watched) as replies:
        eventually(lambda: len(fingerprints(replies)) == 2, PATIENCE)
        assert watched.stop(canary) == 0
    assert not watched.passes(canary)
    watched.replicas.remove(canary)
    with traffic(watched) as replies:
        eventually(lambda: len(replies) >= 20, PATIENCE)
    assert len(fingerprints(replies)) == 1


def test_a_restart_of_the_balancer_loses_neither_its_state_nor_a_job(stack):
    url = f"http://{stack.address('paddler', 8060)}/api/v1/balancer_desired_state"
    state = stack.http.get(url).json()
    state["inference_parameters"]["context_size"] = 4321
    stack.http.put(url, json=state).raise_for_status()
    (balancer,) = stack.named("paddler")
    with traffic(stack) as replies:
        eventually(lambda: replies, PATIENCE)
        stack.stop(balancer, seconds_in(compose()["paddler"]["stop_grace_period"]))
        assert not stack.passes(balancer)
        stack.start(balancer)
        stack.await_health()
    assert stack.http.get(url).json() == state


def test_the_manual_lists_every_metric_of_a_worker(watched):
    manual = (ROOT / "docs" / "operations.md").read_text()
    exposition = watched.http.get(f"http://{watched.address('worker', 8071)}/metrics").text
    assert set(re.findall(r"# TYPE (nimble_\w+)", exposition)) == set(re.findall(r"`(nimble_\w+)", manual))


def test_a_catalogue_reaches_the_workers_through_its_mount(watched, catalogue):
    folder = shutil.copytree(catalogue, watched.mount("/catalogues") / "v1")
    assert "/catalogues" in watched.named("worker")[0].container.mounts
    url = f"http://{watched.address('paddler', 8060)}/api/v1/balancer_desired_state"
    state = watched.http.get(url).json() | {"model": {"LocalToAgent": str(folder)}}
    watched.http.put(url, json=state).raise_for_status()
    eventually(lambda: watched.values('count(nimble_task_info{task="routing"})') == [2], PATIENCE)
    job = {"model": "routing", "state": "Where is my parcel?"}
    assert watched.http.post(f"http://{watched.address('gateway', 8070)}/v1/systemone", json=job).is_success
    eventually(lambda: watched.values('sum(nimble_trained_inputs_total{task="routing"})') == [1], PATIENCE)


def test_a_mirror_reaches_the_workers():
    mirror = "http://mirror.example"
    assert compose(HF_ENDPOINT=mirror)["worker"]["environment"]["HF_ENDPOINT"] == mirror
