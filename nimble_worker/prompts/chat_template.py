"""The frame that a chat template puts around a message. The template never sees a user's text."""

import json
import re
import subprocess
import sys
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

from nimble_worker.core.errors import ModelError
from nimble_worker.prompts.chat import SYSTEM_PROMPT, Frame

MAX_TEMPLATE_CHARACTERS = 2**18

_SANDBOX = Path(__file__).with_name("template_sandbox.py")
# The sandbox limits its own CPU time where it can. This only has to outlast a start on a busy machine.
_LONGEST_WAIT_SECONDS = 30
_MESSAGE = "Stand-in for the message 7f3a9c"
_OPEN_REASONING = re.compile(r"<((?:\w+:)?(?:think|thinking|thought|reasoning))>\s*\Z")


def render_frame(
    source: str, tokens: Mapping[str, str], origin: str, image_token: str | None = None
) -> Frame:
    """`tokens` are the variables such as `bos_token`; `origin` names the template's file in errors."""
    if len(source) > MAX_TEMPLATE_CHARACTERS:
        raise _unusable(origin, f"it has {len(source)} characters; the limit is {MAX_TEMPLATE_CHARACTERS}")

    def context(count: int) -> dict[str, object]:
        parts = [*[{"type": "image"}] * count, {"type": "text", "text": _MESSAGE}]
        messages = [
            # Some templates take parts in every message but the system's.
            {"role": "system", "content": SYSTEM_PROMPT},
            {"role": "user", "content": parts if image_token else _MESSAGE},
        ]
        options = {"tools": None, "add_generation_prompt": True, "enable_thinking": False}
        return {**tokens, **options, "messages": messages}

    contexts = [context(0), context(2)] if image_token else [context(0)]
    plain, *pictured = _rendered(json.dumps({"source": source, "contexts": contexts}), origin)
    if plain.count(_MESSAGE) != 1:
        raise _unusable(origin, "it does not write a user's message once, as it stands")
    opening, closing = plain.split(_MESSAGE)
    if image_token and pictured != [opening + 2 * image_token + _MESSAGE + closing]:
        raise _unusable(origin, f"it does not write {image_token}, and only that, for each image")
    # The next token would be the reasoning's first, and not the answer.
    return Frame(opening, _OPEN_REASONING.sub(r"<\1>\n\n</\1>\n\n", closing))


@lru_cache(maxsize=8)
def _rendered(request: str, origin: str) -> tuple[str, ...]:
    try:
        done = subprocess.run(
            [sys.executable, "-P", str(_SANDBOX)],
            input=request.encode(),
            capture_output=True,
            timeout=_LONGEST_WAIT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise _unusable(origin, f"it did not finish in {_LONGEST_WAIT_SECONDS} s") from None
    except OSError as error:
        raise ModelError(f"{origin}: cannot start Python to render the chat template: {error}") from error
    if done.returncode < 0:
        raise _unusable(origin, "it ran out of time or memory")
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ModelError(f"{origin}: the sandbox for the chat template failed: {cause}")
    reply = json.loads(done.stdout)
    if "error" in reply:
        raise _unusable(origin, reply["error"])
    return tuple(reply["texts"])


def _unusable(origin: str, reason: str) -> ModelError:
    return ModelError(f"{origin}: the chat template cannot be used: {reason}")
