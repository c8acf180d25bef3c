"""The known-answer job, by which a worker checks itself and `fleet verify` compares workers."""

import hashlib
import json

from nimble_worker.core.job import job_from
from nimble_worker.core.result import Result

# Two questions, so that the run forks as real ones do. A change here changes every digest.
CANARY = job_from(
    {
        "state": "I was charged twice for one order.",
        "questions": {
            "billing": {"type": "noul", "instructions": "Is this about billing?"},
            "mood": {"type": "choice", "instructions": "What is the mood?", "criteria": ["upset", "glad"]},
        },
        "logits": True,
    }
)


def digest_of(result: Result) -> str:
    """A float's shortest text is unique to its bits."""
    answers = {key: answer.logits or answer.model_dump() for key, answer in result.answers.items()}
    return hashlib.sha256(json.dumps(answers).encode()).hexdigest()[:16]
