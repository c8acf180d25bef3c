"""Waits for a turn to swap, by reading the balancer's list of agents."""

import asyncio
import random
from collections.abc import Callable, Sequence
from time import monotonic

from nimble_worker.agent.timing import Timing
from nimble_worker.agent.turns import Turn
from nimble_worker.core.errors import NimbleError
from nimble_worker.core.logs import log
from nimble_worker.paddler.endpoint import Endpoint
from nimble_worker.paddler.management import AgentStatus, Management


class TurnTaker:
    """`own_id` gives None while there is no connection, or the other agents may not be back yet."""

    def __init__(self, endpoint: Endpoint, own_id: Callable[[], str | None], timing: Timing) -> None:
        self._endpoint = endpoint
        self._own_id = own_id
        self._timing = timing
        self._problem = "this agent is not listed there"

    async def wait(self, show: Callable[[str], None], is_wanted: Callable[[], bool]) -> bool:
        """True when the turn has come, False once it is no longer wanted."""
        turn = Turn(self._timing, random.random(), monotonic())
        while is_wanted():
            show(turn.label(monotonic()))
            await asyncio.sleep(self._timing.turn_poll)
            agents = await self._agents()
            if turn.see(agents, self._own_id(), monotonic()) and is_wanted():
                if turn.is_blind:
                    log.warning("swapping at a random time, without /api/v1/agents", reason=self._problem)
                return True
        return False

    async def _agents(self) -> Sequence[AgentStatus]:
        try:
            # Reading certificates takes long enough to delay a job.
            async with await asyncio.to_thread(Management, self._endpoint) as management:
                return await management.agents()
        except NimbleError as error:
            self._problem = str(error)
            return []
