"""What the tests run on the stand-in card, each time in a new process: a process has one card."""

import json
import sys
import tempfile
from collections import Counter
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnx

from nimble_worker import Classifier, NimbleError
from nimble_worker.bench.workload import RANDOM_PREFIX, TokenWorkload
from nimble_worker.core.settings import ModelSettings
from nimble_worker.engine.devices import CUDA_PROVIDER, choose_device
from nimble_worker.engine.operator_samples import OperatorSamples
from nimble_worker.engine.runtime import Runtime
from nimble_worker.engine.schedule import limits_for
from nimble_worker.families.encoders.vit import ImageSpec
from nimble_worker.graph.builder import GraphBuilder
from nimble_worker.prompts.plan import Plan
from nimble_worker.worker.known_answers import check_known_answers, check_operators
from tests.dry_run import card, full_size

# Later layers repeat the first ones.
_FEWER_LAYERS = {
    "nimble": {"num_hidden_layers": 4},
    "flan-t5-base": {"num_layers": 1, "num_decoder_layers": 1},
}


def rehearse(model, **flags):
    """Loads a model as a worker does, and runs a typical job and the largest."""
    settings, device = ModelSettings(**flags), choose_device("cuda")
    with tempfile.TemporaryDirectory() as scratch, _nodes_on_the_cpu() as on_cpu:
        spec, _ = full_size.write_hollow(Path(scratch), model, settings, **_FEWER_LAYERS.get(model, {}))

        def serve():
            with closing(full_size.start(spec, device, settings)) as engine:
                engine.run_largest()
                # The second is a replay, if CUDA graphs are on.
                for number in range(2):
                    text = TokenWorkload.parse("592+5x24").plan(number, RANDOM_PREFIX)
                    engine.run(Plan((spec.largest(),)) if isinstance(spec, ImageSpec) else text)

        known_answers = _error_of(lambda: check_known_answers(spec, device, settings.tunings))
        tested = card.launches()
        return {
            "known_answers": known_answers,
            "error": _error_of(serve),
            "on_cpu": on_cpu,
            "refusals": card.refusals(),
            "tested_kernels": tested,
            "kernels": card.launches(),
        }


def rehearse_with(fault):
    """Llama, with something in each MLP that CUDA cannot do."""
    add_node = GraphBuilder.ops

    def faulty(graph, count, kind, *inputs, **attributes):
        outputs = add_node(graph, count, kind, *inputs, **attributes)
        if kind != "ms.SwiGLU":
            return outputs
        if fault == "an operator that only the CPU has":
            return [graph.cast(graph.op("Hardmax", graph.cast(outputs[0], np.float32)), np.float16)]
        return add_node(graph, count, kind, graph.cast(inputs[0], np.float64), **attributes)

    def narrow_blocks(*arguments):
        return replace(limits_for(*arguments), block=6)

    if fault == "blocks that the kernel refuses":
        with patch("nimble_worker.engine.decoder_runner.limits_for", narrow_blocks):
            return rehearse("llama")
    with patch.object(GraphBuilder, "ops", faulty):
        return rehearse("llama")


def rehearse_unchecked(model):
    """As if the worker had not looked for the card's kernels."""
    with patch("nimble_worker.engine.devices._check_kernels"):
        return rehearse(model)


def sample(operator, opset):
    """A bundle's known-answer test, for one operator."""
    samples = OperatorSamples((operator,), (), opset, has_fp16=True)
    return _error_of(lambda: check_operators(samples, choose_device("cuda")))


def nimble_memory(**flags):
    """In bytes: the weights, and what the lanes hold after loading and after ever longer jobs."""
    settings = ModelSettings(**flags)
    with tempfile.TemporaryDirectory() as scratch:
        spec, weights = full_size.write_hollow(Path(scratch), "nimble", settings)
        card.peak_bytes()
        with closing(full_size.start(spec, choose_device("cuda"), settings)) as engine:
            engine.reserve()
            loaded = card.peak_bytes()
            for number, prefix in enumerate(range(200, 8100, 250)):
                shape = f"{prefix}+{(1, 5, 20, 64)[number % 4]}x{8 + number}"
                engine.run(TokenWorkload.parse(shape).plan(number, RANDOM_PREFIX))
            return {"weights": weights, "loaded": loaded - weights, "used": card.peak_bytes() - weights}


def nimble_errors(lanes):
    """Those of a typical job on each lane, and then of the largest."""
    settings, typical = ModelSettings(lanes=lanes), TokenWorkload.parse("592+5x24").plan(0, RANDOM_PREFIX)
    with tempfile.TemporaryDirectory() as scratch:
        spec, _ = full_size.write_hollow(Path(scratch), "nimble", settings)
        with closing(full_size.start(spec, choose_device("cuda"), settings)) as engine:
            with patch.object(full_size.cuda_driver, "_UPLOAD_CHUNK", 0):
                engine.reserve()
            return [_error_of(lambda: engine.run(typical)) for _ in range(lanes)], _error_of(
                engine.run_largest
            )


def load_untested(model, device="cuda"):
    """A classifier, which this card gives only if the known-answer test is passed over."""
    with (
        patch("nimble_worker.worker.startup.check_known_answers"),
        Classifier(model, device=device) as classifier,
    ):
        loaded = card.peak_bytes()
        classifier.warm_up()
        return {"runtime": classifier.fingerprint.runtime, "growth": card.peak_bytes() - loaded}


def _error_of(work):
    try:
        work()
    except NimbleError as error:
        return str(error)
    return None


@contextmanager
def _nodes_on_the_cpu():
    """Counts them by operator, over every CUDA session that is opened meanwhile."""
    found, options_of, open_session = Counter(), Runtime._options, Runtime._open

    def recording_options(runtime):
        options = options_of(runtime)
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        return options

    def watched_open(runtime):
        session = open_session(runtime)
        if runtime.device.provider == CUDA_PROVIDER:
            allowed = _shape_arithmetic(onnx.load_from_string(runtime._graph).graph)
            for part in session.get_provider_graph_assignment_info():
                if part.ep_name != CUDA_PROVIDER:
                    found.update(node.op_type for node in part.get_nodes() if node.name not in allowed)
        return session

    with patch.object(Runtime, "_options", recording_options), patch.object(Runtime, "_open", watched_open):
        yield found


def _shape_arithmetic(spec):
    """Shapes are on the host, so the provider rightly leaves there the nodes that read nothing else."""
    on_host, names = {t.name for t in spec.initializer if t.data_type == onnx.TensorProto.INT64}, set()
    for node in spec.node:
        if node.op_type == "Shape" or on_host.issuperset(node.input):
            on_host.update(node.output)
            names.add(node.name)
    return names


if __name__ == "__main__":
    print(json.dumps([globals()[name](**arguments) for name, arguments in json.loads(sys.argv[1])]))
