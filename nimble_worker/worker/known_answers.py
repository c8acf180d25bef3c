"""The known-answer test: before a model serves on CUDA, the device computes a tiny one like it.

The known values come from the CPU's wiring in fp32, which shares no kernel with CUDA's.
"""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from nimble_worker.checkpoints.files import ignore_progress
from nimble_worker.core.errors import DeviceError, ModelError, ScoringError
from nimble_worker.core.logs import log
from nimble_worker.engine.cuda_libraries import INSTALL_THE_EXTRA
from nimble_worker.engine.devices import Device
from nimble_worker.engine.lanes import Engine
from nimble_worker.engine.operator_samples import OperatorSamples
from nimble_worker.engine.runner import RunnerSpec
from nimble_worker.engine.runtime import Runtime
from nimble_worker.engine.schedule import limits_for
from nimble_worker.engine.session import Interrupt
from nimble_worker.families.family import Description, Family
from nimble_worker.families.miniature import VOCABULARY, MiniatureCheckpoint, target_of
from nimble_worker.families.registry import miniature_of
from nimble_worker.graph.builder import Target
from nimble_worker.graph.inspection import read_graph
from nimble_worker.prompts.plan import Plan
from nimble_worker.store.build import write_graphs

# Of the known values' spread. docs/gpu.md has the errors of right and wrong devices on either side of it.
TOLERANCE = 0.1

_REPAIR = "check the card with nvidia-smi, reinstall the driver and the `cuda` extra, or use --device cpu"
_CPU = Device("cpu", "the reference")

Values = NDArray[Any]


def check_known_answers(spec: RunnerSpec, device: Device, tunings: frozenset[str]) -> float:
    """Raises DeviceError unless the device is right. Returns its error, as a share of the spread."""
    return check_graphs([*map(read_graph, spec.graph_paths)], device, tunings, foreign=spec.is_foreign)


def check_graphs(
    models: Sequence[onnx.ModelProto], device: Device, tunings: frozenset[str], *, foreign: bool
) -> float:
    """Each error's message ends with a colon and the repair."""
    if foreign:
        return check_operators(OperatorSamples.of(models[0]), device)
    graphs = [model.graph for model in models]
    return check_miniature(miniature_of(graphs), target_of(graphs), device, tunings)


def check_miniature(miniature: Family, target: Target, device: Device, tunings: frozenset[str]) -> float:
    """It runs through the same engine as a job: uploaded weights, a cached prefix, and the switches."""
    plan = miniature.trial_plan(limits_for(device, tunings).block)
    known = _logits(miniature, Target("cpu", "fp32"), plan, _CPU, frozenset())
    with _on(device):
        found = _logits(miniature, target, plan, device, tunings)
    return _judge(device, {"a tiny model's logits": _error(found, known, float(known.std()))})


def check_operators(samples: OperatorSamples, device: Device) -> float:
    if samples.untested:
        log.warning("the known-answer test has no sample of some operators", operators=samples.untested)
    known, errors = _outputs(samples, onnx.TensorProto.FLOAT, _CPU), {}
    elements = {"fp32": onnx.TensorProto.FLOAT} | (
        {"fp16": onnx.TensorProto.FLOAT16} if samples.has_fp16 else {}
    )
    for precision, element in elements.items():
        with _on(device):
            found = _outputs(samples, element, device)
        for name, values in known.items():
            # Measured from zero, as a reduction gives a single value.
            spread = float(np.sqrt(np.mean(values**2)))
            errors[f"the results of {name} in {precision}"] = _error(found[name], values, spread)
    return _judge(device, errors)


def _logits(miniature: Family, target: Target, plan: Plan, device: Device, tunings: frozenset[str]) -> Values:
    first, description = plan.trees[0], Description(miniature.layouts[0], plan.longest_row)
    graphs = miniature.graphs(MiniatureCheckpoint(), target, range(VOCABULARY), plan.longest_row)
    with _scratch() as scratch:
        write_graphs(graphs, Path(scratch), "the known-answer test", ignore_progress)
        spec = miniature.runner_spec(Path(scratch), description, [first.prefix[: first.cached_tokens]])
        with closing(Engine(spec, device, threads=1, tunings=tunings)) as engine:
            return np.concatenate([row for rows in engine.run(plan) for row in rows])


def _scratch() -> tempfile.TemporaryDirectory[str]:
    try:
        # On Windows, a mapped file cannot be deleted until its session is collected.
        return tempfile.TemporaryDirectory(prefix="known-answers-", ignore_cleanup_errors=True)
    except OSError as error:
        raise DeviceError(
            f"the known-answer test needs a temporary folder ({error}): name a writable one in TMPDIR"
        ) from error


def _outputs(samples: OperatorSamples, element: int, device: Device) -> dict[str, Values]:
    runtime = Runtime(Path("the operators' samples"), device, 1, foreign=True, graph=samples.graph(element))
    first, *others = samples.operators
    values, kept = runtime.session().run(samples.feed(), Interrupt(), keep=others, output=first)
    return {first: values} | {name: tensor.numpy().copy() for name, tensor in zip(others, kept, strict=True)}


def _error(found: Values, known: Values, spread: float) -> float:
    if found.shape != known.shape or not np.isfinite(found).all():
        return float("inf")
    return float(np.abs(found - known).max() / spread)


def _judge(device: Device, errors: Mapping[str, float]) -> float:
    what, error = max(errors.items(), key=lambda item: item[1])
    if error > TOLERANCE:
        how = f"are off by {error:.0%} of their spread, where {TOLERANCE:.0%} is allowed"
        raise DeviceError(
            f"{device.model} failed the known-answer test, as {what} "
            f"{how if np.isfinite(error) else 'are not all numbers'}: {_REPAIR}"
        )
    log.debug("the device passed the known-answer test", gpu=device.model, error=error)
    return error


@contextmanager
def _on(device: Device) -> Iterator[None]:
    try:
        yield
    except (DeviceError, ModelError, ScoringError) as error:
        # The provider starts without cuDNN, and asks for it only when an operator that needs it runs.
        if "cuDNN is unavailable" in str(error):
            raise DeviceError(f"this model needs cuDNN 9, which is missing: {INSTALL_THE_EXTRA}") from error
        raise DeviceError(
            f"{device.model} could not run the known-answer test ({error}): {_REPAIR}"
        ) from error
