"""A gated short convolution. Every branch resumes from the prefix's last few tokens."""

from dataclasses import dataclass

import numpy as np

from nimble_worker.checkpoints.tensors import Floats, Matrix
from nimble_worker.graph.decoder import DecoderGraph


@dataclass(frozen=True)
class ShortConv:
    input_gate: Matrix
    output_gate: Matrix
    signal: Matrix
    out: Matrix
    kernel: Floats
    bias: Floats | None = None

    def mix(self, graph: DecoderGraph, x: str, name: str) -> str:
        input_gate, output_gate, signal = graph.linears(
            x, [self.input_gate], [self.output_gate], [self.signal]
        )
        prefix, branches = graph.halves(graph.op("Mul", input_gate, signal))
        kernel, bias = graph.constant(self.kernel), "" if self.bias is None else graph.constant(self.bias)

        def convolve(tokens: str, offsets: str, window: str) -> list[str]:
            return graph.ops(2, "ms.VarlenCausalConvWithState", tokens, kernel, offsets, bias, window)

        shape = [1, self.signal.height, self.kernel.shape[-1] - 1]
        window = graph.state(f"{name}.window", graph.dtype, shape)
        on_prefix, after_prefix = convolve(prefix, graph.input("prefix_offsets", np.int32, [2]), window)
        graph.carry(window, after_prefix, graph.dtype, shape)

        forked = graph.op(
            "Gather", after_prefix, graph.input("branch_parents", np.int32, ["branches"]), axis=0
        )
        on_branches, _ = convolve(
            branches, graph.input("branch_offsets", np.int32, ["branches_and_end"]), forked
        )
        return graph.op("Mul", output_gate, graph.op("Concat", on_prefix, on_branches, axis=0))
