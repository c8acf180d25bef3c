"""Finds the device to run on, and says what is missing when CUDA cannot be had."""

import contextlib
import io
from dataclasses import dataclass, replace
from typing import Literal

import onnxruntime

from nimble_worker.core.errors import DeviceError
from nimble_worker.core.logs import log
from nimble_worker.engine.cpu import cpu_model
from nimble_worker.engine.cuda_driver import compute_capability, describe_gpu, newest_cuda
from nimble_worker.engine.cuda_libraries import installed_kernels, load_libraries

CPU_PROVIDER, CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"


@dataclass(frozen=True)
class Device:
    """`kind` selects the graph's wiring, and `provider` what executes it.

    `libraries` has the releases of those besides ONNX Runtime that can move an answer's bits.
    """

    kind: Literal["cpu", "cuda"]
    model: str
    provider: str = CPU_PROVIDER
    memory_bytes: int = 0
    libraries: str = ""


def choose_device(wanted: str) -> Device:
    cpu = Device("cpu", cpu_model())
    if wanted == "cpu":
        return cpu
    gpu = None
    try:
        gpu = _first_gpu()
        libraries = _load_runtime()
        _check_kernels(gpu)
    except DeviceError as error:
        if wanted == "cuda":
            raise DeviceError(f"device: the flags or the model's folder ask for CUDA, but {error}") from error
        if gpu:
            log.warning("this machine has a GPU, but the CPU will be used", gpu=gpu.model, reason=str(error))
        return cpu
    return replace(gpu, libraries=libraries)


def _first_gpu() -> Device:
    name, memory = describe_gpu()
    return Device("cuda", name, CUDA_PROVIDER, memory)


def _load_runtime() -> str:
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
    # A build that does not state its CUDA release gives no names to look for.
    return load_libraries(needed) if needed else ""


def _check_kernels(gpu: Device) -> None:
    card, kernels = compute_capability(), installed_kernels()
    # If they cannot be listed, the known-answer test still finds such a card.
    if kernels and not any(built.run_on(card) for built in kernels):
        listed = ", ".join(f"{number / 10:.1f}" for number in sorted({built.capability for built in kernels}))
        raise DeviceError(
            f"{gpu.model} has compute capability {card / 10:.1f}, and this ONNX Runtime has kernels only "
            f"for {listed}: use another card, or build ONNX Runtime for this one"
        )
