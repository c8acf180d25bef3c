"""Our calls to NVIDIA's driver, against a stand-in that keeps the GPU's memory on the host."""

import ctypes
from types import SimpleNamespace

import pytest

from nimble_worker import DeviceError
from nimble_worker.agent.model_host import _OUT_OF_MEMORY
from nimble_worker.engine import cuda_driver, devices
from nimble_worker.engine.cuda_libraries import Kernels


@pytest.fixture
def driver(monkeypatch):
    def allocate(address, size):
        if size.value > 1000:
            return 2
        block = ctypes.create_string_buffer(size.value)
        address._obj.value = ctypes.addressof(block)
        fake.blocks[ctypes.addressof(block)] = block
        return 0

    def copy(address, data, size):
        ctypes.memmove(address.value, data, size.value)

    def free(address):
        del fake.blocks[address.value]

    uneventful = (
        "cuDeviceGet",
        "cuDeviceGetName",
        "cuDeviceTotalMem_v2",
        "cuCtxSetCurrent",
        "cuCtxSynchronize",
    )
    fake = SimpleNamespace(
        blocks={},
        cuMemAlloc_v2=allocate,
        cuMemcpyHtoD_v2=copy,
        cuMemFree_v2=free,
        cuDriverGetVersion=lambda version: setattr(version._obj, "value", 11_080),
        **dict.fromkeys(uneventful, lambda *_: 0),
    )
    monkeypatch.setattr(cuda_driver, "_driver", lambda: fake)
    monkeypatch.setattr(cuda_driver, "_context", lambda: None)
    monkeypatch.setattr(cuda_driver, "_UPLOAD_CHUNK", 100)
    return fake


def test_a_file_arrives_whole_and_its_memory_is_given_back(driver, tmp_path):
    (tmp_path / "weights").write_bytes(bytes(range(256)))
    uploaded = cuda_driver.UploadedFile(tmp_path / "weights")
    assert driver.blocks[uploaded.address].raw == bytes(range(256))
    del uploaded
    assert driver.blocks == {}


def test_a_gpu_that_is_too_small_says_so(driver, tmp_path):
    (tmp_path / "weights").write_bytes(bytes(2000))
    with pytest.raises(DeviceError, match="too little free memory") as refusal:
        cuda_driver.UploadedFile(tmp_path / "weights")
    # An agent then frees the old model first.
    assert _OUT_OF_MEMORY.search(str(refusal.value))


def test_machine_code_runs_within_its_generation_and_ptx_on_any_later_card():
    cards = (75, 80, 89, 90)
    assert [card for card in cards if Kernels(80, is_ptx=False).run_on(card)] == [80, 89]
    assert [card for card in cards if Kernels(80, is_ptx=True).run_on(card)] == [80, 89, 90]


def test_a_driver_that_is_too_old_is_named(driver, monkeypatch):
    monkeypatch.setattr(devices.onnxruntime, "get_available_providers", lambda: [devices.CUDA_PROVIDER])
    monkeypatch.setattr(devices.onnxruntime, "cuda_version", "13.0", raising=False)
    with pytest.raises(DeviceError, match="runs CUDA 11, and 13 is needed"):
        devices.choose_device("cuda")
