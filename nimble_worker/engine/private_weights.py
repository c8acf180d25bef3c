"""A CPU's weights in the process's own memory, so that nothing done to their file can move an answer.

ONNX Runtime would map the file: a write to it then changes the answers, and cutting it kills the process.
"""

import mmap
import signal
import sys
import threading
import weakref
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, TensorProto, helper
from onnx.external_data_helper import ExternalDataInfo

from nimble_worker.core.errors import FilesChangedError

# ONNX Runtime repacks these products' matrices at load, and then lets go of the file's.
_PACKING = ("Gemm", "MatMul", "MatMulIntegerToFloat", "MatMulNBits")
_PACKED_TYPES = (TensorProto.FLOAT, TensorProto.INT8, TensorProto.UINT8)
# Operators that only pass values on, and the inputs that those come from.
_PASSING = {"Reshape": slice(1), "Split": slice(1), "Where": slice(1, 3), "Concat": slice(None)}
_BLOCK_BYTES = 2**15
_FEWEST_TABLE_BLOCKS = 64


class _Stored:
    """A tensor's place in its file, and memory for it that costs nothing until it is written."""

    def __init__(self, tensor: TensorProto, folder: Path) -> None:
        place = ExternalDataInfo(tensor)
        self.path, self.offset = folder / place.location, place.offset or 0
        size = _element_bytes(tensor)
        self.memory = mmap.mmap(-1, size * prod(tensor.dims), access=mmap.ACCESS_COPY)
        self.array = np.frombuffer(self.memory, f"i{size}").reshape(tensor.dims)
        self.value = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(self.array, tensor.data_type)

    def read(self) -> None:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            if file.readinto(self.memory) != len(self.memory):
                raise EOFError(f"{self.path} is cut short")


class _Table:
    """Embeddings, of which jobs use few. A block is read on first use, and must be what it was at load."""

    def __init__(self, stored: _Stored, inputs: Iterable[str]) -> None:
        self._stored, self.inputs = stored, tuple(inputs)
        if sys.platform == "linux":
            with suppress(OSError):  # this kernel has no huge pages
                stored.memory.madvise(mmap.MADV_NOHUGEPAGE)
        # The open file outlasts its name.
        self._file = stored.path.open("rb")
        weakref.finalize(self, self._file.close)
        self._block_rows = max(1, _BLOCK_BYTES // stored.array[0].nbytes)
        starts = range(0, len(stored.array), self._block_rows)
        self._checksums = [zlib.crc32(self._read(start)) for start in starts]
        self._has_row = np.zeros(len(stored.array), bool)
        self._lock = threading.Lock()

    def fetch(self, ids: NDArray[Any]) -> None:
        if self._has_row.take(ids, mode="wrap").all():
            return
        with self._lock:
            rows = ids.ravel() % len(self._has_row)
            for block in {*(rows[~self._has_row[rows]] // self._block_rows).tolist()}:
                start = block * self._block_rows
                try:
                    data = self._read(start)
                except OSError as error:
                    raise self._changed(f"cannot be read ({error.strerror})") from error
                if zlib.crc32(data) != self._checksums[block]:
                    raise self._changed("has changed since the model was loaded")
                at = start * self._stored.array[0].nbytes
                self._stored.memory[at : at + len(data)] = data
                self._has_row[start : start + self._block_rows] = True

    def _changed(self, how: str) -> FilesChangedError:
        return FilesChangedError(f"{self._stored.path} {how}; load the model again, then send the job again")

    def _read(self, start: int) -> bytes:
        self._file.seek(self._stored.offset + start * self._stored.array[0].nbytes)
        return self._file.read(self._stored.array[start : start + self._block_rows].nbytes)


class PrivateWeights:
    """A session holds bare addresses, so whoever keeps one must keep this too.

    `is_optimised` says that ONNX Runtime may rewrite the graph, so that no table's use is known.
    With `trusts_packing`, the matrices that it should repack are left to it.
    """

    def __init__(self, graph: GraphProto, folder: Path, *, is_optimised: bool, trusts_packing: bool) -> None:
        uses = defaultdict[str, list[tuple[NodeProto, int]]](list)
        for node in graph.node:
            for position, name in enumerate(node.input):
                uses[name].append((node, position))
        self._stored = {
            tensor.name: _Stored(tensor, folder)
            for tensor in graph.initializer
            if _is_plain(tensor) and not (trusts_packing and _is_packed(tensor, uses[tensor.name]))
        }
        makers = {output: node for node in graph.node for output in node.output}
        inputs = {value.name for value in graph.input}
        tables: dict[str, set[str]] = {}
        for name, stored in self._stored.items():
            if not is_optimised and _is_table(stored, uses[name]):
                sources = {source for node, _ in uses[name] for source in _sources(node.input[1], makers)}
                if sources <= inputs | self._stored.keys():
                    tables[name] = sources
                    continue
            stored.read()
        self._tables = [_Table(self._stored[name], sources & inputs) for name, sources in tables.items()]
        for table, sources in zip(self._tables, tables.values(), strict=True):
            for constant in sources - inputs:
                table.fetch(self._stored[constant].array)

    def add_to(self, options: ort.SessionOptions) -> None:
        for name, stored in self._stored.items():
            options.add_initializer(name, stored.value)

    def fetch_rows(self, feed: Mapping[str, NDArray[Any]]) -> None:
        """Before each run."""
        for table in self._tables:
            for name in table.inputs:
                table.fetch(feed[name])


def _element_bytes(tensor: TensorProto) -> int:
    return int(helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize)


def _is_plain(tensor: TensorProto) -> bool:
    """In a file, not empty, and with whole bytes for each element, as an array needs."""
    size = _element_bytes(tensor) * prod(tensor.dims)
    return bool(tensor.external_data and size) and ExternalDataInfo(tensor).length in (None, size)


def _is_packed(tensor: TensorProto, uses: Iterable[tuple[NodeProto, int]]) -> bool:
    return tensor.data_type in _PACKED_TYPES and all(n.op_type in _PACKING and at == 1 for n, at in uses)


def _is_table(stored: _Stored, uses: Iterable[tuple[NodeProto, int]]) -> bool:
    return len(stored.memory) >= _FEWEST_TABLE_BLOCKS * _BLOCK_BYTES and all(
        node.op_type == "Gather" and at == 0 and not any(axis.i for axis in node.attribute)
        for node, at in uses
    )


def _sources(value: str, makers: Mapping[str, NodeProto]) -> Iterator[str]:
    """The values of which each element of `value` is a copy."""
    if (node := makers.get(value)) and node.op_type in _PASSING:
        for passed in node.input[_PASSING[node.op_type]]:
            yield from _sources(passed, makers)
    else:
        yield value


def is_any_mapped(paths: Iterable[Path]) -> bool:
    """False where the system does not tell."""
    with suppress(OSError):
        mappings = Path("/proc/self/maps").read_bytes()
        return any(b" %b\n" % bytes(path) in mappings for path in paths)
    return False


@contextmanager
def writers_waiting(paths: Iterable[Path]) -> Iterator[None]:
    """For the moments in which a load maps the files. Linux grants such a lease to a file's owner."""
    with ExitStack() as leases:
        if sys.platform == "linux":
            import fcntl

            for path in paths:
                with suppress(OSError):
                    file = leases.enter_context(path.open("rb"))
                    # The usual notice of a waiting writer, SIGIO, would end the process.
                    fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
                    fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        yield
