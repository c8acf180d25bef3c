"""An NLI checkpoint's layout: the state is the premise, and each option a hypothesis that it may entail."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from nimble_worker.core.errors import InvalidJobError, Location, ModelError, PromptTooLongError
from nimble_worker.core.job import Job, Question
from nimble_worker.prompts.budget import Budget
from nimble_worker.prompts.encoder import Classes
from nimble_worker.prompts.labels import prose, unknown_text
from nimble_worker.prompts.plan import Plan, Rows, Tokenizer, Tokens, Tree, refuse_images
from nimble_worker.prompts.truncation import Cutter
from nimble_worker.prompts.windows import MAX_TEXT_TOKENS, split_evenly

_NO_AND_YES = {"false": "no", "true": "yes"}
_ENTAILED = re.compile(r"entail(ment|s|ed)?", re.IGNORECASE)
_NOT_ENTAILED = re.compile(r"neutral|contradict(ion|s|ory)?|no[nt][-_ ]?entail(ment|ed)", re.IGNORECASE)


def entailed_column(labels: Sequence[str]) -> int | None:
    """Which label says that a hypothesis follows. None if these are not NLI's."""
    others = [label for label in labels if not _ENTAILED.fullmatch(label)]
    if len(labels) in (2, 3) and len(others) == len(labels) - 1 and all(map(_NOT_ENTAILED.fullmatch, others)):
        return next(column for column, label in enumerate(labels) if label not in others)
    return None


class EntailmentLayout:
    version = "entailment-1"
    max_prompt_tokens = MAX_TEXT_TOKENS
    cached_prefixes: tuple[Tokens, ...] = ()
    code_ids: Tokens = ()
    questions, canary = (), None
    isolates_questions = True

    def __init__(self, tokenizer: Tokenizer, window: int, classes: Classes | None) -> None:
        if (column := entailed_column(classes.labels if classes else ())) is None:
            raise ModelError("the entailment layout needs a checkpoint whose labels are NLI's")
        self._tokenizer, self._window, self._column = tokenizer, window, column
        self._start, self._between, self._end = tokenizer.frame(pair=True)
        self._frame_tokens = len(self._start + self._between + self._end)
        # A fixed share is the hypothesis's, so that no question changes the windows of another.
        self._room = max(1, window - window // 4 - self._frame_tokens)

    def plan(self, job: Job, max_prompt_tokens: int | None = None) -> Plan:
        refuse_images(job)
        budget = Budget(self._tokenizer, job, self.max_prompt_tokens, max_prompt_tokens)
        text, frame = prose(job.state), self._frame_tokens
        if cutter := job.truncation and Cutter(job.truncation, min(budget.prompt_limit, self._window)):
            text = cutter.enough(text, lambda text: len(self._tokenizer.encode(text)))
        state = budget.encode(("state",), text)
        windows = [state] if cutter else split_evenly(state, self._room)
        # A state that may be cut gives way to each hypothesis, down to its last token.
        room = self._window - frame - (1 if cutter else max(map(len, windows)))
        asked = []
        for question in job.questions:
            at, (opening, endings) = ("questions", question.id), _hypotheses(question)
            # Apart, so that long instructions are tokenized once, and refused before they are copied.
            shared, own = budget.encode(at, opening), []
            for ending in _distinct(at, (budget.encode(at, ending) for ending in endings.values())):
                _check_hypothesis(at, size := len(shared) + len(ending), room)
                read = len(cutter.tokens(state, frame + size) if cutter else state)
                length = read + len(windows) * (frame + size)
                budget.check_prompt(("state",) if read >= size else at, length)
                budget.spend(("questions",), length)
                own.append(ending)
            asked.append(("".join([opening, *endings.values()]), shared, own))

        trees: list[Tree] = []
        warnings = unknown_text(self._tokenizer, "state", text, state)
        for number, (worded, shared, own) in enumerate(asked, start=1):
            for hypothesis in (shared + ending for ending in own):
                premises = [cutter.tokens(state, frame + len(hypothesis))] if cutter else windows
                trees += [self._pair(premise, hypothesis) for premise in premises]
            warnings += unknown_text(
                self._tokenizer, f"question {number}", worded, tuple(chain(shared, *own))
            )
        return Plan(tuple(trees), (*(cutter.warnings if cutter else ()), *warnings))

    def option_logits(self, job: Job, rows_by_tree: Sequence[Rows]) -> list[list[float]]:
        """The log-odds of entailment, in the window that gives most. An option with no hypothesis has 0."""
        rows = np.array([rows[0] for rows in rows_by_tree], np.float64)
        # Else an overflow in another class would pass for a certainty.
        rows[~np.isfinite(rows).all(axis=1)] = np.nan
        with np.errstate(invalid="ignore"):
            odds = rows[:, self._column] - np.logaddexp.reduce(np.delete(rows, self._column, axis=1), axis=1)
        asked = [_hypotheses(question)[1] for question in job.questions]
        best = iter(odds.reshape(sum(map(len, asked)), -1).max(axis=1).tolist())
        return [
            [next(best) if option.key in keys else 0.0 for option in question.options]
            for question, keys in zip(job.questions, asked, strict=True)
        ]

    def prompts(self, job: Job) -> list[tuple[str, Tokens]]:
        """The state, and under it a hypothesis on each line. The tokens are all the pairs', end to end."""
        self.plan(job)  # it refuses what the questions add up to
        found = []
        for question in job.questions:
            opening, endings = _hypotheses(question)
            text = "\n".join([prose(job.state), *(opening + ending for ending in endings.values())])
            trees = self.plan(replace(job, questions=(question,))).trees
            found.append((text, tuple(token for tree in trees for token in tree.prefix + tree.branches[0])))
        return found

    def _pair(self, premise: Tokens, hypothesis: Tokens) -> Tree:
        """A branch has the second token type. RoBERTa's frame, with two separators, has only the first."""
        first, second = self._start + premise + self._between, hypothesis + self._end
        return Tree(first, (second,)) if len(self._between) == 1 else Tree(first + second, ((),))


def _check_hypothesis(at: Location, length: int, room: int) -> None:
    if length > room:
        raise PromptTooLongError(
            at,
            f"with one of its options it is {length} tokens long, and beside this state the limit is "
            f"{room}; a question is never cut, so shorten it or the option",
        )


def _distinct(at: Location, endings: Iterable[Tokens]) -> Iterator[Tokens]:
    positions: dict[Tokens, int] = {}
    for position, ending in enumerate(endings, start=1):
        if (first := positions.setdefault(ending, position)) < position:
            raise InvalidJobError(
                (*at, "criteria"),
                f"options {first} and {position} become the same tokens, so this model "
                "cannot tell them apart; word them differently",
            )
        yield ending


def _hypotheses(question: Question) -> tuple[str, dict[str, str]]:
    """The words that they all begin with, and the rest of each by its option's key."""
    described = {option.key: prose(option.description or "").strip() for option in question.options}
    if question.kind == "noul" and any(described.values()):
        # These are statements already, which such a model judges better than a yes or a no.
        return "", {key: statement for key, statement in described.items() if statement}
    endings = {}
    for key, description in described.items():
        label = {"noul": _NO_AND_YES.get(key), "choice": key.replace("_", " ").strip(), "score": None}
        endings[key] = " " + ": ".join(filter(None, (label[question.kind], description)))
    asked = question.id.replace("_", " ") if question.instructions is None else prose(question.instructions)
    return f'The answer to "{asked.strip()}" is:', endings
