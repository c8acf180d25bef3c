"""The manifests, before a real API server, and their containers run as plain processes."""

import subprocess
from contextlib import closing, suppress

import httpx
import pytest
import yaml

from nimble_worker.core.settings import load_settings
from tests.deploy.files import from_kubernetes, kustomize, of_kind, run, tool
from tests.deploy.stack import PATIENCE, Stack
from tests.deploy.traffic import ask, traffic
from tests.rigs.fakes import eventually
from tests.rigs.real_balancer import free_addresses

pytestmark = pytest.mark.deploy

KEY = "a-key-for-this-test"


@pytest.fixture(scope="module")
def objects():
    return kustomize() + kustomize("canary")


@pytest.fixture(scope="module")
def containers(objects):
    services = of_kind(objects, "Service")
    return {name: from_kubernetes(each, services) for name, each in of_kind(objects, "Deployment").items()}


@pytest.fixture
def kubectl(tmp_path):
    """Speaks to an API server with no nodes: it checks and stores objects, and runs nothing."""
    store, peer, address = free_addresses(3)
    key, tokens, certificates = tmp_path / "accounts.key", tmp_path / "tokens.csv", tmp_path / "tls"
    run("openssl", "genrsa", "-out", key, 2048)
    tokens.write_text(f"{KEY},admin,1,system:masters\n")
    commands = [
        [
            *(tool("etcd"), f"--data-dir={tmp_path / 'etcd'}", f"--listen-peer-urls=http://{peer}"),
            *(f"--listen-client-urls=http://{store}", f"--advertise-client-urls=http://{store}"),
        ],
        [
            *(tool("kube-apiserver"), f"--etcd-servers=http://{store}", f"--cert-dir={certificates}"),
            *("--bind-address=127.0.0.1", f"--secure-port={address.partition(':')[2]}"),
            *("--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
            *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
            *(f"--service-account-issuer=https://{address}", f"--token-auth-file={tokens}"),
        ],
    ]
    log_path = tmp_path / "servers.log"
    with log_path.open("w") as log:
        servers = [subprocess.Popen(command, stdout=log, stderr=log, env={}) for command in commands]

    def is_ready():
        assert all(server.poll() is None for server in servers), log_path.read_text()
        with suppress(httpx.TransportError):
            headers = {"Authorization": f"Bearer {KEY}"}
            return httpx.get(
                f"https://{address}/readyz", headers=headers, verify=False, trust_env=False
            ).is_success

    flags = [
        f"--server=https://{address}",
        f"--token={KEY}",
        f"--certificate-authority={certificates}/apiserver.crt",
    ]
    try:
        eventually(is_ready, PATIENCE)
        yield lambda *words, **options: run("kubectl", *flags, *words, env={"HOME": str(tmp_path)}, **options)
    finally:
        for server in servers:
            server.kill()
            server.wait()


def labels_of(deployment):
    return deployment["spec"]["template"]["metadata"]["labels"]


def selects(selector, deployment):
    return selector.get("matchLabels", {}).items() <= labels_of(deployment).items()


def test_an_api_server_accepts_the_objects_under_the_restricted_pod_standard(objects, kubectl):
    built_in = [each for each in objects if each["kind"] != "ScaledObject"]  # that kind is KEDA's
    flags = ["--validate=strict", "--warnings-as-errors", "--filename=-"]
    assert kubectl("apply", *flags, input=yaml.safe_dump_all(built_in)).count("created") == len(built_in)


def test_the_network_policy_lets_each_pod_reach_only_its_own_port_of_paddler(objects):
    deployments = of_kind(objects, "Deployment")
    policies = [each["spec"] for each in of_kind(objects, "NetworkPolicy").values()]
    applying = [policy for policy in policies if selects(policy["podSelector"], deployments["paddler"])]
    allowed = {
        (name, port["port"])
        for rule in (rule for policy in applying for rule in policy.get("ingress", []))
        for port in rule["ports"]
        for name, deployment in deployments.items()
        if any(selects(peer["podSelector"], deployment) for peer in rule["from"])
    }
    assert allowed == {("worker", 8060), ("worker-canary", 8060), ("prometheus", 8060), ("gateway", 8061)}


def test_a_stop_waits_out_the_drain_and_the_gateways_last_job(objects, containers):
    for name, setting in [("worker", "drain_grace_seconds"), ("gateway", "job_deadline_seconds")]:
        pod = of_kind(objects, "Deployment")[name]["spec"]["template"]["spec"]
        hook = pod["containers"][0].get("lifecycle", {}).get("preStop", {"sleep": {"seconds": 0}})
        needed = getattr(load_settings({}, environ=containers[name].environment), setting)
        assert pod["terminationGracePeriodSeconds"] >= hook["sleep"]["seconds"] + needed + 10


def test_the_smallest_fleet_survives_a_rollout_with_no_spare_gpu(objects):
    deployments = of_kind(objects, "Deployment")
    worker, budget = deployments["worker"]["spec"], of_kind(objects, "PodDisruptionBudget")["worker"]["spec"]
    fewest = of_kind(objects, "ScaledObject")["worker"]["spec"]["minReplicaCount"]
    assert worker["strategy"]["rollingUpdate"]["maxSurge"] == 0
    assert 0 < worker["strategy"]["rollingUpdate"]["maxUnavailable"] < fewest
    assert 0 < budget["maxUnavailable"] < fewest
    assert "replicas" not in worker
    assert not selects(worker["selector"], deployments["worker-canary"])


def test_the_pods_serve_pass_their_probes_and_feed_the_autoscaler(objects, containers, tmp_path, tiny_llama):
    containers["worker"].environment |= {"NIMBLE_MODEL": str(tiny_llama), "NIMBLE_DEVICE": "cpu"}
    pods = [containers[name] for name in ("prometheus", "paddler", "worker", "gateway")]
    triggers = of_kind(objects, "ScaledObject")["worker"]["spec"]["triggers"]
    queries = {trigger["name"]: trigger["metadata"]["query"] for trigger in triggers}
    with closing(Stack(tmp_path, pods)) as stack:
        (stack.mount("/etc/nimble") / "keys").write_text(KEY)
        stack.up()
        assert ask(stack).status_code == 401
        with traffic(stack, KEY, clients=8):
            # KEDA takes exactly one value from each.
            for query in queries.values():
                eventually(
                    lambda query=query: [value > 0 for value in stack.values(query)] == [True], PATIENCE
                )
        assert stack.stop(stack.named("worker")[0]) == 0
        eventually(lambda: stack.values("paddler_slots_total") == [0], PATIENCE)
        assert stack.values(queries["queue"]) == [0]
