"""Builds stand-ins for NVIDIA's libraries, under which ONNX Runtime's real CUDA provider runs."""

import os
import re
import subprocess
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).parent
_NAMES = ["libcuda.so.1", "libcudart.so.13", "libcublas.so.13", "libcublasLt.so.13", "libcurand.so.10"]
# What the worker calls itself, and what the provider looks up in cuDNN only as it runs.
_OWN_CALLS = {"cuInit", "cuCtxSetCurrent", "cuCtxSynchronize"}
_CUDNN_CALLS = {
    "cudnnDestroy",
    "cudnnSetStream",
    "cudnnBackendCreateDescriptor",
    "cudnnBackendDestroyDescriptor",
}
# Calls that compute, wait or release, and give nothing back. Any other that is not written out is refused.
_NOTHING_TO_DO = re.compile(
    r"__cuda(Register|Unregister).*|.*(Destroy|Release|Synchronize|SetStream|SetMathMode)(_v2|Descriptor)?"
    r"|cublas.*(emm|geam).*|cuda(Memset.*|Memcpy2DAsync|SetDevice|EventRecord|StreamWaitEvent|GraphLaunch)"
    r"|cuda(Event|Stream)Query|cuInit|cuCtxSetCurrent"
)


@dataclass(frozen=True)
class Libraries:
    folder: Path

    @classmethod
    def build(cls, folder):
        headers = os.environ.get("CUDA_HEADERS")
        if not headers:
            raise RuntimeError("CUDA_HEADERS is not set: use `make test-cuda`, which fetches them")
        runtime = Path(find_spec("onnxruntime").origin).parent
        needed = _symbols(
            runtime / "capi" / "libonnxruntime_providers_cuda.so", "--dynamic", "--undefined-only"
        )
        (folder / "cudnn").mkdir(parents=True)
        card = _link(folder / "libcard.so", "card.cc", needed | _OWN_CALLS, f"-I{headers}")
        _link(folder / "cudnn" / "libcudnn.so.9", "cudnn.cc", _CUDNN_CALLS, card)
        for name in _NAMES:
            _compile("-shared", f"-Wl,-soname,{name},--no-as-needed", card, "-o", folder / name)
        return cls(folder)

    def environment(self, capability=86, memory_bytes=24 * 10**9, cudnn=True):
        """For a process on a machine with such a card. 86 is compute capability 8.6."""
        folders = [self.folder, *[self.folder / "cudnn"] * cudnn]
        return {
            "LD_LIBRARY_PATH": os.pathsep.join(map(str, folders)),
            "DRY_RUN_CAPABILITY": str(capability),
            "DRY_RUN_MEMORY_BYTES": str(memory_bytes),
            "NIMBLE_DEVICE": "auto",
        }


def _link(library, source, needed, *flags):
    written, rest = library.with_name(f"{source}.o"), library.with_name(f"rest-of-{source}")
    _compile("-c", HERE / source, *(f for f in flags if isinstance(f, str)), "-o", written)
    lines = ['extern "C" int dry_run_unsupported(const char*);']
    for name in sorted(needed - _symbols(written, "--defined-only")):
        status = "0" if _NOTHING_TO_DO.fullmatch(name) else f'dry_run_unsupported("{name}")'
        lines.append(f'extern "C" int {name}() {{ return {status}; }}')
    rest.write_text("\n".join(lines))
    _compile("-shared", written, rest, *flags, f"-Wl,-soname,{library.name}", "-o", library)
    return library


def _compile(*arguments):
    subprocess.run(["g++", "-std=c++17", "-fPIC", "-Wall", "-Werror", *arguments], check=True)


def _symbols(binary, *flags):
    listing = subprocess.run(["nm", *flags, binary], check=True, capture_output=True, text=True).stdout
    return set(re.findall(r" [TU] (_*cu\w+)", listing))
