"""Is ONNX Runtime installed once, and does it load?"""

import re
import subprocess
import sys
from importlib.metadata import distributions

from nimble_worker.doctor.findings import Finding, fault, ok

_IMPORT_SECONDS = 120
# Each of these owns the `onnxruntime` folder. Others, such as onnxruntime-genai, have their own.
_BUILD = re.compile(r"onnxruntime([-_](gpu|directml|openvino|rocm|migraphx|silicon|training))?")
_PROBE = "import onnxruntime as o; o.get_available_providers(); print(o.__version__)"


def check_packages() -> Finding:
    builds = _installed_builds()
    listed = " and ".join(f"{name} {version}" for name, version in builds.items())
    if len(builds) > 1:
        return fault("packages", f"{listed} are installed, and overwrite each other's files", _reinstall())
    if not builds:
        return ok("packages", "pip knows of no build of ONNX Runtime, so none can clash")
    return ok("packages", f"{listed}, and no other build")


def check_runtime() -> Finding:
    """In another process, as a broken library can take its importer down with it."""
    try:
        probe = subprocess.run(
            [sys.executable, "-P", "-c", _PROBE],
            capture_output=True,
            errors="replace",
            timeout=_IMPORT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        cause = f"it hangs for {_IMPORT_SECONDS} seconds"
    else:
        if probe.returncode == 0:
            return ok("runtime", f"ONNX Runtime {_last_line(probe.stdout)} loads")
        cause = _last_line(probe.stderr) or f"it exits with status {probe.returncode}"
        if probe.returncode < 0:
            cause = f"it crashes with signal {-probe.returncode}"
    return fault("runtime", f"ONNX Runtime does not load: {cause}", _reinstall())


def _installed_builds() -> dict[str, str]:
    found = {(package.name or "").lower(): package for package in distributions()}
    return {name: found[name].version for name in sorted(found) if _BUILD.fullmatch(name)}


def _reinstall() -> str:
    """Removing only one of two builds would take the other's files with it."""
    builds = _installed_builds()
    removal = f"run `pip uninstall -y {' '.join(builds)}`, then " if builds else ""
    return f"{removal}install nimble-worker again, which brings the one right build"


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
