"""What `fleet status`, `verify` and `apply` conclude from what a balancer tells them."""

import asyncio

import httpx
import pytest

from nimble_worker.agent.timing import Timing
from nimble_worker.agent.turns import Turn
from nimble_worker.cli.fleet_apply import _ProgressPrinter
from nimble_worker.fleet.operations import rollout
from nimble_worker.fleet.operations.agreement import compare
from nimble_worker.fleet.operations.outcome import check_able, outcome_lines
from nimble_worker.fleet.operations.rollout import Rollout, RolloutError, WorkerProgress, await_agents
from nimble_worker.fleet.operations.survey import fleet_status, survey
from nimble_worker.paddler import management
from nimble_worker.paddler.management import ManagementError
from tests.fleet.operated import Routes, agent, workers_of

STOCK = {"general.architecture": "llama"}
FAILED = {
    "state_application_status": "AttemptedAndNotAppliable",
    "issues": [
        {"ModelCannotBeLoaded": {"model_path": "b"}},
        {"SlotCannotStart": {"error": "it is too large", "slot_index": 0}},
    ],
}


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(management, "_METADATA_DELAYS", (0, 0.001))
    monkeypatch.setattr(rollout, "_POLL_SECONDS", 0)


def test_each_agent_is_given_its_state_and_trouble_is_warned_of():
    routes = Routes(
        agent("a", slots_processing=1),
        agent("b", slots_total=0),
        agent("c", None, slots_total=0, state_application_status="Fresh"),
        agent(
            "d", state_application_status="Fresh", download_filename="w", download_current=1, download_total=4
        ),
        agent("e", "old", **FAILED),
        agent("f", metadata=STOCK),
        agent("g", metadata={}, slots_total=0),
        agent("h", metadata=504),
    )

    status = asyncio.run(fleet_status(routes))

    assert [worker.state for worker in status.agents] == [
        *("serving", "draining", "loading", "swapping", "serving, swap failed"),
        *("stock", "probably stock", "silent"),
    ]
    assert status.agents[3].progress == "w 25%"
    assert status.agents[4].issues == ["ModelCannotBeLoaded: b", "it is too large"]
    assert (status.slots_processing, status.slots_total, status.queued) == (1, 10, 7)
    assert status.desired_model == "google/flan-t5-base"
    stock, silent, mixed = status.warnings
    assert ("(f, g)" in stock, "(h)" in silent, "2 fingerprints" in mixed) == (True, True, True)


def test_agents_that_share_a_name_or_have_none_are_told_apart():
    workers = workers_of(agent("w", id="first"), agent("w", id="second"), agent(None, id="0123456789"))
    assert [worker.label for worker in workers] == ["01234567", "w (first)", "w (second)"]


def test_an_agent_that_is_not_found_is_left_out_only_if_it_has_left():
    class Leaving(Routes):
        def reply(self, request):
            response = super().reply(request)
            if request.url.path.endswith("id-left/model_metadata"):
                self.entries = self.entries[:1]
            return response

    workers = asyncio.run(survey(Leaving(agent("hidden", metadata=404), agent("left", metadata=404))))
    assert [(worker.label, worker.state) for worker in workers] == [("hidden", "silent")]


def test_one_reply_that_paddler_misses_does_not_make_an_agent_silent():
    class Forgetful(Routes):
        missed = False

        def reply(self, request):
            if request.url.path.endswith("metadata") and not self.missed:
                self.missed = True
                return httpx.Response(504)
            return super().reply(request)

    assert [worker.state for worker in asyncio.run(survey(Forgetful(agent("a"))))] == ["serving"]


@pytest.mark.parametrize(
    ("response", "repair"),
    [
        (httpx.Response(200, text="<html>"), "--management-addr"),
        (httpx.Response(302, headers={"Location": "/elsewhere"}), "--management-addr"),
        (httpx.Response(401), "--bearer-token-file"),
    ],
)
def test_something_other_than_paddler_gives_an_error_with_its_repair(response, repair):
    class Other(Routes):
        def reply(self, request):
            return response

    with pytest.raises(ManagementError, match=repair):
        asyncio.run(Other().agents())


def test_a_proxy_that_passes_no_changes_is_named_as_the_cause():
    class ReadOnly(Routes):
        def reply(self, request):
            return httpx.Response(403)

    with pytest.raises(ManagementError, match="passes no changes"):
        asyncio.run(ReadOnly().store({}))


def test_the_odd_one_out_is_named_with_what_differs():
    odd = agent("a", canary="2", fingerprint={"device": "cuda"})
    agreement = compare(workers_of(odd, agent("b"), agent("c")))

    assert not agreement.agreed
    assert agreement.summary == "The workers disagree. Odd one out: a."
    groups = [(group.workers, group.is_odd, group.differs_in) for group in agreement.groups]
    assert groups == [(["b", "c"], False, []), (["a"], True, ["device"])]


