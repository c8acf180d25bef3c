"""An encoder-decoder's prompt: one question about the text, and each option's likelihood as its answer."""

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence

from nimble_worker.core.errors import InvalidJobError, ModelError
from nimble_worker.core.job import Job, Option, Question
from nimble_worker.prompts.budget import Budget
from nimble_worker.prompts.plan import Plan, Rows, Tokenizer, Tokens, Tree, refuse_images
from nimble_worker.prompts.truncation import Cutter

# A text of 2,048 tokens and 512 for its question. Attention's cost grows with the square.
MAX_PROMPT_TOKENS = 2560

_END = "</s>"
_CONSTANTS = {None: "null", True: "true", False: "false"}
_UNKNOWN_SHARE_TO_WARN = 0.1
_IN_ENGLISH = ", which reads English"


class LabelsLayout:
    version = "labels-1"
    max_prompt_tokens = MAX_PROMPT_TOKENS
    cached_prefixes: tuple[Tokens, ...] = ()
    code_ids: Tokens = ()
    questions, canary = (), None
    isolates_questions = True

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._end = tokenizer.encode_template(_END)[-1:]
        if self._end == tokenizer.encode(_END)[-1:]:
            raise ModelError(f"the labels layout needs a tokenizer with the control token {_END}")

    def plan(self, job: Job, max_prompt_tokens: int | None = None) -> Plan:
        return self._draft(job, max_prompt_tokens)[1]

    def option_logits(self, job: Job, rows_by_tree: Sequence[Rows]) -> list[list[float]]:
        return [[_total(row) for row in rows] for rows in rows_by_tree]

    def prompts(self, job: Job) -> list[tuple[str, Tokens]]:
        state, plan = self._draft(job, None)
        return [
            (f"{_passage(state)} {_asking(question)}", tree.prefix)
            for question, tree in zip(job.questions, plan.trees, strict=True)
        ]

    def _draft(self, job: Job, max_prompt_tokens: int | None) -> tuple[str, Plan]:
        """And the state as it is read."""
        refuse_images(job)
        budget = Budget(self._tokenizer, job, self.max_prompt_tokens, max_prompt_tokens)
        state, warnings = prose(job.state), list[str]()
        if not job.truncation:
            passage = budget.encode(("state",), _passage(state))
        asked = []
        for question in job.questions:
            at, wording = ("questions", question.id), _asking(question)
            tokens = budget.encode(at, wording) + self._end
            told = 0 if job.truncation else len(passage)
            budget.check_prompt(("state",) if told >= len(tokens) - 1 else at, told + len(tokens))
            replies = self._replies(question, budget)
            budget.spend(("questions",), told + len(tokens) + sum(map(len, replies)))
            asked.append((wording, tokens, replies))
        if job.truncation:
            cutter = Cutter(job.truncation, budget.prompt_limit)
            longest, encode = max(len(tokens) for _, tokens, _ in asked), self._tokenizer.encode
            state = cutter.text(state, lambda text: len(encode(_passage(text))) + longest)
            passage = encode(_passage(state))
            budget.spend(("questions",), len(passage) * len(asked))
            warnings += cutter.warnings
        warnings += unknown_text(self._tokenizer, "state", state, passage, _IN_ENGLISH)
        for number, (wording, tokens, _) in enumerate(asked, start=1):
            warnings += unknown_text(self._tokenizer, f"question {number}", wording, tokens, _IN_ENGLISH)
        trees = tuple(Tree(passage + tokens, replies) for _, tokens, replies in asked)
        return state, Plan(trees, tuple(warnings))

    def _replies(self, question: Question, budget: Budget) -> tuple[Tokens, ...]:
        positions: dict[Tokens, int] = {}
        for position, option in enumerate(question.options, start=1):
            reply = budget.encode(("questions", question.id), _reply(question, option)) + self._end
            if reply in positions:
                raise InvalidJobError(
                    ("questions", question.id, "criteria"),
                    f"options {positions[reply]} and {position} become the same tokens, so this model "
                    "cannot tell them apart; word them differently, in English",
                )
            positions[reply] = position
        return tuple(positions)


def unknown_text(tokenizer: Tokenizer, subject: str, text: str, tokens: Tokens, hint: str = "") -> list[str]:
    """A warning, if much is unknown. Counted by character: a whole run of them becomes a single token."""
    unknown_id = tokenizer.unknown_id
    if unknown_id not in tokens:
        return []
    counts = Counter("".join(text.split()))
    unknown = sum(count for sign, count in counts.items() if unknown_id in tokenizer.encode(sign))
    share = unknown / max(1, counts.total())
    if share < _UNKNOWN_SHARE_TO_WARN:
        return []
    return [f"{subject}: {share:.0%} of the characters are unknown to this model{hint}"]


def _total(log_probabilities: Sequence[float]) -> float:
    return math.fsum(log_probabilities) if all(map(math.isfinite, log_probabilities)) else math.nan


def _passage(state: str) -> str:
    return f'Read the text and answer the question. Text: "{state}"'


def _asking(question: Question) -> str:
    options = question.options[::-1] if question.kind == "noul" else question.options
    wording = prose(question.instructions) if question.instructions is not None else _spaced(question.id)
    listed = [f"- {_listed(question, option)}" for option in options]
    return " ".join(["Question:", wording.strip(), "OPTIONS:", *listed])


def _listed(question: Question, option: Option) -> str:
    """An option as the prompt shows it. T5 follows a description best when it comes first."""
    described = prose(option.description or "").strip()
    if question.kind == "score":
        return described
    if question.kind == "noul":
        return f"{_reply(question, option)} ({described})" if described else _reply(question, option)
    label = _spaced(option.key).strip()
    return f"{described} ({label})" if described else label


def _reply(question: Question, option: Option) -> str:
    """The words whose likelihood is the option's logit."""
    if question.kind == "noul":
        return "yes" if option.key == "true" else "no"
    return _listed(question, option)


def _spaced(label: str) -> str:
    return label.replace("_", " ")


def prose(value: object, nested: bool = False) -> str:
    """JSON without braces or quotes, which these models have seldom met and T5 has no tokens for."""
    if isinstance(value, str):
        return value
    # As JSON writes them, but faster.
    if type(value) in (int, float):
        return str(value)
    if value is None or type(value) is bool:
        return _CONSTANTS[value]
    if isinstance(value, list | tuple):
        text = ", ".join([prose(item, nested=True) for item in value])
    elif isinstance(value, Mapping):
        text = "; ".join([f"{key}: {prose(item, nested=True)}" for key, item in value.items()])
    else:
        return json.dumps(value)
    return f"({text})" if nested else text
