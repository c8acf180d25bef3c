"""How far a fleet's workers agree, for people or as JSON."""

import json
from collections.abc import Iterator
from dataclasses import asdict

from nimble_worker.cli.fleet_text import safe
from nimble_worker.fleet.operations.agreement import Agreement, compare
from nimble_worker.fleet.operations.survey import survey
from nimble_worker.paddler.endpoint import Endpoint
from nimble_worker.paddler.management import Management


async def print_agreement(endpoint: Endpoint, as_json: bool) -> bool:
    async with Management(endpoint) as management:
        agreement = compare(await survey(management))
    print(json.dumps(asdict(agreement), indent=2) if as_json else "\n".join(map(safe, _lines(agreement))))
    return agreement.agreed


def _lines(agreement: Agreement) -> Iterator[str]:
    for group in agreement.groups:
        usual = agreement.groups[0]
        yield f"answer {group.canary}, fingerprint {group.fingerprint.get('id')}: {', '.join(group.workers)}"
        for field in group.differs_in:
            own, other = group.fingerprint.get(field), usual.fingerprint.get(field)
            yield f"  {field}: {own}, where {usual.workers[0]} has {other}"
        if group.differs_in and group.canary == usual.canary:
            yield "  the canary's answer is the same, but that of another job may not be"
        elif not group.differs_in and group is not usual:
            yield f"  the fingerprint is that of {usual.workers[0]}: suspect the hardware or the driver"
    for label, why in agreement.unverified.items():
        yield f"not verified: {label} {why}"
    yield agreement.summary
