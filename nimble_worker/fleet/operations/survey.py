"""A fleet at one moment: what the balancer believes of each agent, and what each says itself."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from nimble_worker.paddler.desired_state import ModelReference
from nimble_worker.paddler.management import AgentStatus, Management
from nimble_worker.paddler.metadata import ServedTask, fingerprint_in, tasks_in, warnings_in
from nimble_worker.paddler.model_choice import ModelChoice, Refusal, choose

# Paddler's own agent has no metadata until it has a model, and then only that model's.
Kind = Literal["nimble-worker", "stock", "probably stock", "silent"]

# By the state of application: what a worker is called without slots, and with them.
_STATES = {
    "Applied": ("draining", "serving"),
    "Fresh": ("loading", "swapping"),
    "AttemptedAndRetrying": ("retrying", "serving, retrying"),
}
_FAILED_STATES = ("failed", "serving, swap failed")
_NOT_GGUF = "a .gguf file is for chat agents, which need a balancer of their own; workers read safetensors"


@dataclass(frozen=True)
class Worker:
    """`label` is its name, with the start of its id if the name alone would be ambiguous.

    `configured` is its own --model, which a worker of the first release does not tell.
    """

    label: str
    id: str
    name: str | None
    kind: Kind
    state: str
    state_application_status: str
    model: str | None
    slots_processing: int
    slots_total: int
    progress: str | None
    issues: list[str]
    fingerprint: dict[str, str]
    canary: str | None
    tasks: dict[str, ServedTask]
    configured: str | None
    warnings: list[str]

    @property
    def is_stock(self) -> bool:
        return self.kind in ("stock", "probably stock")

    def has_model_of(self, state: Mapping[str, Any]) -> bool:
        wanted = wanted_model(state)
        return self.model == (str(wanted) if wanted else self.configured or self.model)


@dataclass(frozen=True)
class TaskStatus:
    """A task, with the workers that serve it under one fingerprint."""

    name: str
    fingerprint: str
    default: bool
    workers: list[str]


@dataclass(frozen=True)
class FleetStatus:
    balancer: str
    release: str
    desired_model: str | None
    slots_processing: int
    slots_total: int
    queued: int
    agents: list[Worker]
    warnings: list[str]
    tasks: list[TaskStatus]


async def fleet_status(management: Management) -> FleetStatus:
    workers = await survey(management)
    desired = await management.desired_state()
    wanted = wanted_model(desired)
    return FleetStatus(
        balancer=str(management.endpoint),
        release=await management.release(),
        desired_model=wanted.model_path if isinstance(wanted, Refusal) else str(wanted) if wanted else None,
        slots_processing=sum(worker.slots_processing for worker in workers),
        slots_total=sum(worker.slots_total for worker in workers),
        queued=await management.queue_length(),
        agents=workers,
        warnings=[*state_faults(desired), *_warnings(workers), *_forgotten(workers, desired)],
        tasks=_task_statuses(workers),
    )


async def survey(management: Management) -> list[Worker]:
    """In order of name, less those that left while they were being asked."""
    agents = sorted(await management.agents(), key=lambda agent: (agent.name or "", agent.id))
    replies = await asyncio.gather(*(management.metadata(agent.id) for agent in agents))
    # A proxy that lacks the route answers as Paddler does for an agent that has left.
    staying = {agent.id for agent in (await management.agents() if "gone" in replies else agents)}
    names = Counter(agent.name for agent in agents)
    return [
        _worker(agent, None if isinstance(reply, str) else reply, is_ambiguous=names[agent.name] > 1)
        for agent, reply in zip(agents, replies, strict=True)
        if agent.id in staying
    ]


def wanted_model(state: Mapping[str, Any]) -> ModelChoice | Refusal | None:
    try:
        return choose(TypeAdapter(ModelReference).validate_python(state.get("model")))
    except ValidationError:
        return Refusal("unknown", "This kind of model is not one that nimble-worker knows.")


def state_faults(state: Mapping[str, Any]) -> list[str]:
    """What Paddler would accept in a desired state, and no worker could serve."""
    faults = []
    if isinstance(wanted := wanted_model(state), Refusal):
        is_gguf = wanted.model_path.lower().endswith(".gguf")
        faults.append(f"model: {_NOT_GGUF if is_gguf else wanted.reason}")
    match state:
        case {"inference_parameters": {"enable_embeddings": True}}:
            faults.append(
                "inference_parameters.enable_embeddings: set it to false, "
                "as Paddler from 4.0.1 on refuses every job while it is true"
            )
    return faults


def _warnings(workers: Sequence[Worker]) -> list[str]:
    warnings = []
    if not any(worker.slots_total for worker in workers):
        warnings.append("no agent offers a slot, so no job can be answered")
    if stock := stock_labels(workers):
        warnings.append(
            f"stock agents share this balancer ({stock}). Paddler sends any job to any agent, "
            "and they cannot answer ours: move them to a balancer of their own"
        )
    if silent := labels(worker for worker in workers if worker.kind == "silent"):
        warnings.append(
            f"agents do not answer ({silent}), yet Paddler still routes by their slots: restart them"
        )
    fingerprints = {worker.fingerprint.get("id") for worker in workers if worker.slots_total} - {None}
    if len(fingerprints) > 1:
        warnings.append(
            f"workers serve with {len(fingerprints)} fingerprints; `fleet verify` shows how they differ"
        )
    return [*warnings, *worker_warnings(workers)]


def _forgotten(workers: Sequence[Worker], state: Mapping[str, Any]) -> Iterator[str]:
    def unnamed(worker: Worker) -> list[str]:
        fact = f"the state names no model, so a restart would replace {worker.model} with {worker.configured}"
        return [fact] * (worker.state == "serving" and not worker.has_model_of(state))

    return by_workers(workers if state.get("model") == "None" else (), unnamed)


def _task_statuses(workers: Sequence[Worker]) -> list[TaskStatus]:
    holders = defaultdict(list)
    for worker in serving(workers):
        for name, task in worker.tasks.items():
            if task.is_task:
                holders[name, task.fingerprint.get("id", ""), task.default].append(worker.label)
    return [TaskStatus(*key, alike) for key, alike in sorted(holders.items())]


def worker_warnings(workers: Sequence[Worker]) -> Iterator[str]:
    return by_workers(workers, lambda worker: worker.warnings)


def serving(workers: Iterable[Worker]) -> list[Worker]:
    """Those that have a model, and are staying."""
    return [worker for worker in workers if worker.tasks and worker.state != "draining"]


def task_sets(workers: Sequence[Worker]) -> list[dict[str, ServedTask]]:
    """Each set of tasks that is served, the commonest first."""
    served = {repr(worker.tasks): worker.tasks for worker in serving(workers)}
    return [served[key] for key, _ in Counter(repr(each.tasks) for each in serving(workers)).most_common()]


def by_workers(workers: Sequence[Worker], facts: Callable[[Worker], Iterable[str]]) -> Iterator[str]:
    """Each fact once, with the workers that it holds for."""
    holders = defaultdict(list)
    for worker in workers:
        for fact in facts(worker):
            holders[fact].append(worker)
    return (f"{fact} ({labels(alike)})" for fact, alike in holders.items())


def labels(workers: Iterable[Worker]) -> str:
    return ", ".join(worker.label for worker in workers)


def stock_labels(workers: Iterable[Worker]) -> str:
    return labels(worker for worker in workers if worker.is_stock)


def _worker(agent: AgentStatus, metadata: Mapping[str, str] | None, *, is_ambiguous: bool) -> Worker:
    kind: Kind = "silent" if metadata is None else "stock" if metadata else "probably stock"
    own: Mapping[str, str] = {}
    if metadata and metadata.get("agent") == "nimble-worker":
        kind, own = "nimble-worker", metadata
    idle, serving = _STATES.get(agent.state_application_status, _FAILED_STATES)
    try:
        tasks, warnings = tasks_in(own), warnings_in(own)
    except ValueError:
        tasks, warnings = {}, ["this release cannot read what a worker says of its tasks"]
    label = agent.name or agent.id[:8]
    return Worker(
        label=f"{label} ({agent.id[:8]})" if agent.name and is_ambiguous else label,
        id=agent.id,
        name=agent.name,
        kind=kind,
        state=(serving if agent.slots_total > 0 else idle) if own else kind,
        state_application_status=agent.state_application_status,
        model=agent.model_path,
        slots_processing=agent.slots_processing,
        slots_total=agent.slots_total,
        progress=_progress(agent),
        issues=sorted(_issue(kind, payload) for issue in agent.issues for kind, payload in issue.items()),
        fingerprint=fingerprint_in(own),
        canary=own.get("canary.answer"),
        tasks=tasks,
        configured=own.get("configured"),
        warnings=warnings,
    )


def _progress(agent: AgentStatus) -> str | None:
    if agent.download_filename and agent.download_total > 0:
        return f"{agent.download_filename} {100 * agent.download_current // agent.download_total}%"
    return agent.download_filename


def _issue(kind: str, payload: object) -> str:
    match payload:
        case {"error": str(text)} | {"model_path": str(text) | {"model_path": str(text)}}:
            # A worker's reasons travel in this kind, whose name would only mislead.
            return text if kind == "SlotCannotStart" else f"{kind}: {text}"
    return kind
