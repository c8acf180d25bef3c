"""A balancer's address, as Paddler's own flags write it."""

import re

from nimble_worker.decisions.errors import SettingsError

_ADDRESS = re.compile(r"(?:[\w-]{1,63}(?:\.[\w-]{1,63})*\.?|\[[0-9A-Fa-f:.]+\]):(\d{1,5})", re.ASCII)


def checked_address(address: object, setting: str, example: str) -> str:
    parts = _ADDRESS.fullmatch(address) if isinstance(address, str) else None
    if parts is None or not 0 < int(parts[1]) < 65536:
        raise SettingsError(f"{setting}: expected HOST:PORT, such as {example}, not {address!r}")
    return parts[0]
