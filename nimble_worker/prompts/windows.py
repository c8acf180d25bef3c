"""A job's text as an encoder reads it: whole, in windows that the text alone decides."""

from itertools import pairwise

from pydantic import BaseModel, PositiveInt

from nimble_worker.core.errors import ModelError
from nimble_worker.core.job import Job
from nimble_worker.prompts.budget import Budget
from nimble_worker.prompts.labels import prose, unknown_text
from nimble_worker.prompts.plan import Plan, Tokenizer, Tokens, Tree, refuse_images
from nimble_worker.prompts.truncation import Cutter

# Of a whole job, with each window's control tokens.
MAX_TEXT_TOKENS = 16_384

_UNKNOWN_TOKENS_TO_WARN = 0.25


class TextFormat(BaseModel):
    """`window` counts control tokens too. `prompt` goes before the text in every window."""

    window: PositiveInt
    lowercase: bool = False
    prompt: str = ""


class TextReader:
    version = "windows-1"
    max_prompt_tokens = MAX_TEXT_TOKENS
    example = Job("I was charged twice for one order.", (), logits=True)

    def __init__(self, tokenizer: Tokenizer, text_format: TextFormat) -> None:
        self._tokenizer, self._format = tokenizer, text_format
        self._start, self._end = tokenizer.frame(pair=False)
        self._prompt_tokens = len(tokenizer.encode(self._cased(text_format.prompt.rstrip())))
        self._room = text_format.window - len(self._start + self._end) - self._prompt_tokens
        if self._room < 1:
            raise ModelError(f"a window of {text_format.window} tokens leaves this model no room for a text")

    def text(self, job: Job) -> str:
        return self._cased(self._format.prompt + prose(job.state))

    def plan(self, job: Job, max_prompt_tokens: int | None = None) -> Plan:
        refuse_images(job)
        budget = Budget(self._tokenizer, job, self.max_prompt_tokens, max_prompt_tokens)
        state, prompt = prose(job.state), self._format.prompt
        if cutter := job.truncation and Cutter(job.truncation, min(budget.prompt_limit, self._format.window)):
            state = cutter.enough(state, lambda text: len(self._tokenizer.encode(self._cased(text))))
        tokens = budget.encode(("state",), prompt + state, self._cased)
        start, body = self._start + tokens[: self._prompt_tokens], tokens[self._prompt_tokens :]
        if cutter:
            body = cutter.tokens(body, len(start + self._end))
        windows = split_evenly(body, self._room)
        length = len(body) + len(windows) * len(start + self._end)
        budget.check_prompt(("state",), length)
        budget.spend(("state",), length)
        trees = tuple(Tree(start + window + self._end, ((),)) for window in windows)
        warnings = self._warnings(self._cased(prompt + state), tokens)
        return Plan(trees, (*(cutter.warnings if cutter else ()), *warnings))

    def _warnings(self, text: str, tokens: Tokens) -> list[str]:
        """WordPiece also gives up on a whole word of known characters, if it is over 100 long."""
        warnings = unknown_text(self._tokenizer, "state", text, tokens)
        unknown = tokens.count(self._tokenizer.unknown_id)
        if warnings or unknown <= len(tokens) * _UNKNOWN_TOKENS_TO_WARN:
            return warnings
        return [f"state: {unknown} of the {len(tokens)} tokens are unknown to this model"]

    def _cased(self, text: str) -> str:
        return text.lower() if self._format.lowercase else text


def split_evenly(tokens: Tokens, room: int) -> list[Tokens]:
    """The fewest windows that hold them, all as long as each other: a short last one would be misread."""
    count = max(1, -(-len(tokens) // room))
    edges = (len(tokens) * index // count for index in range(count + 1))
    return [tokens[start:end] for start, end in pairwise(edges)]
