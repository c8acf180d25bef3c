"""Real agents join a real balancer through Caddy, with the secrets that our script makes."""

import ssl
from contextlib import suppress

import httpx
import pytest
from websockets.exceptions import InvalidStatus, WebSocketException
from websockets.sync.client import connect

from tests.deploy.files import DEPLOY, compose, run, tool
from tests.deploy.stack import PATIENCE
from tests.rigs.fakes import eventually, job_text
from tests.rigs.real_balancer import free_addresses
from tests.support import command, run_command

pytestmark = pytest.mark.deploy


def make_secrets(host, folder):
    run(DEPLOY / "proxy" / "make-secrets.sh", host, folder)
    return folder


@pytest.fixture
def start_proxy(balancer, spawn, tmp_path):
    """The Compose service's command and variables, on loopback."""

    def start(auth, host):
        secrets = make_secrets(host, tmp_path / "secrets")
        port = free_addresses(1)[0].partition(":")[2]
        service = compose("proxy", PROXY_ADDR="127.0.0.1:8443", PROXY_AUTH=auth)["proxy"]
        (mount,) = service["volumes"]
        program, *arguments = (word.replace(mount["target"], mount["source"]) for word in service["command"])
        local = {"PROXY_BIND": "127.0.0.1", "PROXY_PORT": port, "PROXY_UPSTREAM": balancer.management}
        folders = {"PROXY_SECRETS": secrets, "XDG_CONFIG_HOME": tmp_path, "XDG_DATA_HOME": tmp_path}
        proxy = spawn([tool(program), *arguments], env=service["environment"] | local | folders)

        def is_up():
            assert proxy.poll() is None, proxy.log_path.read_text()
            with suppress(httpx.TransportError):
                return httpx.get(f"http://127.0.0.1:{port}", trust_env=False).status_code

        eventually(is_up, PATIENCE)
        return f"{host}:{port}", secrets

    return start


def trusting(secrets, certificate_from=None):
    context = ssl.create_default_context(cafile=secrets / "ca.pem")
    context.verify_flags |= ssl.VERIFY_X509_STRICT  # as from Python 3.13 on
    if certificate_from:
        context.load_cert_chain(certificate_from / "worker.pem", certificate_from / "worker.key")
    return context


def greeting(address, context, token=None):
    headers = {} if token is None else {"Authorization": f"Bearer {token}".strip()}
    url = f"wss://{address}/api/v1/agent_socket/probe"
    with connect(url, ssl=context, additional_headers=headers, proxy=None) as socket:
        return socket.recv(PATIENCE)


@pytest.mark.parametrize(
    ("auth", "host", "files"),
    [
        ("certificate", "127.0.0.1", {"--tls-cert-file": "worker.pem", "--tls-key-file": "worker.key"}),
        ("token", "localhost", {"--bearer-token-file": "token"}),
    ],
)
def test_an_agent_answers_jobs_through_the_proxy(start_proxy, balancer, spawn, tiny_llama, auth, host, files):
    address, secrets = start_proxy(auth, host)
    flags = [f"{flag}={secrets / name}" for flag, name in ({"--tls-ca-file": "ca.pem"} | files).items()]
    agent = spawn(
        command(
            "agent", f"--management-addr=wss://{address}", f"--model={tiny_llama}", "--name=far-away", *flags
        )
    )
    eventually(lambda: agent.poll() is not None or balancer.get("agents")["agents"], PATIENCE)
    assert agent.poll() is None, agent.log_path.read_text()
    balancer.agent(PATIENCE, slots_total=2)
    assert list(balancer.ask(job_text())["answers"]) == ["q"]
    status = run_command("fleet", "status", f"--management-addr=wss://{address}", *flags)
    assert "far-away" in status.stdout, status.stderr
    agent.terminate()
    assert agent.wait(PATIENCE) == 0


def test_only_a_certificate_of_the_fleets_authority_gets_in(start_proxy, tmp_path):
    address, secrets = start_proxy("certificate", "localhost")
    assert "Version" in greeting(address, trusting(secrets, secrets))
    for stranger in (None, make_secrets("localhost", tmp_path / "another-fleet")):
        with pytest.raises((OSError, WebSocketException)):
            greeting(address, trusting(secrets, stranger))


def test_only_the_token_gets_in_and_a_lost_token_file_lets_nobody_in(start_proxy):
    address, secrets = start_proxy("token", "127.0.0.1")

    def refuses(*tokens):
        for token in tokens:
            with pytest.raises(InvalidStatus, match="401"):
                greeting(address, trusting(secrets), token)

    token = (secrets / "token").read_text().strip()
    assert "Version" in greeting(address, trusting(secrets), token)
    refuses(None, "", token[:-1], token + "0")
    (secrets / "token").write_text("")
    refuses(None, "", token)
    (secrets / "token").unlink()
    refuses(None, "", token, f"{{file.{secrets}/token}}")


def test_a_workers_credentials_read_the_desired_state_but_cannot_change_it(start_proxy, balancer):
    address, secrets = start_proxy("certificate", "localhost")
    url = f"https://{address}/api/v1/balancer_desired_state"
    with httpx.Client(verify=trusting(secrets, secrets), trust_env=False) as client:
        before = client.get(url).raise_for_status().json()
        assert client.put(url, json=before | {"model": {"LocalToAgent": "/elsewhere"}}).status_code == 403
    assert balancer.get("balancer_desired_state") == before
