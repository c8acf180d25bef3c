"""Could a worker on this machine join the balancer, and be of use there?"""

from nimble_worker.doctor.findings import Finding, fault, ok, warning
from nimble_worker.fleet.operations.survey import labels, state_faults, stock_labels, survey, wanted_model
from nimble_worker.paddler.dialect import ProtocolError, dialect_of
from nimble_worker.paddler.endpoint import Endpoint
from nimble_worker.paddler.management import Management, ManagementError
from nimble_worker.paddler.model_choice import ModelChoice


async def check_balancer(endpoint: Endpoint) -> tuple[list[Finding], ModelChoice | None]:
    """With the model that it would have this worker load, if it names one."""
    async with Management(endpoint) as management:
        try:
            release = await management.release()
            dialect_of(release)
        except ManagementError as error:
            return [fault("balancer", error.problem, error.repair)], None
        except ProtocolError as error:
            return [fault("balancer", str(error), "run one of those releases")], None
        findings = [ok("balancer", f"Paddler {release} at {endpoint}")]
        try:
            state, workers = await management.desired_state(), await survey(management)
        except ManagementError as error:
            # A worker's own credentials may well open the agents' socket and nothing else.
            detail = f"a worker can join, but the fleet cannot be read from here: {error.problem}"
            return [*findings, warning("fleet", detail, error.repair)], None
    for problem in state_faults(state):
        detail = f"no worker could serve the desired state. {problem}"
        findings.append(fault("fleet", detail, "store another with `nimble-worker fleet apply`"))
    if stock := stock_labels(workers):
        detail = f"stock agents share this balancer ({stock}), and would be sent jobs that they cannot answer"
        findings.append(fault("fleet", detail, "give classification a balancer of its own"))
    if with_issues := labels(worker for worker in workers if worker.issues and not worker.is_stock):
        # No weights are read here, so only the workers know of a model that is damaged or unsound.
        detail = f"workers report issues ({with_issues}), which this one might meet too"
        findings.append(warning("fleet", detail, "read them with `nimble-worker fleet status`"))
    wanted = wanted_model(state)
    return findings, wanted if isinstance(wanted, ModelChoice) else None
