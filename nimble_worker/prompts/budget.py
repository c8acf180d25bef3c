"""One job's limits, held while it is tokenized, so that a refusal costs little."""

from collections.abc import Callable

from nimble_worker.core.errors import Location, PromptTooLongError
from nimble_worker.core.job import Job
from nimble_worker.prompts.plan import Tokenizer, Tokens, check_length, prompt_limit, too_long

# A job's default limit, in prompts of the model's longest.
PROMPTS_PER_JOB = 128
# One unknown token stands for a run of any length, and finding it takes up to 50 bytes for each byte.
MAX_UNKNOWN_BYTES = 2**19
# Spaces may give no tokens, yet cost the tokenizer eight bytes each, and it aborts when memory runs out.
MAX_CHARACTERS = 2**21

_PIECE_CHARACTERS = 2**14
_TOKENS_PER_CUT = 4
_KNOWN_BYTES_PER_TOKEN = 32


class Budget:
    def __init__(self, tokenizer: Tokenizer, job: Job, model_limit: int, caller_limit: int | None) -> None:
        self._tokenizer, self._model_limit = tokenizer, model_limit
        self.prompt_limit = prompt_limit(model_limit, caller_limit)
        self._job_limit = job.max_job_tokens or PROMPTS_PER_JOB * model_limit
        self._tokens = self._unknown_bytes = 0
        if isinstance(job.state, str) and len(job.state) > MAX_CHARACTERS and not job.truncation:
            self.screen(("state",), job.state)  # which refuses it, before a layout makes copies

    def encode(self, at: Location, text: str, spell: Callable[[str], str] = str) -> Tokens:
        """The tokens of `spell(text)`, which is a part of one prompt."""
        if len(text) <= _PIECE_CHARACTERS:
            tokens = self._tokenizer.encode(text := spell(text))
            self._count_unknown(at, text, tokens)
            return tokens
        self.screen(at, text, spell)
        return self._tokenizer.encode(spell(text))

    def screen(self, at: Location, text: str, spell: Callable[[str], str] = str) -> None:
        """Refuses a text far past the model's limit, from as few of its pieces as show that.

        Its length proves nothing, as spaces can vanish. Nor is the pieces' sum exact, hence the margin.
        """
        count, previous = 0, ""
        tokens: Tokens = ()
        for start in range(0, len(text), _PIECE_CHARACTERS):
            if start >= MAX_CHARACTERS:
                raise PromptTooLongError(at, f"is too long; the limit is {MAX_CHARACTERS} characters")
            piece = spell(text[start : start + _PIECE_CHARACTERS])
            if piece != previous:
                previous, tokens = piece, self._tokenizer.encode(piece)
            count += max(0, len(tokens) - _TOKENS_PER_CUT)
            if start + _PIECE_CHARACTERS < len(text) and count > 2 * self._model_limit:
                raise too_long(at, f"over {self._model_limit}", self.prompt_limit)
            self._count_unknown(at, piece, tokens)

    def check_prompt(self, at: Location, length: int, image_tokens: int = 0) -> None:
        check_length(length, self.prompt_limit, None, at, image_tokens)

    def spend(self, at: Location, tokens: int) -> None:
        """`tokens` more will be computed."""
        self._tokens += tokens
        if self._tokens > self._job_limit:
            raise PromptTooLongError(
                at,
                f"the job takes at least {self._tokens} tokens to compute and the limit is "
                f"{self._job_limit}; shorten the state, ask less in one job, or raise max_job_tokens",
            )

    def _count_unknown(self, at: Location, text: str, tokens: Tokens) -> None:
        if self._tokenizer.unknown_id in tokens:
            size = len("".join(text.split()).encode())
            self._unknown_bytes += max(0, size - _KNOWN_BYTES_PER_TOKEN * len(tokens))
            if self._unknown_bytes > MAX_UNKNOWN_BYTES:
                raise PromptTooLongError(
                    at,
                    "the job has too much text for which this model has no tokens; "
                    f"the limit is {MAX_UNKNOWN_BYTES} bytes",
                )
