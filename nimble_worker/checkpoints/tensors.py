"""A checkpoint's tensors, read a few rows at a time so that converting one takes little memory."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from nimble_worker.core.errors import CorruptModelError, ModelError

Floats = NDArray[np.float32]

_BLOCK_ELEMENTS = 2**20
_STORED_TYPES: dict[str, Any] = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}


@dataclass(frozen=True)
class Matrix:
    """A weight of shape [outputs, inputs], not read until it is written out."""

    name: str
    spans: tuple[range, ...]
    width: int
    read: Callable[[range], Floats]
    stored_as: Any = np.float32
    bias: Floats | None = None

    @property
    def height(self) -> int:
        return sum(map(len, self.spans))

    def select(self, spans: Iterable[range]) -> "Matrix":
        """Those rows of a whole matrix, in that order."""
        spans = tuple(spans)
        bias = None if self.bias is None else self.bias[[row for span in spans for row in span]]
        return replace(self, spans=spans, bias=bias)

    def blocks(self) -> Iterator[Floats]:
        step = max(1, _BLOCK_ELEMENTS // self.width)
        for span in self.spans:
            for start in range(0, len(span), step):
                yield self.read(span[start : start + step])


class Checkpoint(Protocol):
    """The caller states each shape that the config implies, and a tensor of another is refused."""

    def __contains__(self, name: str) -> bool: ...

    def matrix(self, name: str, height: int, width: int) -> Matrix: ...

    def array(self, name: str, *shape: int) -> Floats: ...


def canonical_name(name: str) -> str:
    """Drops the level under which a checkpoint may nest its text model, or its vision tower."""
    name = name.replace("model.language_model.", "model.", 1)
    return name.replace("vision_tower.vision_model.", "vision_tower.", 1)


@dataclass(frozen=True)
class _Entry:
    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: str


class SafetensorsCheckpoint:
    def __init__(self, paths: Sequence[Path]) -> None:
        self._entries: dict[str, _Entry] = {}
        for path in paths:
            # The library reports any file that it cannot open as missing.
            path.open("rb").close()
            try:
                with safe_open(path, "numpy") as file:
                    for key in file.keys():  # noqa: SIM118 (not a dict)
                        view = file.get_slice(key)
                        entry = _Entry(path, key, tuple(view.get_shape()), view.get_dtype())
                        self._entries[canonical_name(key)] = entry
            except (SafetensorError, OSError) as error:
                raise CorruptModelError(f"{path} is not a whole safetensors file: {error}") from error

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: entry.shape for name, entry in self._entries.items()}

    def matrix(self, name: str, height: int, width: int) -> Matrix:
        entry = self._entry(name, (height, width))
        return Matrix(
            name, (range(height),), width, lambda rows: _read(entry, rows), _STORED_TYPES[entry.dtype]
        )

    def array(self, name: str, *shape: int) -> Floats:
        return _read(self._entry(name, shape), range(shape[0]))

    def _entry(self, name: str, shape: tuple[int, ...]) -> _Entry:
        entry = self._entries.get(name)
        if entry is None:
            raise CorruptModelError(f"the checkpoint has no tensor {name}")
        if entry.dtype not in _STORED_TYPES:
            raise ModelError(f"{name} is stored as {entry.dtype}; only F32, F16 and BF16 can be read")
        if entry.shape != shape:
            raise CorruptModelError(
                f"{name} has the shape {list(entry.shape)}, where {list(shape)} is needed"
            )
        return entry


def _read(entry: _Entry, rows: range) -> Floats:
    # Opened anew each time: an open file is mapped, and every page read would stay resident.
    with safe_open(entry.path, "numpy") as file:
        return np.asarray(file.get_slice(entry.key)[rows.start : rows.stop], dtype=np.float32)


class RandomCheckpoint:
    """Any shapes, filled with seeded noise: a model's speed and memory without its download."""

    def __contains__(self, name: str) -> bool:
        return not name.endswith(".bias")

    def matrix(self, name: str, height: int, width: int) -> Matrix:
        def read(rows: range) -> Floats:
            return _noise(f"{name}:{rows.start}", (len(rows), width), 0.02)

        return Matrix(name, (range(height),), width, read, ml_dtypes.bfloat16)

    def array(self, name: str, *shape: int) -> Floats:
        return _noise(name, shape, 0.3)


def _noise(seed: str, shape: tuple[int, ...], deviation: float) -> Floats:
    uniform = np.random.default_rng(zlib.crc32(seed.encode())).random(shape, dtype=np.float32)
    return (uniform - np.float32(0.5)) * np.float32(deviation * 12**0.5)
