"""Gated DeltaNet: a short convolution and a recurrent memory, from which every branch resumes."""

from dataclasses import dataclass

import numpy as np

from nimble_worker.checkpoints.tensors import Floats, Matrix
from nimble_worker.graph.decoder import DecoderGraph

_LENGTH_EPSILON = 1e-6


@dataclass(frozen=True)
class DeltaNet:
    qkv: Matrix
    decay: Matrix
    rate: Matrix
    gate: Matrix
    out: Matrix
    kernel: Floats
    a_log: Floats
    dt_bias: Floats
    norm_gain: Floats
    key_size: int
    epsilon: float

    def mix(self, graph: DecoderGraph, x: str, name: str) -> str:
        qkv, gate, decay, rate = graph.linears(x, [self.qkv], [self.gate], [self.decay], [self.rate])
        prefix, branches = zip(*map(graph.halves, (qkv, decay, rate)), strict=True)
        kernel = graph.constant(self.kernel)
        a_log, dt_bias = graph.constant(self.a_log, np.float32), graph.constant(self.dt_bias, np.float32)

        def scan(inputs: tuple[str, ...], offsets: str, window: str, memory: str) -> tuple[str, str, str]:
            qkv, decay, rate = inputs
            qkv, window = graph.ops(
                2, "ms.VarlenCausalConvWithState", qkv, kernel, offsets, "", window, activation="silu"
            )
            exact = graph.target.device == "cpu" or "exact-norm" in graph.target.tunings
            parts = self._normalised(graph, qkv) if exact else [qkv, "", ""]
            read, memory = graph.ops(
                2, "ms.GatedDeltaNet", *parts, offsets, decay, rate, memory, a_log, dt_bias,
                gate_activation="softplus", beta_activation="sigmoid", qk_l2_norm=int(not exact),
            )  # fmt: skip
            return read, window, memory

        window_shape = [1, self.qkv.height, self.kernel.shape[-1] - 1]
        memory_shape = [1, len(self.a_log), len(self.norm_gain), self.key_size]
        window = graph.state(f"{name}.window", graph.dtype, window_shape)
        memory = graph.state(f"{name}.memory", np.float32, memory_shape)
        on_prefix, *after_prefix = scan(prefix, graph.input("prefix_offsets", np.int32, [2]), window, memory)
        graph.carry(window, after_prefix[0], graph.dtype, window_shape)
        graph.carry(memory, after_prefix[1], np.float32, memory_shape)

        parents = graph.input("branch_parents", np.int32, ["branches"])
        forked = (graph.op("Gather", state, parents, axis=0) for state in after_prefix)
        on_branches, *_ = scan(
            branches, graph.input("branch_offsets", np.int32, ["branches_and_end"]), *forked
        )
        read = graph.reshape(graph.op("Concat", on_prefix, on_branches, axis=0), -1, self.gate.height)
        return graph.op("ms.GatedRMSNorm", read, graph.constant(self.norm_gain), gate, epsilon=self.epsilon)

    def _normalised(self, graph: DecoderGraph, qkv: str) -> list[str]:
        """Queries, keys and values by head, the first two scaled to unit length.

        The operator can do that itself, but adds 1e-12 under the root where the model adds 1e-6,
        and so amplifies a head that is nearly silent.
        """
        size, values = self.key_size, self.gate.height
        keys = (self.qkv.height - values) // 2
        query, key, value = graph.ops(3, "Split", qkv, graph.ints(keys, keys, values), axis=1)
        gain = np.full(size, size**-0.5, np.float32)
        scaled = [
            graph.norm(graph.reshape(x, 0, -1, size), gain, _LENGTH_EPSILON / size) for x in (query, key)
        ]
        return [*scaled, graph.reshape(value, 0, -1, len(self.norm_gain))]
