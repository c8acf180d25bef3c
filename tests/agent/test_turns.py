"""Taking turns to swap, in a simulated fleet whose statuses and readings lag."""

import random
from collections import deque
from dataclasses import dataclass, replace

import pytest

from nimble_worker.agent.timing import Timing
from nimble_worker.agent.turns import Turn

TIMING = Timing()


@dataclass(frozen=True)
class Entry:
    id: str
    slots_total: int = 2
    state_application_status: str = "Applied"
    download_filename: str | None = None
    download_current: int = 0
    download_total: int = 0


class Swapper:
    """Each `step` is one thing that takes time: a status reaching the balancer, or one entry being read."""

    def __init__(self, name, listed, jitter):
        self.name, self.listed, self.jitter = name, listed, jitter
        self.listed[name] = Entry(name)
        self.outbox = deque()
        self.is_down = self.is_done = False
        self.life = self._live()
        next(self.life)

    def step(self, now):
        if self.outbox and self.jitter.random() < 0.2:
            self.listed[self.name] = self.outbox.popleft()
        elif not self.is_done:
            self.life.send(now)

    def _live(self):
        now = yield
        for _ in range(self.jitter.choice([0, 5, 60])):
            now = yield
        turn, agents = Turn(TIMING, 1.0, now), []
        while not turn.see(agents, self.name, now):
            entry, agents = Entry(self.name, 2, "Fresh", turn.label(now)), []
            if entry != (self.outbox[-1] if self.outbox else self.listed[self.name]):
                self.outbox.append(entry)
            for name in self.jitter.sample(sorted(self.listed), len(self.listed)):
                agents.append(self.listed[name])
                now = yield
        assert not turn.is_blind
        self.is_down = True
        self.outbox.append(Entry(self.name, 0, "Fresh", "swapping: loading"))
        for _ in range(80):
            yield
        self.is_down, self.is_done = False, True
        self.outbox.append(Entry(self.name))
        yield


@pytest.mark.parametrize(("size", "at_once", "histories"), [(2, 1, 300), (3, 1, 100), (8, 2, 10)])
def test_all_swap_and_no_more_than_a_quarter_or_one_at_once(size, at_once, histories):
    most_down = 0
    for seed in range(histories):
        jitter, listed = random.Random(seed), {}
        fleet = [Swapper(f"agent-{number}", listed, jitter) for number in range(size)]
        for step in range(100_000):
            jitter.choice(fleet).step(step / 200)
            most_down = max(most_down, sum(agent.is_down for agent in fleet))
            if all(agent.is_done for agent in fleet):
                break
        else:
            pytest.fail(f"deadlock with seed {seed}")
    assert most_down == at_once


def seconds_waited(peers_at, *, jitter=0.5, is_readable=True, own_id=lambda now: "m"):
    turn = Turn(TIMING, jitter, 0)
    for now in range(2000):
        agents = [Entry("m", 2, "Fresh", turn.label(now)), *peers_at(now)]
        if turn.see(agents if is_readable else [], own_id(now), now):
            return now
    return None


LOADING = Entry("a", 0, "Fresh", "swapping: loading")
STARTING = Entry("a", 0, "Fresh")


@pytest.mark.parametrize(
    ("peers", "least"),
    [
        pytest.param([], 0, id="alone"),
        pytest.param([Entry("a")], 0, id="serving"),
        pytest.param([Entry("a", 0)], 0, id="draining"),
        pytest.param([Entry("a", 0, "AttemptedAndNotAppliable")], 0, id="failed"),
        pytest.param([STARTING, Entry("b")], 0, id="starting, beside one that serves"),
        pytest.param([Entry("z", 2, "Fresh", "waiting to swap: 3 s")], 0, id="waiting behind"),
        pytest.param([Entry("a", 2, "Fresh", "waiting to swap: 3 s")], 15, id="frozen while waiting"),
        pytest.param([Entry("z", 2, "Fresh", "swapping: next, after 3 s")], 15, id="frozen while claiming"),
        pytest.param([LOADING, Entry("b")], 600, id="stuck in its swap"),
        pytest.param([STARTING], 600, id="stuck in its start"),
    ],
)
def test_a_peer_that_never_changes_holds_a_swap_up_for_a_bounded_time(peers, least):
    assert least <= seconds_waited(lambda now: peers) <= least + 3


def test_a_peer_that_leaves_in_its_turn_frees_it():
    assert 40 <= seconds_waited(lambda now: [LOADING] if now < 40 else []) <= 43


def test_the_last_agent_that_serves_waits_out_anothers_long_download():
    def peers_at(now):
        downloading = replace(STARTING, download_filename="weights", download_current=now, download_total=900)
        return [downloading if now < 900 else Entry("a")]

    assert 900 <= seconds_waited(peers_at) <= 903


def test_no_turn_is_taken_without_a_connection():
    assert 500 <= seconds_waited(lambda now: [], own_id=lambda now: "m" if now >= 500 else None) <= 503


def test_agents_that_cannot_read_the_list_spread_out():
    assert [seconds_waited(lambda now: [], jitter=jitter, is_readable=False) for jitter in (0, 1)] == [
        12,
        120,
    ]


def test_the_list_that_first_shows_a_claim_is_not_trusted_to_show_its_rivals():
    turn = Turn(TIMING, 0.5, 0)

    def see(rival):
        return turn.see([rival, Entry("m", 2, "Fresh", turn.label(0))], "m", 0)

    assert [see(Entry("z")), see(Entry("z")), see(Entry("z", 2, "Fresh", "swapping: next"))] == [False] * 3
    assert see(Entry("z"))
