"""ONNX Runtime's real CUDA provider takes our graphs whole, on each card that it has kernels for."""

import re

import onnx
import pytest

from nimble_worker.core.settings import GPU_TUNINGS
from nimble_worker.engine import operator_samples
from nimble_worker.worker.preparation import _WORKING_BYTES
from tests.dry_run.full_size import CONFIGS

pytestmark = pytest.mark.dry_run

# 8.9 has the limits of 8.6.
CAPABILITIES = [75, 80, 86, 90, 120]
CASES = {
    **{
        f"{model} in {precision}": {"model": model, "precision": precision}
        for model in CONFIGS
        for precision in ("fp16", "int8")
    },
    "flan-t5-base in fp32": {"model": "flan-t5-base"},
    **{name: {"model": "nimble", "gpu_tuning": name} for name in GPU_TUNINGS if name != "exact-norm"},
    "lfm2-vl with switches": {"model": "lfm2-vl", "gpu_tuning": "fused-projections,blocks-256,cuda-graphs"},
}
FLASH, MEMORY_EFFICIENT = "flash_fwd", "attention_kernel_batched"


@pytest.fixture(scope="module", params=CAPABILITIES)
def capability(request):
    return request.param


@pytest.fixture(scope="module")
def reports(on_card, capability):
    found = on_card([("rehearse", case) for case in CASES.values()], capability=capability)
    return dict(zip(CASES, found, strict=True))


def faults_in(report):
    return {kind: report[kind] for kind in ("error", "on_cpu", "refusals") if report[kind]}


def launched(report, kernel):
    return any(kernel in name for name in report["kernels"])


def test_no_graph_is_refused_or_partly_placed_on_the_cpu(reports):
    assert {case: faults for case, report in reports.items() if (faults := faults_in(report))} == {}
    assert all(report["kernels"] for report in reports.values())


def test_the_known_answer_test_runs_to_its_end_and_refuses_this_card(reports):
    for case, report in reports.items():
        assert "Dry-run card failed the known-answer test" in (report["known_answers"] or "passed"), case


def test_the_known_answer_test_takes_the_model_s_own_kernels_for_the_delta_rule_and_attention(reports):
    for case in ("nimble in fp16", "blocks-64"):
        mixing = {k for k in reports[case]["kernels"] if re.search("delta|conv|attention|flash", k, re.I)}
        assert mixing
        assert mixing <= set(reports[case]["tested_kernels"]), case


def test_blocks_of_64_give_nimble_flash_attention(reports, capability):
    assert not launched(reports["nimble in fp16"], FLASH)
    assert launched(reports["blocks-64"], FLASH) == (capability >= 80)


def test_small_heads_need_blocks_of_256_for_flash_attention(on_card):
    calls = [("rehearse", {"model": "llama", "gpu_tuning": name}) for name in ("blocks-64", "blocks-256")]
    assert [launched(report, FLASH) for report in on_card(calls)] == [False, True]


def test_int8_matrices_are_widened_again_for_a_prompt(reports):
    assert launched(reports["nimble in int8"], "Dequantize")


def test_the_vision_tower_takes_flash_attention_where_the_card_has_it(reports, capability):
    # With small blocks the decoder never does, so a launch of it is the tower's.
    assert not launched(reports["lfm2 in fp16"], FLASH)
    assert launched(reports["lfm2-vl in fp16"], FLASH if capability >= 80 else MEMORY_EFFICIENT)


def test_the_dry_run_finds_a_node_on_the_cpu_and_a_graph_or_run_that_is_refused(on_card):
    faults = [
        "an operator that only the CPU has",
        "a type that no kernel takes",
        "blocks that the kernel refuses",
    ]
    placed, mistyped, misshapen = map(faults_in, on_card([("rehearse_with", {"fault": f}) for f in faults]))
    assert list(placed) == ["on_cpu"]
    assert "Hardmax" in placed["on_cpu"]
    assert "could not load" in mistyped["error"]
    assert re.search("PagedAttention.*block_size", misshapen["error"])


def test_the_dry_run_finds_a_kernel_without_code_for_the_card(on_card):
    (report,) = on_card([("rehearse_unchecked", {"model": "llama"})], capability=100)
    assert report["refusals"][0].startswith("no code for this card")
    assert "could not run the known-answer test" in report["known_answers"]


def test_only_the_decoders_of_text_run_without_cudnn(on_card):
    reports = on_card([("rehearse", {"model": model}) for model in CONFIGS], capability=90, cudnn=False)
    for model, report in zip(CONFIGS, reports, strict=True):
        is_needed = model not in ("nimble", "llama", "lfm2")
        assert ("needs cuDNN 9" in report["known_answers"]) == is_needed == bool(faults_in(report)), model


def test_each_sample_of_a_bundle_s_operators_runs_on_the_card(on_card):
    """At the opset of Ollaya's export. The stand-in for cuDNN has no operators, so it is left out."""
    operators = [name for name in operator_samples._CALLS if onnx.defs.has(name, 20, "")]
    errors = on_card([("sample", {"operator": name, "opset": 20}) for name in operators], cudnn=False)
    for name, error in zip(operators, errors, strict=True):
        assert re.search(
            f"failed the known-answer test, as the results of {name} |needs cuDNN", error or ""
        ), (name, error)


@pytest.mark.parametrize(("precision", "memory"), [("fp16", 24 * 10**9), ("int8", 16 * 10**9)])
def test_nimble_fits_a_card_on_two_lanes_and_no_job_makes_a_lane_grow(on_card, precision, memory):
    (found,) = on_card([("nimble_memory", {"precision": precision, "lanes": 2})], memory_bytes=memory)
    print(f"\n{precision}: weights {found['weights'] / 1e9:.2f} GB, each lane {found['used'] / 2e9:.2f} GB")
    assert found["used"] == found["loaded"] <= 2 * _WORKING_BYTES["cuda"]


@pytest.mark.parametrize(("lanes", "megabytes"), [(1, 17_500), (2, 18_300)])
def test_a_card_too_small_for_the_largest_job_still_runs_a_typical_one(on_card, lanes, megabytes):
    ((typical, largest),) = on_card([("nimble_errors", {"lanes": lanes})], memory_bytes=megabytes * 10**6)
    assert "allocate" in largest
    assert typical == [None] * lanes
