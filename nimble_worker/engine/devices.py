"""Finds the device to run on, and says what is missing when CUDA cannot be had."""

import contextlib
import ctypes
import io
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

import onnxruntime

from nimble_worker.decisions.errors import DeviceError
from nimble_worker.engine.cpu import cpu_model
from nimble_worker.logs import log

CPU_PROVIDER, CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"

_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_INSTALL_LIBRARIES = "install the `cuda` extra (pip install '.[cuda]' in a clone)"


@dataclass(frozen=True)
class Device:
    """`kind` selects the graph's wiring, and `provider` what executes it."""

    kind: Literal["cpu", "cuda"]
    model: str
    provider: str = CPU_PROVIDER
    memory_bytes: int = 0


def choose_device(wanted: str) -> Device:
    cpu = Device("cpu", cpu_model())
    if wanted == "cpu":
        return cpu
    gpu = None
    try:
        gpu = _first_gpu()
        _check_runtime()
    except DeviceError as error:
        if wanted == "cuda":
            raise DeviceError(f"device: CUDA was asked for, but {error}") from error
        if gpu:
            log.warning("this machine has a GPU, but the CPU will be used", gpu=gpu.model, reason=str(error))
        return cpu
    return gpu


def gpu_memory_in_use() -> int:
    """Bytes in use on the first GPU, by every process."""
    driver, context = _driver(), ctypes.c_void_p()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    _call(driver, "cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    _call(driver, "cuCtxSetCurrent", context)
    _call(driver, "cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    return total.value - free.value


def _first_gpu() -> Device:
    driver = _driver()
    handle, name, memory = ctypes.c_int(), ctypes.create_string_buffer(256), ctypes.c_size_t()
    _call(driver, "cuDeviceGet", ctypes.byref(handle), 0)
    _call(driver, "cuDeviceGetName", name, len(name), handle)
    _call(driver, "cuDeviceTotalMem_v2", ctypes.byref(memory), handle)
    return Device("cuda", name.value.decode(), CUDA_PROVIDER, memory.value)


@cache
def _driver() -> ctypes.CDLL:
    try:
        driver = ctypes.CDLL(_DRIVER)
    except OSError:
        raise DeviceError(
            f"no NVIDIA driver was found ({_DRIVER}); in a container, pass the GPU in"
        ) from None
    _call(driver, "cuInit", 0)
    return driver


def _call(driver: ctypes.CDLL, function: str, *arguments: object) -> None:
    if status := getattr(driver, function)(*arguments):
        raise DeviceError(
            f"the NVIDIA driver offers no usable GPU ({function} gave error {status}); "
            "check nvidia-smi and CUDA_VISIBLE_DEVICES"
        )


def _check_runtime() -> None:
    if CUDA_PROVIDER not in onnxruntime.get_available_providers():
        raise DeviceError(
            "this ONNX Runtime has no CUDA support: uninstall onnxruntime, and reinstall onnxruntime-gpu"
        )
    # It prints what it could not load, and standard output is for results.
    with contextlib.redirect_stdout(io.StringIO()):
        onnxruntime.preload_dlls()
    if sys.platform == "linux" and (missing := _missing_library()):
        raise DeviceError(f"a CUDA library is missing ({missing}): {_INSTALL_LIBRARIES}")


def _missing_library() -> str | None:
    """Asks the loader for each library that the CUDA provider names, without starting the provider."""
    provider = Path(onnxruntime.__file__).with_name("capi") / "libonnxruntime_providers_cuda.so"
    major = str(getattr(onnxruntime, "cuda_version", "")).partition(".")[0]
    if not provider.exists() or not major:
        return None
    for library in ("libcudart", "libcublasLt", "libcublas"):
        try:
            ctypes.CDLL(f"{library}.so.{major}")
        except OSError:
            return f"{library}.so.{major}"
    return None
