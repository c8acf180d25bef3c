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
from nimble_worker.prompts.budget import Budget
from nimble_worker.prompts.codes import as_text, check_codes, code_logits, encode_after
from nimble_worker.prompts.plan import Plan, Rows, Tokenizer, Tokens, Tree, refuse_images
from nimble_worker.prompts.truncation import Cutter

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
        self,
        tokenizer: Tokenizer,
        contract: Contract | None = None,
        max_prompt_tokens: int | None = None,
        row_multiple: int | None = None,
    ) -> None:
        self._tokenizer, self._row_multiple = tokenizer, row_multiple
        self._contract = contract = contract or nimble_contract()
        self.max_prompt_tokens = min(
            contract.max_prompt_tokens, max_prompt_tokens or contract.max_prompt_tokens
        )
        self.version = f"nimble-1:{hashlib.sha256(contract.model_dump_json().encode()).hexdigest()[:8]}"
        templates = (contract.templates.letter, contract.templates.short)
        self._encoded = {text: tokenizer.encode_template(text) for t in templates for text in (t.pre, t.post)}
        self.code_ids = self._single_token_codes()
        self.cached_prefixes = tuple(self._encoded[template.pre] for template in templates)

    def plan(self, job: Job, max_prompt_tokens: int | None = None) -> Plan:
        return self._draft(job, max_prompt_tokens)[1]

    def option_logits(self, job: Job, rows_by_tree: Sequence[Rows]) -> list[list[float]]:
        return code_logits(job, rows_by_tree)

    def prompts(self, job: Job) -> list[tuple[str, Tokens]]:
        template, (body, plan) = self._template(job), self._draft(job, None)
        (tree,) = plan.trees
        return [
            (f"{template.pre}{body} {_escaped(question.id)}{template.post}", tree.prefix + branch)
            for question, branch in zip(job.questions, tree.branches, strict=True)
        ]

    def _draft(self, job: Job, max_prompt_tokens: int | None) -> tuple[str, Plan]:
        """And the text between the template's opening and a question's id."""
        refuse_images(job)
        budget = Budget(self._tokenizer, job, self.max_prompt_tokens, max_prompt_tokens)
        encode, template, state = self._tokenizer.encode, self._template(job), as_text(job.state)
        opening, closing = self._encoded[template.pre], self._encoded[template.post]
        if not job.truncation:
            budget.screen(("state",), state, _escaped)
        schema = self._schema(job, budget)
        branches = tuple(
            encode_after(encode, ":", f" {_escaped(each.id)}") + closing for each in job.questions
        )
        longest = max(map(len, branches))

        def body(state: str) -> str:
            return f'{{"context": {_escaped(state)}, "schema": {schema}}}{_REQUEST}'

        def prefix(state: str) -> Tokens:
            return opening + encode_after(encode, "\n", body(state))

        if cutter := job.truncation and Cutter(job.truncation, budget.prompt_limit):
            state = cutter.text(state, lambda text: len(prefix(text)) + longest)
        tree = Tree(prefix(state), branches, len(opening))
        plan = Plan((tree,), cutter.warnings if cutter else (), self._row_multiple)
        # Every row holds the state and all the questions, so the longer of the two is named.
        budget.check_prompt(("state" if len(state) >= len(schema) else "questions",), plan.longest_row)
        budget.spend(("questions",), plan.tokens_computed)
        return body(state), plan

    def _template(self, job: Job) -> Template:
        widest = max(len(question.options) for question in job.questions)
        templates = self._contract.templates
        return templates.letter if widest <= self._contract.codes.letter_codes else templates.short

    def _schema(self, job: Job, budget: Budget) -> str:
        schema = json.dumps([self._field(question) for question in job.questions], ensure_ascii=False)
        budget.screen(("questions",), schema, _without_brackets)
        return _without_brackets(schema)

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
        codes, templates = self._contract.codes, self._contract.templates
        for index, code in enumerate(codes.strings):
            tokens = encode_after(self._tokenizer.encode, "\n", code)
            if len(tokens) != 1 or tokens[0] in (*ids, self._tokenizer.unknown_id):
                break
            endings = {templates.short.post, *[templates.letter.post] * (index < codes.letter_codes)}
            if any(self._tokenizer.encode_template(end + code)[-1:] != tokens for end in endings):
                if index < 2:
                    raise ModelError(
                        f"the code {code} merges with the end of the prompt's template, so the logit that "
                        "would be read is not the answer's; end the template with a newline"
                    )
                break
            ids += tokens
        if len(ids) < 2:
            raise ModelError("the nimble layout needs the codes A and B to be single, distinct tokens")
        return tuple(ids)


def _escaped(text: str) -> str:
    return _without_brackets(json.dumps(text, ensure_ascii=False))


def _without_brackets(encoded: str) -> str:
    """JSON with no angle brackets, so that users' text cannot spell the template's markers."""
    return encoded.replace("<", "\\u003c").replace(">", "\\u003e")
