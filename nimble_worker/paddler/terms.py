"""What the fleet client and a worker tell each other about one sending of a job.

The terms are the first key of the job's JSON, which an older worker ignores. Only a sending that
has them gets notices: tokens of white space before the reply.
"""

import re
from contextlib import suppress

from pydantic import BaseModel, ConfigDict, ValidationError

from nimble_worker.core.errors import NimbleError
from nimble_worker.paddler.incoming import Prompt, RawPrompt

# The job waits on the worker, and will not run before `STARTED` has been sent.
WAITING, STARTED = "\t", " "

_OPENING = re.compile(r'\{"sending":(\{[^{}]{0,400}\}),')


class Terms(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True)

    # Run it while no other job runs, so that it alone can be blamed.
    alone: bool = False
    # The workers on which it has failed, as their errors named them.
    avoid: tuple[str, ...] = ()

    @property
    def opening(self) -> str:
        """It takes the place of the job's first brace."""
        return f'{{"sending":{self.model_dump_json(exclude_defaults=True)},'


USUAL_TERMS = Terms()


class AvoidedError(NimbleError):
    """Only a client that asked for it gets this, and then tries another worker."""

    code = "worker_avoided"
    retryable = True


def split_terms(prompt: Prompt) -> tuple[Terms | None, Prompt]:
    """Its terms, if it has any, and the prompt without them."""
    if isinstance(prompt, RawPrompt) and (found := _OPENING.match(prompt.raw_prompt)):
        with suppress(ValidationError):
            terms = Terms.model_validate_json(found[1])
            return terms, RawPrompt(
                raw_prompt=prompt.raw_prompt.replace(found[0], "{", 1), grammar=prompt.grammar
            )
    return None, prompt
