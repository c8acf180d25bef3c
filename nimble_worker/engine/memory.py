"""How much memory is free, and a bound on what a graph's largest run takes of it on a CPU."""

import mmap
from math import prod
from pathlib import Path

import psutil

from nimble_worker.engine.cuda_driver import gpu_memory_in_use
from nimble_worker.engine.devices import Device
from nimble_worker.graph.builder import STATE_PREFIX
from nimble_worker.graph.encoder import HEADS
from nimble_worker.graph.inspection import read_graph

# For each version of the interface: the limit, the usage, and the part of it that can be reclaimed.
_CGROUP_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "total_inactive_file"),
)

# How many tensors of each kind a run may hold at once, with the pieces that the arena cannot reuse.
# `python -m benchmarks.startup` holds the bound against real runs.
_SCORES, _ACTIVATIONS, _STATES, _MATRICES = 4, 4, 3, 2
_FLOAT_BYTES = 4
_SPARE_BYTES = 2**27


def memory_free(device: Device, cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """In bytes. In a container, its own limit counts as well as the machine's."""
    if device.kind == "cuda":
        return device.memory_bytes - gpu_memory_in_use()
    free: int = psutil.virtual_memory().available
    for limit, usage, reclaimable in _CGROUP_FILES:
        try:
            statistics = (cgroup / limit).with_name("memory.stat").read_text()
            counts = dict(line.split() for line in statistics.splitlines())
            used = int((cgroup / usage).read_text()) - int(counts.get(reclaimable, 0))
            free = min(free, max(0, int((cgroup / limit).read_text()) - used))
        except (OSError, ValueError):  # the other version of the interface, or "max"
            continue
    return free


def has_room(needed: int, device: Device) -> bool:
    """Mapping the bytes touches none, and meets any limit on address space or on committed memory."""
    try:
        mmap.mmap(-1, needed, access=mmap.ACCESS_COPY).close()
    except (OSError, OverflowError):
        return False
    return needed <= memory_free(device)


def run_bytes(graph_path: Path, *, rows: int, queries: int, keys: int, branches: int = 1) -> int:
    """A bound for a graph that we built, from its shapes.

    `rows` go through the products. One attention has at most `queries` and `keys`. Each of `branches`
    copies the recurrent state.
    """
    graph = read_graph(graph_path).graph
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    makers = {output: node for node in graph.node for output in node.output}
    widest = widened = 0
    for product in (node for node in graph.node if node.doc_string):
        width, matrix = int(product.doc_string.split()[1]), product.input[1]
        while matrix not in tensors:
            matrix = makers[matrix].input[0]
        size = prod(tensors[matrix].dims)
        widest = max(widest, width, size // width)
        widened = max(widened, size * (matrix != product.input[1]))
    heads = max((a.i for node in graph.node for a in node.attribute if a.name == "num_heads"), default=0)
    heads = tensors[HEADS].dims[0] if HEADS in tensors else heads
    cached, recurrent = 0, [0]
    for state in (value for value in graph.input if value.name.startswith(STATE_PREFIX)):
        sizes = [size.dim_value for size in state.type.tensor_type.shape.dim]
        cached += prod(size or keys for size in sizes)
        recurrent.append(prod(sizes))
    floats = (
        _SCORES * heads * queries * keys
        + _ACTIVATIONS * rows * widest
        + _STATES * (cached + branches * max(recurrent))
        + _MATRICES * widened
    )
    return _FLOAT_BYTES * floats + _SPARE_BYTES
