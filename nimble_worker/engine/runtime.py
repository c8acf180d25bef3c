"""The seam around ONNX Runtime: one copy of a graph's weights, and a session for each lane."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import onnxruntime as ort

from nimble_worker.core.errors import DeviceError, ModelError, NimbleError
from nimble_worker.engine.devices import CUDA_PROVIDER, Device
from nimble_worker.engine.private_weights import PrivateWeights, is_any_mapped, writers_waiting
from nimble_worker.engine.session import Session
from nimble_worker.engine.shared_weights import SharedWeights

RUNTIME_VERSION = f"onnxruntime {ort.__version__}"

_ONLY_FATAL_LOGS = 4  # its errors are raised as well, and reported by us
_FLASH_OR_MEMORY_EFFICIENT = 3


class Runtime:
    """`foreign` marks a graph that we did not build, and which ONNX Runtime should optimise.

    `tower` marks a vision tower, whose attention is kept from cuDNN's kernel: that one builds a plan
    for each new shape of tile.
    """

    def __init__(
        self,
        graph_path: Path,
        device: Device,
        threads: int,
        *,
        foreign: bool = False,
        replays: bool = False,
        tower: bool = False,
        graph: onnx.ModelProto | None = None,
    ) -> None:
        self.device, self._threads, self._foreign, self.replays = device, threads, foreign, replays
        self._tower = tower
        self._memory = "cuda" if device.provider == CUDA_PROVIDER else "cpu"
        self._weights: SharedWeights | None = None
        self._private: PrivateWeights | None = None
        self._shared: ort.InferenceSession | None = None
        with _loading(graph_path):
            graph = graph or onnx.load(graph_path, load_external_data=False)
            if device.kind == "cuda" and not foreign:
                self._weights = SharedWeights(graph.graph, graph_path.parent, self._memory)
            self._data_folder, self._data_files = _follow_links(graph, graph_path.parent)
            self._graph, self._graph_path = graph.SerializeToString(), graph_path
            if self._weights is None:
                with writers_waiting(self._data_files):
                    self._shared = self._open_privately(graph) if self._memory == "cpu" else self._open()

    def session(self) -> Session:
        """On CUDA each lane has its own, and so its own stream. Elsewhere one serves them all."""
        with _loading(self._graph_path):
            inference = self._shared or self._open()
        return Session(inference, self._memory, self._weights, self._private, replays=self.replays)

    def _open_privately(self, graph: onnx.ModelProto) -> ort.InferenceSession:
        copy = partial(PrivateWeights, graph.graph, self._data_folder, is_optimised=self._foreign)
        self._private = copy(trusts_packing=True)
        inference = self._open()
        if is_any_mapped(self._data_files):
            # This CPU lacks a kernel that repacks some matrix.
            inference = self._private = None
            self._private = copy(trusts_packing=False)
        return inference or self._open()

    def _open(self) -> ort.InferenceSession:
        provider: Any = self.device.provider
        if provider == CUDA_PROVIDER:
            provider = (provider, self._cuda_options())
        inference = ort.InferenceSession(
            self._graph, self._options(), providers=[provider], enable_fallback=False
        )
        if inference.get_providers()[0] != self.device.provider:
            raise DeviceError(
                "ONNX Runtime could not start CUDA: check that the driver supports its CUDA release "
                f"({getattr(ort, 'cuda_version', 'unknown')}), and install the `cuda` extra"
            )
        return inference

    def _cuda_options(self) -> dict[str, object]:
        return {
            "use_tf32": 0,
            "enable_cuda_graph": int(self.replays),
            # By default each lane's arena doubles as it grows, and keeps much that it never uses.
            "arena_extend_strategy": "kSameAsRequested",
            "sdpa_kernel": _FLASH_OR_MEMORY_EFFICIENT if self._tower else 0,
        }

    def _options(self) -> ort.SessionOptions:
        options = ort.SessionOptions()
        options.log_severity_level = _ONLY_FATAL_LOGS
        options.intra_op_num_threads = self._threads if self._memory == "cpu" else 1
        # It would keep a memory plan for every shape it has seen, and each job has its own.
        options.enable_mem_pattern = False
        entries = {
            "session.model_external_initializers_file_folder_path": str(self._data_folder),
            # Threads spin between a run's operators, and sleep as soon as the run ends.
            "session.force_spinning_stop": "1",
        }
        if self._foreign:
            # Folding its casts would widen every 16-bit weight, and double the memory.
            entries["optimization.constant_folding_max_output_size_in_bytes"] = str(2**20)
            # On CUDA, Ollaya's graphs fail in Reshape when buffers are reused.
            options.enable_mem_reuse = self._memory == "cpu"
        elif self._memory == "cpu":
            # Our graphs are fused already; the optimiser would only widen their 16-bit weights.
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        for key, value in entries.items():
            options.add_session_config_entry(key, value)
        if self._private:
            self._private.add_to(options)
        return options


def _follow_links(model: onnx.ModelProto, folder: Path) -> tuple[Path, list[Path]]:
    """ONNX Runtime refuses data that a link takes out of the model's folder, as a blob store's do.

    So each location becomes the real path, under the folder that holds them all. Returns it, and them.
    """
    locations: Sequence[onnx.StringStringEntryProto] = [
        entry
        for tensor in model.graph.initializer
        for entry in tensor.external_data
        if entry.key == "location"
    ]
    real: Mapping[str, Path] = {
        name: (folder / name).resolve() for name in {entry.value for entry in locations}
    }
    common = Path(os.path.commonpath([path.parent for path in real.values()] or [folder]))
    for entry in locations:
        entry.value = real[entry.value].relative_to(common).as_posix()
    return common, [*real.values()]


@contextmanager
def _loading(graph_path: Path) -> Iterator[None]:
    try:
        yield
    except NimbleError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise ModelError(f"ONNX Runtime could not load {graph_path}: {error}") from error
