"""The agent's state machines wired to the stand-in, on a clock that the test moves."""

from nimble_worker.agent.agent_state import AgentState, Score, Wake
from nimble_worker.agent.model_state import ModelState, ServingModel
from nimble_worker.agent.timing import Timing
from nimble_worker.core.job import Job
from nimble_worker.core.result import Fingerprint
from nimble_worker.core.scorer import ModelInfo
from nimble_worker.paddler.dialect import dialect_of
from nimble_worker.paddler.incoming import read_frame, read_version
from nimble_worker.paddler.model_choice import ModelChoice
from nimble_worker.paddler.reply import Reply
from tests.rigs.stand_in import StandIn

FINGERPRINT = Fingerprint(**dict.fromkeys(Fingerprint.model_fields, "x"))


class Rig:
    def __init__(self, release, allowed=(), **timing):
        self.release = release
        self.now = 0.0
        self.timing = Timing(**timing)
        self.models = ModelState(ModelChoice("configured"), 2, self.timing, allowed)
        self.connect()

    @classmethod
    def serving(cls, release, **timing):
        rig = cls(release, **timing)
        rig.desire()
        rig.load()
        return rig

    def connect(self):
        self.balancer = StandIn(self.release)
        self.dialect = dialect_of(read_version(self.balancer.version()))
        self.agent = AgentState(self.dialect, self.models, "tester", self.timing, self.now)
        self.sent, self.working = [], []
        self.flush()

    @property
    def status(self):
        return self.balancer.status

    @property
    def max_prompt_tokens(self):
        return self.models.with_limits(Job("text", ())).max_prompt_tokens

    def deliver(self, frame):
        self.agent.receive(read_frame(frame, self.dialect), self.now)
        self.flush()

    def desire(self, model="None", **parameters):
        self.deliver(self.balancer.set_state(model, **parameters))

    def start_load(self):
        choice = self.models.due_load(self.now)
        assert choice is not None
        return choice

    def make_way(self):
        self.models.turn_taken()
        self.models.unloaded()
        self.flush()

    def load(self, choice=None):
        choice = choice or self.start_load()
        self.models.load_succeeded(ServingModel(choice, 2, [ModelInfo(choice.name, FINGERPRINT, "digest")]))
        self.flush()

    def fail_load(self, error):
        self.models.load_failed(self.start_load(), error, self.now)
        self.flush()

    def dispatch(self, request_id):
        self.deliver(self.balancer.prompt(request_id, "a job"))
        return self.working[-1]

    def cancel(self, request_id):
        self.deliver(self.balancer.stop(request_id))

    def finish(self, job, document='{"answers":{}}'):
        self.agent.finish(job, Reply(document, prompt_tokens=57), self.now)
        self.flush()

    def wait(self, seconds):
        """Wake only at the timers that the agent asks for, as its connection does."""
        until = self.now + seconds
        while not self.agent.has_left and self.agent.next_timer <= until:
            self.now = max(self.now, self.agent.next_timer)
            self.flush()
            assert self.agent.has_left or self.agent.next_timer > self.now, "a timer that would spin"
        self.now = until

    def flush(self):
        for frame in self.agent.frames(self.now):
            self.sent.append(frame)
            self.balancer.accept(frame)
        for command in self.agent.commands():
            if not isinstance(command, Wake):
                (self.working.append if isinstance(command, Score) else self.working.remove)(command.job)
