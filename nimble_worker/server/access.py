"""Who may call the API: the key, the listening address, and web pages of other origins."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from nimble_worker.core.errors import SettingsError
from nimble_worker.core.settings import Settings
from nimble_worker.core.text_files import read_text
from nimble_worker.server.errors import RequestError

_KEY = re.compile(r"[!-~]+")
_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/\s]+")
_PORT = re.compile(r":\d*$")


@dataclass(frozen=True)
class Access:
    keys: tuple[str, ...] = field(default=(), repr=False)
    allow_unauthenticated: bool = False
    origins: tuple[str, ...] = ()

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        origins = [origin.strip().rstrip("/").lower() for origin in (settings.cors_origins or "").split(",")]
        for origin in filter(None, origins):
            if not _ORIGIN.fullmatch(origin):
                raise SettingsError(f"cors_origins: {origin!r} is not an origin such as https://app.example")
        return cls(_keys(settings), settings.allow_unauthenticated, tuple(filter(None, origins)))

    def check_listener(self, host: str) -> None:
        if not (self.keys or self.allow_unauthenticated or _is_loopback(host)):
            raise SettingsError(
                f"addr: other machines can reach {host}, and no key is set; "
                "give --api-key-file or NIMBLE_API_KEY, or else --allow-unauthenticated"
            )

    def check_request(self, headers: Mapping[str, str]) -> None:
        if self.keys:
            self._check_key(headers.get("authorization", ""))
            return
        # With no key, any page in the user's browser could post jobs to loopback: from its own
        # origin, or by pointing its own name at 127.0.0.1.
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        if not self.allow_unauthenticated and not _is_loopback(_PORT.sub("", host).strip("[]")):
            raise RequestError(
                "forbidden",
                "the Host header is not a loopback name; to serve under another, "
                "start the server with a key or --allow-unauthenticated",
            )
        if (
            origin is None
            or origin.partition("://")[2] == host
            or headers.get("sec-fetch-site") == "same-origin"
        ):
            return
        if origin not in self.origins and "*" not in self.origins:
            raise RequestError("forbidden", "this page's origin is not among the server's --cors-origins")

    def _check_key(self, authorization: str) -> None:
        scheme, _, offered = authorization.partition(" ")
        if scheme.lower() != "bearer":
            raise RequestError("unauthorized", "an API key is needed: send Authorization: Bearer KEY")
        # Digests are of one length, so the time taken does not tell a key's length either.
        digest = _digest(offered.strip())
        if not sum(hmac.compare_digest(digest, _digest(key)) for key in self.keys):
            raise RequestError("unauthorized", "the API key is wrong")


def _keys(settings: Settings) -> tuple[str, ...]:
    if settings.api_key_file is None:
        source, keys = "api_key", [settings.api_key] if settings.api_key else []
    elif settings.api_key is not None:
        raise SettingsError("give api_key or api_key_file, not both")
    else:
        source = settings.api_key_file
        keys = [line.strip() for line in read_text(Path(source)).splitlines() if line.strip()]
        if not keys:
            raise SettingsError(f"{source} holds no key; write one on each line")
    if not all(map(_KEY.fullmatch, keys)):
        raise SettingsError(f"{source}: a key must be printable ASCII without spaces")
    return tuple(keys)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost" or host.lower().endswith(".localhost")
