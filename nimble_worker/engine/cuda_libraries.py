"""What is installed for CUDA: the releases of NVIDIA's libraries, and the cards that have kernels."""

import ctypes
import mmap
import struct
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import onnxruntime

from nimble_worker.core.errors import DeviceError

INSTALL_THE_EXTRA = "install the `cuda` extra, as in pip install '.[cuda]'"

_IS_WINDOWS = sys.platform == "win32"
# ONNX Runtime falls back to the name without a release.
_CUDNN_NAMES = ("cudnn64_9.dll",) if _IS_WINDOWS else ("libcudnn.so.9", "libcudnn.so")
_PROVIDER = "onnxruntime_providers_cuda.dll" if _IS_WINDOWS else "libonnxruntime_providers_cuda.so"

# nvcc's container for one source file's kernels: a magic number, a version, and its header's size.
_FATBIN = struct.pack("<IHH", 0xBA55ED50, 1, 16)
_FATBIN_HEADER = struct.Struct("<8xQ")
_FATBIN_ENTRY = struct.Struct("<H2xIQ12xI")
_PTX = 1


@dataclass(frozen=True, order=True)
class Kernels:
    """Those built for one compute capability, written 86 for 8.6."""

    capability: int
    is_ptx: bool

    def run_on(self, card: int) -> bool:
        """Machine code runs on later cards of its own generation, and PTX on any later card."""
        return self.capability <= card and (self.is_ptx or self.capability // 10 == card // 10)


def load_libraries(cuda: int) -> str:
    """Returns the releases of those that can move an answer's bits. Not every graph needs cuDNN."""
    if not _IS_WINDOWS:
        _require(f"libcudart.so.{cuda}")
        _require("libcurand.so.10")
    cublas = _require(f"cublas64_{cuda}.dll" if _IS_WINDOWS else f"libcublas.so.{cuda}")
    parts = [ctypes.c_int() for _ in ("major", "minor", "patch")]
    for index, part in enumerate(parts):
        cublas.cublasGetProperty(index, ctypes.byref(part))
    return f"cuBLAS {'.'.join(str(part.value) for part in parts)}, {_cudnn_release()}"


@cache
def installed_kernels() -> frozenset[Kernels]:
    """Read from the provider itself, as each platform and release has its own. Empty if it cannot be."""
    try:
        with (
            (Path(onnxruntime.__file__).parent / "capi" / _PROVIDER).open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as binary,
        ):
            return frozenset(_kernels_in(binary))
    except (OSError, ValueError, struct.error):
        return frozenset()


def _kernels_in(binary: mmap.mmap) -> Iterator[Kernels]:
    end = 0
    while (start := binary.find(_FATBIN, end)) >= 0:
        entry = start + _FATBIN_HEADER.size
        end = entry + _FATBIN_HEADER.unpack_from(binary, start)[0]
        while entry < end:
            kind, header_size, size, capability = _FATBIN_ENTRY.unpack_from(binary, entry)
            if header_size < _FATBIN_ENTRY.size:
                raise ValueError("not a fatbin's entry")
            yield Kernels(capability, kind == _PTX)
            entry += header_size + size


def _cudnn_release() -> str:
    for name in _CUDNN_NAMES:
        if cudnn := _load(name):
            cudnn.cudnnGetVersion.restype = ctypes.c_size_t
            number = cudnn.cudnnGetVersion()
            return f"cuDNN {number // 10_000}.{number // 100 % 100}.{number % 100}"
    return "no cuDNN"


def _require(name: str) -> ctypes.CDLL:
    if library := _load(name):
        return library
    raise DeviceError(f"{name} is missing: {INSTALL_THE_EXTRA}")


def _load(name: str) -> ctypes.CDLL | None:
    try:
        # On Windows, this mode searches PATH, as ONNX Runtime does.
        return ctypes.CDLL(name, winmode=0)
    except OSError:
        return None
