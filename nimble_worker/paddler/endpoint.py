"""How to reach a balancer's management routes: direct, or through a proxy that wants TLS or a token."""

import ipaddress
import re
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, Self

from websockets.asyncio import client

from nimble_worker.core.errors import SettingsError
from nimble_worker.core.settings import Settings
from nimble_worker.core.text_files import read_text, user_path
from nimble_worker.paddler.addresses import checked_address

_FLAG = "--management-addr"
_EXAMPLE = "127.0.0.1:8060, or a URL such as wss://paddler.example.com/fleet"
_URL = re.compile(r"(ws|http)(s?)://([^/]+?)(:\d+)?((?:/[\w~%-][\w.~%-]*)*)/?", re.ASCII | re.IGNORECASE)


class _ConnectWithoutRedirects(client.connect):
    def process_redirect(self, exc: Exception) -> Exception:
        """Whoever a redirect names would get the client certificate, the token and then the jobs."""
        return exc


@dataclass(frozen=True)
class Endpoint:
    """Holds file names, never secrets: each connection reads the files anew, so they can be rotated."""

    host_and_port: str
    is_secure: bool = False
    prefix: str = ""
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    token_file: str | None = None

    @classmethod
    def of(cls, settings: Settings) -> Self:
        if settings.management_addr is None:
            raise SettingsError(f"{_FLAG} is required: the balancer's HOST:PORT, such as {_EXAMPLE}")
        endpoint = cls(
            *_parse_address(settings.management_addr),
            settings.tls_ca_file,
            settings.tls_cert_file,
            settings.tls_key_file,
            settings.bearer_token_file,
        )
        endpoint._check()
        return endpoint

    @classmethod
    def at(cls, address: str) -> Self:
        """One that needs no file."""
        return cls(*_parse_address(address))

    def __str__(self) -> str:
        return self.http_url("") if self.is_secure or self.prefix else self.host_and_port

    def http_url(self, route: str) -> str:
        """`route` starts with a slash."""
        return f"{'https' if self.is_secure else 'http'}://{self.host_and_port}{self.prefix}{route}"

    def websocket_url(self, route: str) -> str:
        return "ws" + self.http_url(route).removeprefix("http")

    def ssl_context(self) -> ssl.SSLContext | None:
        """`None` for a plain address. A CA file replaces the system's authorities."""
        if not self.is_secure:
            return None
        try:
            context = ssl.create_default_context(cafile=self.ca_file and user_path(self.ca_file))
        except OSError as error:
            raise SettingsError(
                f"--tls-ca-file {self.ca_file}: {_pem_problem(error, 'certificate')}"
            ) from error
        if self.cert_file:
            key = user_path(self.key_file) if self.key_file else None
            try:
                context.load_cert_chain(user_path(self.cert_file), key, _refuse_passphrase)
            except OSError as error:
                files = f"--tls-cert-file {self.cert_file}" + (f" with {self.key_file}" if key else "")
                raise SettingsError(f"{files}: {_pem_problem(error, 'certificate and its key')}") from error
        return context

    def headers(self) -> dict[str, str]:
        if self.token_file is None:
            return {}
        token = read_text(Path(self.token_file)).strip()
        if not re.fullmatch(r"[!-~]+", token):
            raise SettingsError(
                f"--bearer-token-file {self.token_file}: expected one token: printable ASCII, no spaces"
            )
        return {"Authorization": f"Bearer {token}"}

    def http_options(self) -> dict[str, Any]:
        """Arguments for `httpx.Client` or `httpx.AsyncClient`, which then takes bare routes."""
        return {
            "base_url": self.http_url(""),
            # A plain address has no use for the authorities that httpx would load by default.
            "verify": self.ssl_context() or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            "headers": self.headers(),
            "follow_redirects": False,
            "trust_env": False,
        }

    def connect(self, route: str, **options: Any) -> client.connect:
        """Open a websocket, with `async with`. `options` are those of `websockets`."""
        return _ConnectWithoutRedirects(
            self.websocket_url(route),
            ssl=self.ssl_context(),
            additional_headers=self.headers(),
            proxy=None,
            **options,
        )

    def _check(self) -> None:
        instead = f"{self} is a plain address; give {_FLAG} as wss://{self.host_and_port}{self.prefix}"
        if not self.is_secure and (self.ca_file or self.cert_file or self.key_file):
            raise SettingsError(f"the --tls options would have no effect, as {instead}")
        if self.token_file and not (self.is_secure or _is_loopback(self.host_and_port)):
            raise SettingsError(f"--bearer-token-file would be sent unencrypted, as {instead}")
        if self.key_file and not self.cert_file:
            raise SettingsError("--tls-key-file needs --tls-cert-file, the certificate that the key is for")
        self.ssl_context()
        self.headers()


def _parse_address(address: str) -> tuple[str, bool, str]:
    if re.search(r"[@?#]", address):
        # Not quoted, since that is where a secret would be.
        raise SettingsError(f"{_FLAG}: a user name, password or query has no place; use --bearer-token-file")
    url = _URL.fullmatch(address)
    if url is None:
        return checked_address(address, _FLAG, _EXAMPLE), False, ""
    _, secure, host, port, prefix = url.groups()
    return (
        checked_address(host + (port or (":443" if secure else ":80")), _FLAG, _EXAMPLE),
        bool(secure),
        prefix,
    )


def _is_loopback(host_and_port: str) -> bool:
    host = host_and_port.rpartition(":")[0]
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _pem_problem(error: OSError, expected: str) -> str:
    if isinstance(error, ssl.SSLError):
        return f"expected a {expected} in PEM format" + (f" ({error.reason})" if error.reason else "")
    return f"cannot be read: {error.strerror}"


def _refuse_passphrase() -> NoReturn:
    """OpenSSL would otherwise ask for it on the terminal, and wait."""
    raise SettingsError("--tls-key-file: the key has a passphrase; store it without one")
