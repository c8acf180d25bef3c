"""The known-answer test: before a model serves on CUDA, the device computes a tiny one like it.

The known values come from the CPU's wiring in fp32, which shares no kernel with CUDA's.
"""

import tempfile
from collections.abc import Iterator, Mapping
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
from nimble_worker.engine.lanes import Engine, Graph, limits_for
from nimble_worker.engine.operator_samples import OperatorSamples
from nimble_worker.engine.runtime import Runtime
from nimble_worker.engine.session import Interrupt
from nimble_worker.families.lfm2.config import Lfm2VlConfig
from nimble_worker.families.miniature import (
    PATCH,
    PATCHES_ACROSS_TOKEN,
    VOCABULARY,
    Miniature,
    MiniatureCheckpoint,
)
from nimble_worker.families.t5.graph import T5Config
from nimble_worker.graph.builder import Target
from nimble_worker.prompts.plan import Plan, Tile, Tokens, Tree
from nimble_worker.store.build import graphs_for, write_graphs
from nimble_worker.store.built import GRAPH_FILE, VISION_GRAPH_FILE, VisionGraph

# Of the known values' spread. docs/gpu.md has the errors of right and wrong devices on either side of it.
TOLERANCE = 0.1

_REPAIR = "check the card with nvidia-smi, reinstall the driver and the `cuda` extra, or use --device cpu"
_CPU = Device("cpu", "the reference")
# Prefixes and their branches. Attention and the delta rule each take another kernel for long ones than
# for short ones. The first forks at its very end, where a branch of one token reads the convolution's state.
# A shape comes twice so that a CUDA graph is replayed.
_SHAPES = ((64, (1, 4, 9)), (261, (33, 40)), (261, (33, 40)))
_TILE_ROWS, _TILE_COLUMNS = 6, 8

Values = NDArray[Any]


def check_known_answers(graph: Graph, device: Device, tunings: frozenset[str]) -> float:
    """Raises DeviceError unless the device is right. Returns its error, as a share of the spread."""
    model = onnx.load(graph.path, load_external_data=False)
    tower = onnx.load(graph.vision.path, load_external_data=False) if graph.vision else None
    return check_graphs(model, tower, device, tunings, foreign=graph.kind == "rows")


def check_graphs(
    model: onnx.ModelProto,
    tower: onnx.ModelProto | None,
    device: Device,
    tunings: frozenset[str],
    *,
    foreign: bool,
) -> float:
    """Each error's message ends with a colon and the repair."""
    if foreign:
        return check_operators(OperatorSamples.of(model), device)
    return check_miniature(Miniature.of(model.graph, tower.graph if tower else None), device, tunings)


def check_miniature(miniature: Miniature, device: Device, tunings: frozenset[str]) -> float:
    """It runs through the same engine as a job: uploaded weights, a stored opening, and the switches."""
    plan = _plan(miniature, limits_for(device, tunings).block)
    known = _logits(miniature, Target("cpu", "fp32"), plan, _CPU, frozenset())
    with _on(device):
        found = _logits(miniature, miniature.target, plan, device, tunings)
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


def _plan(miniature: Miniature, block: int) -> Plan:
    random = np.random.RandomState(0)

    def tokens(count: int) -> Tokens:
        return tuple(random.randint(VOCABULARY, size=count).tolist())

    def tiles(start: int) -> tuple[Tile, ...]:
        if not isinstance(miniature.architecture, Lfm2VlConfig):
            return ()
        side = PATCH * PATCHES_ACROSS_TOKEN
        pixels = random.randint(256, size=(_TILE_ROWS * side, _TILE_COLUMNS * side, 3), dtype=np.uint8)
        return (Tile(pixels, start - _TILE_ROWS * _TILE_COLUMNS),)

    opening = tokens(0 if isinstance(miniature.architecture, T5Config) else block)
    trees = []
    for prefix_tokens, lengths in _SHAPES:
        prefix = opening + tokens(prefix_tokens)
        trees.append(Tree(prefix, tuple(map(tokens, lengths)), len(opening), tiles(len(prefix))))
    return Plan(tuple(trees))


def _logits(
    miniature: Miniature, target: Target, plan: Plan, device: Device, tunings: frozenset[str]
) -> Values:
    first = plan.trees[0]
    longest = max(len(tree.prefix) + len(branch) for tree in plan.trees for branch in tree.branches)
    graphs = graphs_for(miniature.architecture, MiniatureCheckpoint(), target, range(VOCABULARY), longest)
    with _scratch() as scratch:
        folder = Path(scratch)
        write_graphs(graphs, folder, "the known-answer test", ignore_progress)
        graph = Graph(
            folder / GRAPH_FILE,
            "encoder-decoder" if isinstance(miniature.architecture, T5Config) else "decoder",
            longest,
            [first.prefix[: first.opening]],
            vision=VisionGraph(folder / VISION_GRAPH_FILE, _TILE_ROWS * _TILE_COLUMNS)
            if first.tiles
            else None,
        )
        with closing(Engine(graph, device, threads=1, tunings=tunings)) as engine:
            return np.concatenate([row for reading in engine.run(plan) for row in reading])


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
