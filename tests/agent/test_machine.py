"""Any history of requests, states, loads, faults and connections, in any dialect."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from nimble_worker.core.errors import DownloadError, ModelError
from nimble_worker.paddler.reply import Reply
from tests.rigs.agent_state import Rig
from tests.rigs.stand_in import RELEASES

DEADLINE, GRACE = 6, 4
MODELS = ["None", *({"LocalToAgent": path} for path in ("/ok/a", "/ok/b", "/barred", "/ok/chat.gguf"))]
IDS = st.sampled_from("abcd")


def connected(condition=lambda machine: True):
    return precondition(lambda machine: not machine.rig.agent.has_left and condition(machine))


class AgentMachine(RuleBasedStateMachine):
    """The stand-in itself fails on a frame that Paddler would drop, or that follows a terminal one."""

    @initialize(release=st.sampled_from(RELEASES), is_warm=st.booleans())
    def start(self, release, is_warm):
        self.rig = Rig(release, allowed=["/ok/*"], job_deadline=DEADLINE)
        self.rig.desire()
        self.jobs, self.loading, self.drained_at = [], None, None
        # What this test knows to be in memory and sound.
        self.in_memory = None
        if is_warm:
            self.start_load()
            self.end_load(None)

    @connected()
    @rule(request_id=IDS)
    def dispatch(self, request_id):
        rig = self.rig
        if request_id not in rig.balancer.open:
            rig.deliver(rig.balancer.prompt(request_id, "a job"))
            self.jobs += [job for job in rig.working if job not in self.jobs]

    @connected(lambda machine: machine.jobs)
    @rule(data=st.data(), declines=st.booleans())
    def answer_any_job_open_or_not(self, data, declines):
        rig, number = self.rig, data.draw(st.integers(0, len(self.jobs) - 1))
        job = self.jobs[number]
        is_open, replies = job in rig.working, dict(rig.balancer.replies)
        if job.declined:
            return
        if declines:
            rig.agent.decline(job, Reply(str(number)), rig.now)
            rig.flush()
            return
        rig.finish(job, str(number))
        assert rig.balancer.replies == replies | ({job.request_id: number} if is_open else {})

    @connected()
    @rule(request_id=IDS, times=st.integers(1, 2))
    def cancel(self, request_id, times):
        others = self.rig.balancer.open.keys() - {request_id}
        for _ in range(times):
            self.rig.cancel(request_id)
        assert self.rig.balancer.open.keys() == others

    @connected()
    @rule(body=st.sampled_from(["GetModelMetadata", {"GenerateEmbeddingBatch": {}}, {"Transcribe": {}}]))
    def ask_for_something_else(self, body):
        self.rig.deliver(self.rig.balancer.request("other", body))
        assert "other" not in self.rig.balancer.open

    @connected()
    @rule(model=st.sampled_from(MODELS), is_readable=st.booleans())
    def desire(self, model, is_readable):
        self.rig.desire(model, image_resize_to_fit=int(is_readable))

    @connected(lambda machine: not machine.loading and machine.rig.models.due_load(machine.rig.now))
    @rule()
    def start_load(self):
        self.loading = self.rig.start_load()
        assert self.loading.name in ("configured", "/ok/a", "/ok/b")

    @connected(lambda machine: machine.loading and machine.in_memory)
    @rule()
    def make_way(self):
        self.rig.make_way()
        self.in_memory = None

    @connected(lambda machine: machine.loading)
    @rule(error=st.sampled_from([None, None, ModelError("bad"), DownloadError("reset")]))
    def end_load(self, error):
        rig, choice, self.loading = self.rig, self.loading, None
        if error:
            rig.models.load_failed(choice, error, rig.now)
            rig.flush()
            return
        if rig.models.wants(choice):
            self.in_memory = choice.name
        rig.load(choice)

    @connected(lambda machine: machine.in_memory)
    @rule()
    def break_down(self):
        self.rig.models.broke_down("hung", self.rig.now)
        self.rig.flush()
        self.in_memory = None
        assert self.rig.status["issues"]
        assert not self.rig.balancer.open

    @connected(lambda machine: machine.drained_at is None)
    @rule(release=st.sampled_from(RELEASES))
    def meet_a_balancer_that_forgot(self, release):
        models = self.rig.models
        before = models.status(), models.due_load(self.rig.now)
        self.rig.release = release
        self.rig.connect()
        self.rig.desire()
        assert (models.status(), models.due_load(self.rig.now)) == before

    @connected(lambda machine: machine.jobs and machine.drained_at is None)
    @rule()
    def drain(self):
        self.drained_at = self.rig.now
        self.rig.models.leave()
        self.rig.agent.drain(self.rig.now + GRACE)
        self.rig.flush()

    @rule(seconds=st.sampled_from([0.05, 0.7, 2.5]))
    def wait(self, seconds):
        self.rig.wait(seconds)

    @invariant()
    def the_balancers_count_is_the_work_in_hand(self):
        rig = self.rig
        assert rig.status["slots_processing"] == len(rig.balancer.open) == len(rig.working)

    @invariant()
    def slots_are_offered_whenever_a_sound_model_is_in_memory_and_never_else(self):
        offers = self.in_memory and self.drained_at is None
        assert self.rig.status["slots_total"] == (2 if offers else 0)
        assert self.rig.status["model_path"] == self.in_memory

    @invariant()
    def a_drain_ends_in_time_and_leaves_no_job(self):
        if self.drained_at is not None and self.rig.now > self.drained_at + GRACE + 1.01:
            assert self.rig.balancer.deregistered
        if self.rig.balancer.deregistered:
            assert self.drained_at is not None
            assert not self.rig.balancer.open

    def teardown(self):
        if hasattr(self, "rig"):
            self.rig.wait(DEADLINE + 0.1)
            assert (self.rig.balancer.open, self.rig.status["slots_processing"]) == ({}, 0)


TestAgentMachine = AgentMachine.TestCase
TestAgentMachine.settings = settings(
    max_examples=100, stateful_step_count=40, derandomize=True, deadline=None, database=None
)
