"""Lets tasks sleep until shared state changes or a timer is due."""

import asyncio
import math
from contextlib import suppress


class Changes:
    """Has no memory: look at the state, then wait, with no `await` in between."""

    def __init__(self) -> None:
        self._next = asyncio.Event()

    def announce(self) -> None:
        self._next.set()
        self._next = asyncio.Event()

    async def wait(self, until: float = math.inf) -> None:
        """Return at the next change, or at `until` on the event loop's clock."""
        with suppress(TimeoutError):
            async with asyncio.timeout_at(None if until == math.inf else until):
                await self._next.wait()
