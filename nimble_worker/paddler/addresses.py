"""A balancer's address, as Paddler's own flags write it."""

import ipaddress
import re

from nimble_worker.core.errors import SettingsError

_ADDRESS = re.compile(r"(?:[\w-]{1,63}(?:\.[\w-]{1,63})*\.?|\[([0-9A-Fa-f:.]+)\]):(\d{1,5})", re.ASCII)


def checked_address(address: object, setting: str, example: str) -> str:
    parts = _ADDRESS.fullmatch(address) if isinstance(address, str) else None
    if parts is None or not 0 < int(parts[2]) < 65536 or (parts[1] and not _is_ipv6(parts[1])):
        raise SettingsError(f"{setting}: expected HOST:PORT, such as {example}, not {address!r}")
    return parts[0]


def _is_ipv6(text: str) -> bool:
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return True
