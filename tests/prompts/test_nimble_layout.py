import json
import lzma

import pytest

from nimble_worker.core.errors import InvalidJobError, ModelError, PromptTooLongError
from nimble_worker.core.job import job_from, parse_job
from nimble_worker.prompts.nimble import NimbleLayout, nimble_contract
from nimble_worker.prompts.tokenizer import FileTokenizer
from tests import tiny_models
from tests.reference_jobs import TICKET
from tests.support import run_command


@pytest.fixture(scope="module")
def tokenizer_file(shared, tmp_path_factory):
    path = tmp_path_factory.mktemp("nimble") / "tokenizer.json"
    path.write_bytes(lzma.decompress((shared / "nimble/tokenizer.json.xz").read_bytes()))
    return path


@pytest.fixture(scope="module")
def layout(tokenizer_file):
    return NimbleLayout(FileTokenizer(tokenizer_file))


@pytest.fixture(scope="module")
def goldens(shared):
    cases = [json.loads(line) for line in (shared / "nimble/prompt-goldens.jsonl").read_bytes().splitlines()]
    assert len(cases) == 31
    return cases


def tiny_layout(tmp_path, spec=None, contract=None):
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec or tiny_models.byte_tokenizer()))
    return NimbleLayout(FileTokenizer(tmp_path / "tokenizer.json"), contract)


@pytest.mark.parametrize("number", range(31))
def test_each_golden_matches_byte_for_byte_and_token_for_token(layout, goldens, number):
    golden = goldens[number]
    # The goldens' author drops a repeated label, which we refuse.
    request = json.dumps(golden["request"]).replace('["red", "blue", "red", ', '["red", "blue", ')
    if "rejected" in golden:
        with pytest.raises(InvalidJobError):
            layout.plan(parse_job(request))
        return
    prompts, rows = zip(*layout.prompts(parse_job(request)), strict=True)
    assert list(prompts) == golden["prompts"]
    assert [len(row) for row in rows] == golden["token_counts"]
    if "token_ids" in golden:
        assert [list(row) for row in rows] == golden["token_ids"]


def test_the_triage_job_shares_all_but_its_ids(layout, goldens):
    (golden,) = (case for case in goldens if case["name"] == "triage-five-questions")
    (tree,) = layout.plan(job_from(golden["request"])).trees
    assert (tree.cached_tokens, len(tree.prefix), sorted(map(len, tree.branches))) == (
        80,
        557,
        [12, 13, 13, 14, 15],
    )


def test_all_255_codes_are_the_published_tokens(layout, shared):
    assert list(layout.code_ids) == json.loads((shared / "nimble/decision.json").read_text())["codes"]["ids"]


def test_the_prompt_command_needs_neither_weights_nor_network(tokenizer_file, goldens, tmp_path):
    done = run_command(
        *("prompt", "--job", "-", "--model", "nimble", "--tokenizer", tokenizer_file, "--json"),
        stdin=json.dumps(goldens[9]["request"]).encode(),
        HF_HUB_OFFLINE="1",
        NIMBLE_CACHE_DIR=str(tmp_path),
    )
    assert json.loads(done.stdout) == {key: goldens[9][key] for key in ("prompts", "token_ids")}


def test_control_tokens_typed_in_any_field_stay_text(tmp_path):
    typed = " ".join(tiny_models.CONTROL_TOKENS)
    question = {"type": "choice", "instructions": typed, "criteria": {typed: typed}}
    ((_, row),) = tiny_layout(tmp_path).prompts(job_from({"state": typed, "questions": {typed: question}}))
    start, end = 1, 2
    assert [token for token in row if token < len(tiny_models.CONTROL_TOKENS)] == [
        start,
        end,
        start,
        end,
        start,
    ]


def test_a_long_prompt_is_refused_with_its_length_and_the_limit_and_never_cut(tmp_path):
    layout, job = tiny_layout(tmp_path), job_from(TICKET)
    length = max(len(row) for _, row in layout.prompts(job))
    assert length > 16, "the tokenizer's own truncation must be off"
    layout.plan(job, length)
    with pytest.raises(PromptTooLongError, match=f"{length} tokens long and the limit is {length - 1}"):
        layout.plan(job, length - 1)


def test_the_first_code_that_is_not_one_token_sets_the_option_limit(tmp_path):
    layout = tiny_layout(tmp_path, tiny_models.byte_tokenizer(pairs_from="AC"))
    question = {"type": "choice", "criteria": [str(n) for n in range(53)]}
    with pytest.raises(
        InvalidJobError, match=r"questions\.q\.criteria: has 53 options; this model has codes for 52"
    ):
        layout.plan(job_from({"state": "a", "questions": {"q": question}}))


def test_a_tokenizer_that_cannot_tell_codes_apart_is_refused(tmp_path):
    with pytest.raises(ModelError, match="single, distinct tokens"):
        tiny_layout(
            tmp_path,
            tiny_models.byte_tokenizer()
            | {"normalizer": {"type": "Replace", "pattern": {"String": "B"}, "content": "A"}},
        )


def test_the_later_mapping_leaves_out_descriptions_that_were_not_given(tmp_path):
    layout = tiny_layout(
        tmp_path, contract=nimble_contract().model_copy(update={"mapping": "decision-index"})
    )
    ((text, _),) = layout.prompts(
        job_from({"state": "a", "questions": {"q": {"type": "noul", "criteria": {"true": "T"}}}})
    )
    assert '[{"code": "A", "value": false}, {"code": "B", "value": true, "description": "T"}]' in text
