"""NVIDIA's driver and CUDA's libraries. Only the paths without a GPU have run on real hardware."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from nimble_worker.core.errors import DeviceError
from nimble_worker.doctor.findings import Finding, fault, gigabytes, ok, skipped, warning
from nimble_worker.engine import cuda_driver

if TYPE_CHECKING:
    from nimble_worker.core.settings import ModelSettings
    from nimble_worker.engine.devices import Device

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CONTROLLER = "0x10de", "0x03"
_GET_A_GPU = (
    "install NVIDIA's driver until `nvidia-smi` lists the GPU, check CUDA_VISIBLE_DEVICES, "
    "and in a container pass the GPU in; or use --device cpu"
)


def check_driver(wanted: str) -> Finding:
    """It needs no ONNX Runtime."""
    if wanted == "cpu":
        return skipped("driver", "the CPU is asked for")
    try:
        (name, memory), cuda = cuda_driver.describe_gpu(), cuda_driver.newest_cuda()
    except DeviceError as error:
        problem = str(error).partition("; ")[0]
        if wanted == "cuda":
            return fault("driver", f"CUDA is asked for, but {problem}", _GET_A_GPU)
        if _has_nvidia_card():
            return warning("driver", f"this machine has an NVIDIA card, but {problem}", _GET_A_GPU)
        return skipped("driver", "this machine has no NVIDIA GPU")
    return ok("driver", f"{name} with {gigabytes(memory)}, for CUDA up to {cuda}")


def check_libraries() -> Finding:
    """By the very test that a worker makes."""
    from nimble_worker.engine.devices import choose_device

    try:
        libraries = choose_device("cuda").libraries
    except DeviceError as error:
        problem, _, repair = str(error.__cause__ or error).partition(": ")
        return fault("cuda", problem, repair or "install the `cuda` extra")
    return ok("cuda", f"ONNX Runtime has CUDA support, and its libraries load: {libraries}")


def check_answers(settings: "ModelSettings", device: "Device") -> Finding:
    """A worker's known-answer test. A model that is not finished gives its graph without its weights."""
    from nimble_worker.worker.known_answers import TOLERANCE, check_graphs
    from nimble_worker.worker.preparation import graphs_of

    if device.kind != "cuda":
        return skipped("answers", "the known-answer test is for a GPU")
    graphs, is_foreign = graphs_of(settings, device)
    try:
        error = check_graphs(graphs, device, settings.tunings, foreign=is_foreign)
    except DeviceError as failure:
        problem, _, repair = str(failure).rpartition(": ")
        return fault("answers", problem, repair)
    return ok("answers", f"the known-answer test passed, {error:.2%} off where {TOLERANCE:.0%} is allowed")


def _has_nvidia_card() -> bool:
    for vendor in _PCI_DEVICES.glob("*/vendor"):
        with suppress(OSError):
            kind = vendor.with_name("class").read_text()
            if vendor.read_text().strip() == _NVIDIA and kind.startswith(_DISPLAY_CONTROLLER):
                return True
    return False
