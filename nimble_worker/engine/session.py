"""One lane's handle on a loaded graph. Only its own lane may use it."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from nimble_worker.core.errors import ScoringError, UnavailableError
from nimble_worker.engine.private_weights import PrivateWeights
from nimble_worker.engine.shared_weights import SharedWeights
from nimble_worker.prompts.plan import Tree

Tensor: TypeAlias = ort.OrtValue
Feed = Mapping[str, NDArray[Any]]

_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
# Operators read these on the host, so a recording fixes their values: they are part of its shape.
_HOST_INPUTS = ("split", "length_bounds")
_MOST_RECORDINGS = 256


class Interrupt:
    """Lets another thread stop a job: between operators on a CPU, between runs on a GPU."""

    def __init__(self) -> None:
        self.options = ort.RunOptions()
        self.forget()

    def forget(self) -> None:
        """A ticket keeps its interrupt, which must not keep the job or the lane."""
        # A runner calls it where the lane holds nothing of the job, so that others may run there first.
        self.give_way: Callable[[], None] = lambda: None
        # The trees on the device now, if the runner tells. They show whose job a hang is.
        self.running: Sequence[Tree] = ()

    @classmethod
    def for_trial(cls) -> "Interrupt":
        """After its runs a CPU's spare memory goes back to the system; a GPU's stays reserved."""
        trial = cls()
        trial.options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        return trial

    def set(self) -> None:
        self.options.terminate = True

    def check(self) -> None:
        if self.options.terminate:
            raise UnavailableError("the job was cancelled")


@dataclass(frozen=True)
class _Recording:
    """A CUDA graph replays fixed addresses, so its inputs and its output stay where they are."""

    binding: ort.IOBinding
    options: ort.RunOptions
    inputs: Mapping[str, Tensor]
    logits: Tensor


class Session:
    def __init__(
        self,
        inference: ort.InferenceSession,
        memory: str,
        weights: SharedWeights | None,
        private: PrivateWeights | None,
        *,
        replays: bool,
    ) -> None:
        self._inference, self._memory, self._weights, self._replays = inference, memory, weights, replays
        self._private = private
        self._inputs = {value.name: value for value in inference.get_inputs()}
        self._binding = self._new_binding()
        self._recordings: dict[Hashable, _Recording] = {}

    def takes(self, name: str) -> bool:
        return name in self._inputs

    def input_shape(self, name: str) -> list[Any]:
        """A free dimension is given by its name."""
        return list(self._inputs[name].shape)

    def zeros(self, prefix: str, **sizes: int) -> dict[str, Tensor]:
        """A zeroed tensor on the device for each input so named. `sizes` gives its free dimensions."""
        arrays = {
            name: np.zeros([sizes.get(size, size) for size in value.shape], _TYPES[value.type])
            for name, value in self._inputs.items()
            if name.startswith(prefix)
        }
        return {name: self.on_device(array) for name, array in arrays.items()}

    def run(
        self,
        feed: Feed,
        interrupt: Interrupt,
        *,
        held: Mapping[str, Tensor] | None = None,
        in_place: Mapping[str, Tensor] | None = None,
        keep: Sequence[str] = (),
        output: str = "logits",
    ) -> tuple[NDArray[np.float32], list[Tensor]]:
        """Returns `output` on the host, and those named in `keep` on the device.

        `held` are inputs that are on the device already; `in_place` are outputs written into such.
        """
        binding = self._binding
        if self._private:
            self._private.fetch_rows(feed)
        with _running(interrupt):
            binding.clear_binding_outputs()
            binding.bind_output(output, "cpu")
            for name in keep:
                binding.bind_output(name, self._memory)
            self._bind(binding, feed, held or {}, in_place or {})
            self._inference.run_with_iobinding(binding, self._options(interrupt))
            logits, *kept = binding.get_outputs()[: 1 + len(keep)]
            return np.array(logits.numpy()), kept

    def replay(
        self,
        start: Hashable,
        feed: Feed,
        interrupt: Interrupt,
        held: Mapping[str, Tensor],
        in_place: Mapping[str, Tensor],
        rows: int,
    ) -> NDArray[np.float32]:
        """`run`, as a CUDA graph recorded for this shape. `start` identifies the `held` tensors."""
        feed = {name: array for name, array in feed.items() if name in self._inputs}
        shape = (start, *(a.tobytes() if name in _HOST_INPUTS else a.shape for name, a in feed.items()))
        if shape not in self._recordings and len(self._recordings) >= _MOST_RECORDINGS:
            return self.run(feed, interrupt, held=held, in_place=in_place)[0]
        with _running(interrupt):
            if shape not in self._recordings:
                self._recordings[shape] = self._record(feed, held, in_place, rows)
            recording = self._recordings[shape]
            for name, tensor in recording.inputs.items():
                tensor.update_inplace(feed[name])
            recording.binding.synchronize_inputs()
            self._inference.run_with_iobinding(recording.binding, recording.options)
            return np.array(recording.logits.numpy())

    def _record(
        self, feed: Feed, held: Mapping[str, Tensor], in_place: Mapping[str, Tensor], rows: int
    ) -> _Recording:
        inputs = {
            name: self.on_device(array.copy()) for name, array in feed.items() if name not in _HOST_INPUTS
        }
        logits = self.on_device(np.zeros((rows, self._inference.get_outputs()[-1].shape[1]), np.float32))
        binding, options = self._new_binding(), ort.RunOptions()
        on_host = {name: array for name, array in feed.items() if name in _HOST_INPUTS}
        self._bind(binding, on_host, {**held, **inputs}, {**in_place, "logits": logits})
        options.add_run_config_entry("gpu_graph_id", str(len(self._recordings) + 1))
        return _Recording(binding, options, inputs, logits)

    def _new_binding(self) -> ort.IOBinding:
        binding = self._inference.io_binding()
        if self._weights:
            self._weights.bind(binding)
        return binding

    def _bind(
        self, binding: ort.IOBinding, feed: Feed, held: Mapping[str, Tensor], in_place: Mapping[str, Tensor]
    ) -> None:
        for name, array in feed.items():
            # A model need not have every kind of layer.
            if name in self._inputs:
                binding.bind_cpu_input(name, array)
        for name, tensor in held.items():
            binding.bind_ortvalue_input(name, tensor)
        for name, tensor in in_place.items():
            binding.bind_ortvalue_output(name, tensor)

    def _options(self, interrupt: Interrupt) -> ort.RunOptions:
        if self._memory == "cpu":
            return interrupt.options
        options = ort.RunOptions()
        if self._replays:
            options.add_run_config_entry("gpu_graph_id", "-1")  # not to be recorded
        return options

    def on_device(self, array: NDArray[Any]) -> Tensor:
        return ort.OrtValue.ortvalue_from_numpy(array, self._memory, 0)


@contextmanager
def _running(interrupt: Interrupt) -> Iterator[None]:
    interrupt.check()
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors share no base class
        interrupt.check()
        raise ScoringError(f"the run failed on the device: {error}", retryable=True) from error
