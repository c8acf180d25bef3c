"""Streams tensors into the file of weights that a graph points into."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper

from nimble_worker.checkpoints.tensors import Floats
from nimble_worker.core.errors import ModelError

WEIGHTS_FILE = "weights.bin"
INT8_BLOCK = 32

# What CUDA's own allocations have, and its fastest kernels expect.
_ALIGNMENT = 256

Blocks = Callable[[], Iterable[NDArray[Any]]]


@dataclass(frozen=True)
class _Tensor:
    offset: int
    blocks: Blocks


class WeightsFile:
    """Tensors get their places first and are written later, so a faulty checkpoint fails early."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._tensors: list[_Tensor] = []
        self.size = 0

    def add(self, name: str, dtype: Any, shape: Sequence[int], blocks: Blocks) -> TensorProto:
        dtype = np.dtype(dtype)
        offset = -(-self.size // _ALIGNMENT) * _ALIGNMENT
        length = prod(shape) * dtype.itemsize
        self._tensors.append(_Tensor(offset, lambda: (_narrowed(name, block, dtype) for block in blocks())))
        self.size = offset + length
        tensor = TensorProto(name=name, data_type=helper.np_dtype_to_tensor_dtype(dtype), dims=shape)
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in (("location", self.name), ("offset", offset), ("length", length)):
            tensor.external_data.add(key=key, value=str(value))
        return tensor

    def write(self, file: BinaryIO, on_written: Callable[[int], None]) -> str:
        """Returns the SHA-256 of what was written."""
        digest = hashlib.sha256()
        for tensor in self._tensors:
            for data in _padded(tensor.offset - file.tell(), tensor.blocks()):
                file.write(data)
                digest.update(data)
                on_written(file.tell())
        return digest.hexdigest()


def quantized(rows: Floats) -> tuple[NDArray[np.uint8], Floats]:
    """Each run of INT8_BLOCK inputs as bytes centred on 128, and its scale: MatMulNBits' form."""
    blocks = np.pad(rows, ((0, 0), (0, -rows.shape[1] % INT8_BLOCK))).reshape(len(rows), -1, INT8_BLOCK)
    scales = np.abs(blocks).max(axis=2) / np.float32(127)
    steps = np.rint(blocks / np.where(scales == 0, np.float32(1), scales)[..., None])
    return (steps + 128).astype(np.uint8), scales


def _padded(padding: int, blocks: Iterable[NDArray[Any]]) -> Iterator[bytes | memoryview]:
    yield bytes(padding)
    for block in blocks:
        yield np.ascontiguousarray(block).reshape(-1).view(np.uint8).data


def _narrowed(name: str, block: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    try:
        with np.errstate(over="raise"):
            return block.astype(dtype, copy=False)
    except FloatingPointError:
        raise ModelError(f"{name} holds a value too large for {dtype}; use --precision fp32") from None
