"""What the decoders' layouts share: each lists a question's options under codes, and reads their logits."""

import json
from collections.abc import Callable, Sequence

from nimble_worker.core.errors import InvalidJobError
from nimble_worker.core.job import Content, Job, Question
from nimble_worker.prompts.plan import Rows, Tokens


def as_text(content: Content) -> str:
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)


def encode_after(encode: Callable[[str], Tokens], before: str, text: str) -> Tokens:
    """`text` as it tokenizes in mid-prompt. Alone, some tokenizers would put a space first."""
    lead, joined = encode(before), encode(before + text)
    return joined[len(lead) :] if joined[: len(lead)] == lead else encode(text)


def check_codes(question: Question, codes: int) -> None:
    if len(question.options) > codes:
        raise InvalidJobError(
            ("questions", question.id, "criteria"),
            f"has {len(question.options)} options; this model has codes for {codes}",
        )


def code_logits(job: Job, rows_by_tree: Sequence[Rows]) -> list[list[float]]:
    (rows,) = rows_by_tree
    return [list(row[: len(question.options)]) for question, row in zip(job.questions, rows, strict=True)]
