"""Reaching a balancer through a proxy: addresses, TLS and tokens."""

import logging
import ssl
from http import HTTPStatus
from types import SimpleNamespace

import pytest
import trustme
from cryptography.hazmat.primitives import serialization

from nimble_worker import SettingsError
from nimble_worker.core.settings import Settings
from nimble_worker.paddler.endpoint import Endpoint
from tests.rigs.fakes import eventually
from tests.rigs.listener import Listener


def endpoint(address, **files):
    return Endpoint.of(Settings(management_addr=address, **{key: str(path) for key, path in files.items()}))


@pytest.mark.parametrize(
    ("address", "websocket", "http"),
    [
        ("paddler:8060", "ws://paddler:8060/x", "http://paddler:8060/x"),
        ("http://[::1]:8060/", "ws://[::1]:8060/x", "http://[::1]:8060/x"),
        ("ws://[::1]", "ws://[::1]:80/x", "http://[::1]:80/x"),
        ("WSS://a.example/b/c/", "wss://a.example:443/b/c/x", "https://a.example:443/b/c/x"),
        ("https://a.example:8443", "wss://a.example:8443/x", "https://a.example:8443/x"),
    ],
)
def test_an_address_gives_both_kinds_of_url(address, websocket, http):
    assert (endpoint(address).websocket_url("/x"), endpoint(address).http_url("/x")) == (websocket, http)


@pytest.mark.parametrize(
    "address",
    [
        "a",
        "a:99999",
        "ftp://a:1",
        "wss://",
        "wss://a/../b",
        "wss://a b",
        "wss://me:secret@a",
        "wss://a?secret",
    ],
)
def test_a_bad_address_is_refused_without_its_secrets(address):
    with pytest.raises(SettingsError, match="--management-addr") as refusal:
        endpoint(address)
    assert "secret" not in str(refusal.value)


@pytest.fixture
def files(tmp_path):
    authority = trustme.CA()
    client = authority.issue_cert("worker.test")
    authority.cert_pem.write_to_path(tmp_path / "ca")
    client.cert_chain_pems[0].write_to_path(tmp_path / "cert")
    client.private_key_pem.write_to_path(tmp_path / "key")
    locked = serialization.load_pem_private_key(client.private_key_pem.bytes(), None).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(b"passphrase"),
    )
    (tmp_path / "locked").write_bytes(locked)
    (tmp_path / "token").write_text("secret-1\n")
    (tmp_path / "two-lines").write_text("secret\nX-Admin: 1")
    return SimpleNamespace(authority=authority, folder=tmp_path)


@pytest.mark.parametrize(
    ("address", "given", "message"),
    [
        ("a.example:1", {"bearer_token_file": "token"}, "unencrypted"),
        ("127.0.0.1:1", {"tls_ca_file": "ca"}, "wss://127.0.0.1:1"),
        ("wss://a.example", {"tls_ca_file": "absent"}, "--tls-ca-file .* No such file"),
        ("wss://a.example", {"tls_ca_file": "token"}, "--tls-ca-file .* PEM"),
        ("wss://a.example", {"tls_key_file": "key"}, "needs --tls-cert-file"),
        ("wss://a.example", {"tls_cert_file": "cert"}, "and its key"),
        ("wss://a.example", {"tls_cert_file": "ca", "tls_key_file": "key"}, "MISMATCH"),
        ("wss://a.example", {"tls_cert_file": "cert", "tls_key_file": "locked"}, "passphrase"),
        ("wss://a.example", {"bearer_token_file": "two-lines"}, "one token"),
    ],
)
def test_a_set_up_that_cannot_work_or_would_leak_is_refused_at_once(files, address, given, message):
    with pytest.raises(SettingsError, match=message) as refusal:
        endpoint(address, **{key: files.folder / name for key, name in given.items()})
    assert "secret" not in str(refusal.value)


@pytest.fixture
def proxy(files):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.verify_mode = ssl.CERT_REQUIRED
    files.authority.issue_cert("127.0.0.1").configure_cert(context)
    files.authority.configure_trust(context)
    proxy = Listener(ssl=context)
    yield proxy
    proxy.close()


@pytest.fixture
def logged(caplog):
    caplog.set_level(logging.DEBUG, "nimble_worker")
    return lambda: repr([vars(record) for record in caplog.records])


def test_the_agent_serves_over_mutual_tls_and_picks_up_a_rotated_token(files, proxy, start_worker, logged):
    names = {
        "tls_ca_file": "ca",
        "tls_cert_file": "cert",
        "tls_key_file": "key",
        "bearer_token_file": "token",
    }
    given = {key: files.folder / name for key, name in names.items()}
    start_worker(SimpleNamespace(management=endpoint(f"wss://{proxy.management}/fleet", **given)))
    first = proxy.greet().until_serving()
    assert "answers" in first.ask("a")

    given["bearer_token_file"].unlink()
    first.socket.close()
    eventually(lambda: "cannot read" in logged())
    given["bearer_token_file"].write_text("secret-2")
    second = proxy.greet().until_serving()

    assert second.socket.request.path.startswith("/fleet/api/v1/agent_socket/")
    tokens = [peer.socket.request.headers["Authorization"] for peer in (first, second)]
    assert tokens == ["Bearer secret-1", "Bearer secret-2"]
    assert "secret" not in logged()


def test_a_certificate_from_another_authority_is_not_trusted(files, proxy, start_worker, logged):
    trustme.CA().cert_pem.write_to_path(files.folder / "other")
    untrusting = endpoint(f"wss://{proxy.management}", tls_ca_file=files.folder / "other")
    start_worker(SimpleNamespace(management=untrusting))
    eventually(lambda: "CERTIFICATE_VERIFY_FAILED" in logged())


def test_a_redirect_is_not_followed(files, start_worker, logged):
    paths = []

    def redirect(connection, request):
        paths.append(request.path)
        response = connection.respond(HTTPStatus.TEMPORARY_REDIRECT, "")
        response.headers["Location"] = "/elsewhere"
        return response

    proxy = Listener(process_request=redirect)
    try:
        start_worker(
            SimpleNamespace(management=endpoint(proxy.management, bearer_token_file=files.folder / "token"))
        )
        eventually(lambda: len(paths) >= 2)
    finally:
        proxy.close()

    assert "/elsewhere" not in paths
    assert "HTTP 307" in logged()
