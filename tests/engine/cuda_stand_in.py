"""Lets the CUDA wiring run on a CPU, by spelling its two CUDA-only operators in standard ones.

This follows the operators' published definitions. It checks our graph, block tables, in-place
caches and shared weights; it says nothing of the CUDA kernels themselves.
"""

import numpy as np

from nimble_worker.engine.devices import Device
from nimble_worker.graph.builder import GraphBuilder

DEVICE = Device("cuda", "a stand-in on the CPU", memory_bytes=24 * 2**30)


def install(monkeypatch):
    add_node = GraphBuilder.ops

    def spelled_out(graph, count, kind, *inputs, **attributes):
        if kind == "ms.SwiGLU":
            gate, up = graph.ops(2, "Split", graph.cast(inputs[0], np.float32), axis=1, num_outputs=2)
            product = graph.op("Mul", graph.op("Mul", gate, graph.op("Sigmoid", gate)), up)
            return [graph.cast(product, np.float16)]
        if kind == "ms.PagedAttention":
            return paged_attention(graph, inputs, **attributes)
        return add_node(graph, count, kind, *inputs, **attributes)

    monkeypatch.setattr(GraphBuilder, "ops", spelled_out)
    monkeypatch.setattr("nimble_worker.worker.startup.choose_device", lambda _: DEVICE)


def paged_attention(g, inputs, num_heads, kv_num_heads, do_rotary, qk_norm_epsilon):
    assert do_rotary
    packed, _, _, keys, values, offsets, pasts, table, cos, sin, _, _, q_gain, k_gain, _, _, _ = inputs
    op, size = g.op, g._inputs[keys].type.tensor_type.shape.dim[3].dim_value
    offsets, pasts, table = (g.cast(x, np.int64) for x in (offsets, pasts, table))

    def count_to(length):
        return op("Range", op("Squeeze", g.ints(0)), op("Squeeze", length), op("Squeeze", g.ints(1)))

    def part(x, start, end):
        return op("Slice", x, g.ints(start), g.ints(end), g.ints(-1))

    token = g.reshape(count_to(op("Shape", packed, end=1)), -1, 1)
    passed = g.cast(op("GreaterOrEqual", token, part(offsets, 1, 2**31)), np.int64)
    sequence = op("ReduceSum", passed, g.ints(1))
    position = op("Add", op("Sub", token, op("Gather", offsets, sequence)), op("Gather", pasts, sequence))

    def rotated(x, gain):
        if gain:
            x = op("SimplifiedLayerNormalization", x, g.cast(gain, np.float32), epsilon=qk_norm_epsilon)
        c, s = (g.cast(op("Gather", angles, position), np.float32) for angles in (cos, sin))
        half = g.rotary_width // 2
        a, b = part(x, 0, half), part(x, half, 2 * half)
        turned = [op("Sub", op("Mul", a, c), op("Mul", b, s)), op("Add", op("Mul", b, c), op("Mul", a, s))]
        return op("Concat", *turned, part(x, 2 * half, size), axis=-1)

    heads = g.reshape(g.cast(packed, np.float32), 0, -1, size)
    q, k, v = g.ops(3, "Split", heads, g.ints(num_heads, kv_num_heads, kv_num_heads), axis=1)
    q, k = rotated(q, q_gain), rotated(k, k_gain)

    block_size, tables = op("Shape", keys, start=1, end=2), op("Gather", table, g.reshape(sequence, -1))
    block = op("GatherElements", tables, op("Div", position, block_size), axis=1)
    place = op("Concat", block, op("Mod", position, block_size), axis=1)
    keys, values = (
        op("ScatterND", cache, place, g.cast(x, np.float16)) for cache, x in ((keys, k), (values, v))
    )

    # Each token attends over the whole pool, masked down to the slots that its table maps.
    slots = op(
        "Add", op("Mul", g.reshape(op("Max", tables, g.ints(0)), 0, -1, 1), block_size), count_to(block_size)
    )
    reached = op("LessOrEqual", count_to(op("Mul", op("Shape", table, start=1), block_size)), position)
    pool = op("Mul", op("Shape", keys, end=1), block_size)
    nothing = op("ConstantOfShape", op("Concat", op("Shape", packed, end=1), pool, axis=0))
    visible = op(
        "ScatterElements",
        nothing,
        g.reshape(slots, 0, -1),
        g.cast(reached, np.float32),
        axis=1,
        reduction="add",
    )
    mask = op(
        "Mul", op("Sub", visible, g.constant(np.ones(1), np.float32)), g.constant(np.array([1e9]), np.float32)
    )

    def by_head(x, *shape):
        return op("Transpose", g.reshape(g.cast(x, np.float32), -1, *shape, size), perm=[1, 2, 0, 3])

    q = op(
        "Mul",
        by_head(q, kv_num_heads, num_heads // kv_num_heads),
        g.constant(np.array([size**-0.5]), np.float32),
    )
    scores = op("MatMul", q, op("Transpose", by_head(keys, kv_num_heads, 1), perm=[0, 1, 3, 2]))
    mixed = op("MatMul", op("Softmax", op("Add", scores, mask), axis=-1), by_head(values, kv_num_heads, 1))
    attended = g.reshape(op("Transpose", mixed, perm=[2, 0, 1, 3]), -1, num_heads * size)
    return [g.cast(attended, np.float16), keys, values]