def test_a_tie_blames_nobody_and_fails():
    agreement = compare(workers_of(agent("a"), agent("b", canary="2")))
    assert (agreement.agreed, [group.is_odd for group in agreement.groups]) == (False, [False, False])


def test_the_same_answer_under_another_fingerprint_agrees_but_is_shown():
    agreement = compare(workers_of(agent("a"), agent("b"), agent("c", fingerprint={"device": "cuda"})))
    assert (agreement.agreed, agreement.groups[1].differs_in) == (True, ["device"])


@pytest.mark.parametrize(
    "other",
    [
        agent("x", metadata=504),
        agent("x", metadata=STOCK),
        agent("x", None, slots_total=0, **FAILED),
    ],
)
def test_an_agent_that_cannot_be_asked_fails_the_verification(other):
    agreement = compare(workers_of(agent("a"), other))
    assert (agreement.agreed, list(agreement.unverified)) == (False, ["x"])


def test_an_empty_fleet_does_not_agree():
    assert not compare([]).agreed


def states(tracked, now, *agents):
    return {each.label: each.state for each in tracked.progress(workers_of(*agents), now)}


def test_only_a_worker_that_serves_the_new_model_is_ready():
    agents = (
        agent("done", "b"),
        agent("stale"),
        agent("failed", **FAILED),
        agent("retrying", **FAILED | {"state_application_status": "AttemptedAndRetrying"}),
        agent("frozen", "b", metadata=504),
        agent("stock", metadata=STOCK),
    )
    assert states(Rollout("b", []), 0, *agents) == {
        "done": "ready",
        "failed": "failed",
        **dict.fromkeys(("stale", "retrying", "frozen"), "waiting"),
    }


def test_a_worker_that_vanishes_fails_the_rollout_unless_it_is_replaced_or_was_draining():
    tracked = Rollout("b", workers_of(agent("a"), agent("dies"), agent("drains", slots_total=0)))

    assert states(tracked, 100, agent("a", "b")) == {"a": "ready", "dies": "waiting"}
    assert states(tracked, 131, agent("a", "b")) == {"a": "ready", "dies": "failed"}
    assert states(tracked, 132, agent("a", "b"), agent("new", "b")) == {"a": "ready", "new": "ready"}


def wait_for(routes, seconds=30):
    routes.state["model"] = {"LocalToAgent": "b"}
    state = {"model": {"LocalToAgent": "b"}}
    return len(asyncio.run(await_agents(routes, state, [], seconds, lambda _: None, {"model": "None"})))


def test_a_failure_from_before_the_state_arrived_is_not_held_against_it():
    class Late(Routes):
        def reply(self, request):
            if request.url.path.endswith("metadata"):
                self.entries = [agent("a", "b")]
            return super().reply(request)

    assert wait_for(Late(agent("a", **FAILED))) == 1


def test_applied_counts_for_nothing_until_the_balancer_has_sent_the_state():
    routes = Routes(agent("a", "b"))
    routes.sent = {"model": {"LocalToAgent": "b"}, "inference_parameters": {"context_size": 1}}
    with pytest.raises(RolloutError, match="Not ready: balancer"):
        wait_for(routes, seconds=0.2)


def test_an_empty_fleet_is_waited_for():
    with pytest.raises(RolloutError, match=r"after 0\.2 seconds"):
        wait_for(Routes(), seconds=0.2)


def test_a_balancer_that_forgets_the_state_ends_the_wait():
    class Restarted(Routes):
        def reply(self, request):
            self.state["model"] = "None"
            return super().reply(request)

    with pytest.raises(RolloutError, match="it restarted"):
        wait_for(Restarted(agent("a", "b")))


def test_a_long_wait_is_told_once_and_a_download_by_tenths(capsys):
    printer, turn = _ProgressPrinter(), Turn(Timing(), 0, 0)
    for detail in [*(f"weights {percent}%" for percent in range(30)), *map(turn.label, range(600))]:
        printer.show([WorkerProgress("a", "waiting", detail)])
    told = [line.removeprefix("a: waiting: ") for line in capsys.readouterr().out.splitlines()]
    assert told == ["weights 0%", "weights 10%", "weights 20%", "waiting to swap: 0 s"]


def test_tasks_are_not_rolled_out_while_a_worker_of_the_first_release_serves():
    current = agent("current")
    current["metadata"]["configured"] = "a"
    workers = workers_of(current, agent("earlier"))
    with pytest.raises(RolloutError, match=r"cannot load a task \(earlier\)"):
        check_able(workers, workers[0].tasks)
    check_able(workers[:1], workers[0].tasks)
    check_able(workers, {})


def test_a_change_is_reported_though_some_workers_had_the_model_already():
    before, after = (workers_of(agent("x", "a"), agent("y", model)) for model in "ba")
    heading, change = outcome_lines(before, after)
    assert (heading, change.endswith("model")) == ("The workers report:", True)
    assert [*outcome_lines(before, before)] == ["The workers report no change to any task."]
