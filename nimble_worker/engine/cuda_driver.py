"""The few calls that we make to NVIDIA's driver ourselves, all on the first GPU."""

import ctypes
import sys
import weakref
from functools import cache
from pathlib import Path

from nimble_worker.core.errors import DeviceError

_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_OUT_OF_MEMORY = 2
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
_UPLOAD_CHUNK = 2**26


def describe_gpu() -> tuple[str, int]:
    """Its name, and its memory in bytes."""
    name, memory = ctypes.create_string_buffer(256), ctypes.c_size_t()
    _call("cuDeviceGetName", name, len(name), _gpu())
    _call("cuDeviceTotalMem_v2", ctypes.byref(memory), _gpu())
    return name.value.decode(), memory.value


def compute_capability() -> int:
    """86 for 8.6."""
    major, minor = ctypes.c_int(), ctypes.c_int()
    _call("cuDeviceGetAttribute", ctypes.byref(major), _CAPABILITY_MAJOR, _gpu())
    _call("cuDeviceGetAttribute", ctypes.byref(minor), _CAPABILITY_MINOR, _gpu())
    return 10 * major.value + minor.value


def newest_cuda() -> int:
    """The latest major release of CUDA that the driver can run."""
    version = ctypes.c_int()
    _call("cuDriverGetVersion", ctypes.byref(version))
    return version.value // 1000


def gpu_memory_in_use() -> int:
    """In bytes, by every process."""
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    _call("cuCtxSetCurrent", _context())
    _call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    return total.value - free.value


class UploadedFile:
    """A file's bytes in the GPU's memory, for as long as this object lives.

    ONNX Runtime's own allocator for such tensors grows by doubling and never gives memory back.
    """

    def __init__(self, path: Path) -> None:
        address = ctypes.c_uint64()
        _call("cuCtxSetCurrent", _context())
        _call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(path.stat().st_size))
        self.address = address.value
        # At exit the driver frees everything, perhaps before this would.
        weakref.finalize(self, _free, address).atexit = False
        with path.open("rb") as file:
            while chunk := file.read(_UPLOAD_CHUNK):
                place = ctypes.c_uint64(self.address + file.tell() - len(chunk))
                _call("cuMemcpyHtoD_v2", place, chunk, ctypes.c_size_t(len(chunk)))
        # A copy may return before it has arrived, and the lanes' streams would not wait for it.
        _call("cuCtxSynchronize")


def _free(address: ctypes.c_uint64) -> None:
    _call("cuCtxSetCurrent", _context())
    _call("cuMemFree_v2", address)


def _gpu() -> ctypes.c_int:
    handle = ctypes.c_int()
    _call("cuDeviceGet", ctypes.byref(handle), 0)
    return handle


@cache
def _context() -> ctypes.c_void_p:
    """The primary one, which ONNX Runtime uses too."""
    context = ctypes.c_void_p()
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), _gpu())
    return context


@cache
def _driver() -> ctypes.CDLL:
    try:
        driver = ctypes.CDLL(_LIBRARY)
    except OSError:
        raise DeviceError(
            f"no NVIDIA driver was found ({_LIBRARY}); in a container, pass the GPU in"
        ) from None
    if status := driver.cuInit(0):
        raise DeviceError(
            f"the NVIDIA driver offers no GPU (error {status}); check nvidia-smi and CUDA_VISIBLE_DEVICES"
        )
    return driver


def _call(function: str, *arguments: object) -> None:
    status = getattr(_driver(), function)(*arguments)
    if status == _OUT_OF_MEMORY:
        # An agent knows this fault by its first words, and then frees the old model before the new one.
        raise DeviceError(
            "out of memory: the GPU has too little free memory for this model; --precision int8 needs less"
        )
    if status:
        raise DeviceError(f"the NVIDIA driver failed: {function} gave error {status}")
