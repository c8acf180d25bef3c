"""What goes back for a prompt: one JSON document, a result or an error."""

import json
from dataclasses import dataclass

from nimble_worker.core.errors import NimbleError, drop_frames


@dataclass(frozen=True)
class Reply:
    document: str
    prompt_tokens: int = 0
    # "ok", or the error's code.
    outcome: str = "ok"

    @classmethod
    def of_error(cls, error: NimbleError, worker: str | None = None) -> "Reply":
        """`worker` is the name by which the job's next sending can avoid this one."""
        drop_frames(error)
        document = error.to_document()
        if worker:
            document["error"]["worker"] = worker
        # Paddler's own error variants are lost, or turned into a 500, on some routes and
        # releases. A document in the token stream reaches every client intact.
        return cls(json.dumps(document, separators=(",", ":")), outcome=error.code)
