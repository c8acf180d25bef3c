"""Nimble's prompt: the state and all questions once, then one question's id; a code answers it."""

import hashlib
import json
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Literal

from pydantic import BaseModel, Field

from nimble_worker.core.errors import ModelError
from nimble_worker.core.job import Job, Option, Question
from nimble_worker.prompts.codes import as_text, check_codes, code_logits, encode_after
from nimble_worker.prompts.plan import Plan, Rows, Tokenizer, Tokens, Tree, check_length, refuse_images

# The last place where every row's tokens agree: the space that follows joins the id's quote.
_REQUEST = "\n\nRequested field:"


class Template(BaseModel):
    pre: str
    post: str


class Templates(BaseModel):
    letter: Template
    short: Template


class Codes(BaseModel):
    strings: list[str]
    ids: list[int]
    letter_codes: int


class NoulDefaults(BaseModel):
    false: str
    true: str


class Contract(BaseModel):
    """The prompt that a model was trained with, in the form of an Ollaya `decision.json`."""

    layout: Literal["nimble-codes-v1"]
    templates: Templates
    codes: Codes
    noul_defaults: NoulDefaults = NoulDefaults(false="No", true="Yes")
    max_prompt_tokens: int = Field(gt=0)
    mapping: Literal["decision-index"] | None = None


@cache
def nimble_contract() -> Contract:
    return Contract.model_validate_json(files(__package__).joinpath("nimble.json").read_bytes())


class NimbleLayout:
    questions, canary = (), None
    isolates_questions = False

    def __init__(
        self, tokenizer: Tokenizer, contract: Contract | None = None, max_prompt_tokens: int | None = None
    ) -> None:
        self._tokenizer = tokenizer
        self._contract = contract = contract or nimble_contract()
        self.max_prompt_tokens = min(
            contract.max_prompt_tokens, max_prompt_tokens or contract.max_prompt_tokens
        )
        self.version = f"nimble-1:{hashlib.sha256(contract.model_dump_json().encode()).hexdigest()[:8]}"
        self.code_ids = self._single_token_codes()
        templates = (contract.templates.letter, contract.templates.short)
        self._encoded = {text: tokenizer.encode_template(text) for t in templates for text in (t.pre, t.post)}
        self.cached_prefixes = tuple(self._encoded[template.pre] for template in templates)

    def plan(self, job: Job, max_prompt_tokens: int | None = None) -> Plan:
        return self._plan(job, self._body(job), max_prompt_tokens)

    def option_logits(self, job: Job, rows_by_tree: Sequence[Rows]) -> list[list[float]]:
        return code_logits(job, rows_by_tree)

    def prompts(self, job: Job) -> list[tuple[str, Tokens]]:
        template, body = self._template(job), self._body(job)
        (tree,) = self._plan(job, body, None).trees
        return [
            (f"{template.pre}{body} {_escaped(question.id)}{template.post}", tree.prefix + branch)
            for question, branch in zip(job.questions, tree.branches, strict=True)
        ]

    def _plan(self, job: Job, body: str, max_prompt_tokens: int | None) -> Plan:
        refuse_images(job)
        template = self._template(job)
        opening, closing = self._encoded[template.pre], self._encoded[template.post]
        prefix = opening + encode_after(self._tokenizer.encode, "\n", body)
        branches = tuple(
            encode_after(self._tokenizer.encode, ":", f" {_escaped(question.id)}") + closing
            for question in job.questions
        )
        # Every row holds the state and all the questions, so the longer of the two is named.
        field = "state" if 2 * len(_escaped(as_text(job.state))) >= len(body) else "questions"
        check_length(
            len(prefix) + max(map(len, branches)), self.max_prompt_tokens, max_prompt_tokens, (field,)
        )
        return Plan((Tree(prefix, branches, len(opening)),))

    def _template(self, job: Job) -> Template:
        widest = max(len(question.options) for question in job.questions)
        templates = self._contract.templates
        return templates.letter if widest <= self._contract.codes.letter_codes else templates.short

    def _body(self, job: Job) -> str:
        schema = [self._field(question) for question in job.questions]
        return _escaped({"context": as_text(job.state), "schema": schema}) + _REQUEST

    def _field(self, question: Question) -> dict[str, object]:
        check_codes(question, len(self.code_ids))
        choices = [
            self._choice(question, option, code)
            for option, code in zip(question.options, self._contract.codes.strings, strict=False)
        ]
        return {"name": question.id, "description": as_text(question.wording), "choices": choices}

    def _choice(self, question: Question, option: Option, code: str) -> dict[str, object]:
        is_noul = question.kind == "noul"
        choice: dict[str, object] = {"code": code, "value": option.key == "true" if is_noul else option.key}
        if option.description is not None:
            choice["description"] = as_text(option.description)
        elif self._contract.mapping is None:
            choice["description"] = (
                getattr(self._contract.noul_defaults, option.key) if is_noul else option.key
            )
        return choice

    def _single_token_codes(self) -> Tokens:
        """The codes up to the first that is not one token of its own; that sets the option limit."""
        ids: list[int] = []
        for code in self._contract.codes.strings:
            tokens = encode_after(self._tokenizer.encode, "\n", code)
            if len(tokens) != 1 or tokens[0] in (*ids, self._tokenizer.unknown_id):
                break
            ids += tokens
        if len(ids) < 2:
            raise ModelError("the nimble layout needs the codes A and B to be single, distinct tokens")
        return tuple(ids)


def _escaped(value: object) -> str:
    """JSON with no angle brackets, so that users' text cannot spell the template's markers."""
    return json.dumps(value, ensure_ascii=False).replace("<", "\\u003c").replace(">", "\\u003e")
