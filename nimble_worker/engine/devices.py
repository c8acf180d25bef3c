"""Finds the device to run on, and says what is missing when CUDA cannot be had."""

import contextlib
import ctypes
import io
import sys
from dataclasses import dataclass
from typing import Literal

import onnxruntime

from nimble_worker.decisions.errors import DeviceError
from nimble_worker.engine.cpu import cpu_model
from nimble_worker.engine.cuda_driver import describe_gpu, newest_cuda
from nimble_worker.logs import log

CPU_PROVIDER, CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"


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
            raise DeviceError(f"device: the flags or the model's folder ask for CUDA, but {error}") from error
        if gpu:
            log.warning("this machine has a GPU, but the CPU will be used", gpu=gpu.model, reason=str(error))
        return cpu
    return gpu


def _first_gpu() -> Device:
    name, memory = describe_gpu()
    return Device("cuda", name, CUDA_PROVIDER, memory)


def _check_runtime() -> None:
    if CUDA_PROVIDER not in onnxruntime.get_available_providers():
        raise DeviceError(
            "this ONNX Runtime has no CUDA support: uninstall onnxruntime, and reinstall onnxruntime-gpu"
        )
    needed = int(str(getattr(onnxruntime, "cuda_version", 0)).partition(".")[0] or 0)
    if newest_cuda() < needed:
        raise DeviceError(f"the NVIDIA driver runs CUDA {newest_cuda()}, and {needed} is needed: update it")
    # It prints what it could not load, and standard output is for results.
    with contextlib.redirect_stdout(io.StringIO()):
        onnxruntime.preload_dlls()
    if sys.platform == "linux" and needed:
        for library in (f"libcudart.so.{needed}", f"libcublas.so.{needed}", "libcurand.so.10"):
            try:
                ctypes.CDLL(library)
            except OSError:
                raise DeviceError(
                    f"{library} is missing: install the `cuda` extra, as in pip install '.[cuda]'"
                ) from None
