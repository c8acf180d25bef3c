"""A small language for writing ONNX graphs, which hides how each target stores its weights."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from nimble_worker.checkpoints.tensors import Floats, Matrix
from nimble_worker.core.settings import Precision as Precision
from nimble_worker.graph import w8a8
from nimble_worker.graph.weights_file import INT8_BLOCK, WEIGHTS_FILE, Blocks, WeightsFile, quantized

Device = Literal["cpu", "cuda"]
Shape = Sequence[int | str]

FUSED_OPERATORS = "com.microsoft"

# The names of the inputs and outputs that carry a prefix's state from one run to the next.
STATE_PREFIX = "state."
CACHE_PREFIX = "cache."
NEXT_SUFFIX = ".next"


@dataclass(frozen=True)
class Target:
    device: Device
    precision: Precision
    tunings: tuple[str, ...] = ()


class GraphBuilder:
    def __init__(
        self, target: Target, *, half_arithmetic: bool = False, weights_file: str = WEIGHTS_FILE
    ) -> None:
        self.target = target
        self.dtype: Any = np.float16 if half_arithmetic else np.float32
        self.weights = WeightsFile(weights_file)
        # Which of a tree's tokens the next products run on. The benchmark's floor reads it.
        self.rows: Literal["all", "prefix", "branches"] = "all"
        self._nodes: list[NodeProto] = []
        self._initializers: dict[str, TensorProto] = {}
        self._inputs: dict[str, ValueInfoProto] = {}
        self._outputs: list[ValueInfoProto] = []
        self._quantized: dict[tuple[str, w8a8.Rotation], tuple[str, str]] = {}

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        return self.ops(1, kind, *inputs, **attributes)[0]

    def ops(self, count: int, kind: str, *inputs: str, **attributes: Any) -> list[str]:
        """A node with `count` outputs. A kind such as "ms.SwiGLU" is one of ONNX Runtime's own."""
        family, _, kind = kind.rpartition(".")
        name = f"{kind}_{len(self._nodes)}"
        outputs = [f"{name}_{index}" for index in range(count)]
        domain = FUSED_OPERATORS if family else ""
        self._nodes.append(helper.make_node(kind, inputs, outputs, name, domain=domain, **attributes))
        return outputs

    def input(self, name: str, dtype: Any, shape: Shape) -> str:
        self._inputs.setdefault(name, _described(name, dtype, shape))
        return name

    def output(self, name: str, value: str, dtype: Any, shape: Shape) -> None:
        """Renames `value` when the graph is finished: an Identity node would copy it."""
        self._outputs.append(_described(name, dtype, shape))
        self._outputs[-1].doc_string = value

    def ints(self, *values: int) -> str:
        return self._inline(f"ints{list(values)}", np.array(values, np.int64))

    def constant(self, values: NDArray[Any], dtype: Any = None) -> str:
        return self._weight("constant", dtype or self.dtype, values.shape, lambda: [values])

    def reshape(self, value: str, *shape: int) -> str:
        return self.op("Reshape", value, self.ints(*shape))

    def cast(self, value: str, dtype: Any) -> str:
        return self.op("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def embed(self, table: Matrix, ids: str) -> str:
        stored = table.stored_as if self.target.device == "cpu" else self.dtype
        weight = self._weight(table.name, stored, (table.height, table.width), table.blocks)
        rows = self.op("Gather", weight, ids, axis=0)
        return rows if stored == self.dtype else self.cast(rows, self.dtype)

    def norm(self, x: str, gain: Floats, epsilon: float) -> str:
        return self.op("SimplifiedLayerNormalization", x, self.constant(gain), axis=-1, epsilon=epsilon)

    def add_norm(self, x: str, residual: str, gain: Floats, epsilon: float) -> tuple[str, str]:
        kind = "ms.SkipSimplifiedLayerNormalization"
        return self.skip_norm(kind, x, residual, self.constant(gain), epsilon=epsilon)

    def skip_norm(self, kind: str, *inputs: str, epsilon: float) -> tuple[str, str]:
        """The normalised sum, and the sum itself."""
        normed, _, _, total = self.ops(4, kind, *inputs, epsilon=epsilon)
        self._nodes[-1].output[1] = self._nodes[-1].output[2] = ""
        return normed, total

    def linear(self, x: str, *matrices: Matrix) -> str:
        """One product of x [tokens, inputs] with the matrices stacked."""
        name, width = matrices[0].name, matrices[0].width
        height = sum(matrix.height for matrix in matrices)

        def blocks() -> Iterator[Floats]:
            for matrix in matrices:
                yield from matrix.blocks()

        if self.target.precision == "int8":
            product = self._int8_product(x, name, height, width, blocks)
        elif self.target.precision == "w8a8":
            product = self._w8a8_product(x, name, height, width, blocks)
        else:
            stored = np.float16 if self.target.precision == "fp16" else np.float32
            weight = self._weight(name, stored, (height, width), blocks)
            if stored != self.dtype:
                weight = self._widened_on_use(weight, x, height, width)
            product = self.op("Gemm", x, weight, transB=1)
        self._nodes[-1].doc_string = f"{self.rows} {width}"
        if all(matrix.bias is None for matrix in matrices):
            return product
        biases = [np.zeros(m.height, np.float32) if m.bias is None else m.bias for m in matrices]
        return self.op("Add", product, self.constant(np.concatenate(biases)))

    def linears(self, x: str, *groups: Sequence[Matrix]) -> list[str]:
        """A product for each group of matrices; with fused projections, one product and a split."""
        is_fused = self.target.precision == "w8a8" or "fused-projections" in self.target.tunings
        if not is_fused or len(groups) == 1:
            return [self.linear(x, *group) for group in groups]
        product = self.linear(x, *(matrix for group in groups for matrix in group))
        heights = (sum(matrix.height for matrix in group) for group in groups)
        return self.ops(len(groups), "Split", product, self.ints(*heights), axis=1)

    def exact_linear(self, x: str, matrix: Matrix) -> str:
        """A product in fp32 whatever the target's precision."""
        weight = self._weight(matrix.name, np.float32, (matrix.height, matrix.width), matrix.blocks)
        return self.op("Gemm", x if self.dtype == np.float32 else self.cast(x, np.float32), weight, transB=1)

    def finish(self) -> ModelProto:
        names = {output.doc_string: output.name for output in self._outputs}
        for output in self._outputs:
            output.ClearField("doc_string")
        for node in self._nodes:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
        graph = helper.make_graph(
            self._nodes,
            "nimble-worker",
            [*self._inputs.values()],
            self._outputs,
            [*self._initializers.values()],
        )
        # The CPU needs opset 23's RotaryEmbedding; the CUDA wiring was measured at 22.
        standard = helper.make_opsetid("", 23 if self.target.device == "cpu" else 22)
        return helper.make_model(
            graph, opset_imports=[standard, helper.make_opsetid(FUSED_OPERATORS, 1)], ir_version=10
        )

    def _inline(self, name: str, values: NDArray[Any]) -> str:
        """A small constant, kept in the graph itself and once for each name."""
        self._initializers[name] = numpy_helper.from_array(values, name)
        return name

    def _weight(self, name: str, dtype: Any, shape: Sequence[int], blocks: Blocks) -> str:
        name = f"{name}#{len(self._initializers)}"
        self._initializers[name] = self.weights.add(name, dtype, shape, blocks)
        return name

    def _widened_on_use(self, weight: str, x: str, height: int, width: int) -> str:
        """A free Cast runs early, and the fp32 copies pile up. This one has to wait for `x`."""
        zero = self.op("Mul", self.op("Shape", x, end=1), self.ints(0))
        return self.cast(
            self.op("Reshape", weight, self.op("Add", zero, self.ints(height, width))), self.dtype
        )

    def _int8_product(self, x: str, name: str, height: int, width: int, blocks: Blocks) -> str:
        runs = -(-width // INT8_BLOCK)
        steps = self._weight(
            name, np.uint8, (height, runs, INT8_BLOCK), lambda: (quantized(b)[0] for b in blocks())
        )
        scales = self._weight(name, self.dtype, (height, runs), lambda: (quantized(b)[1] for b in blocks()))
        # Level 4 quantizes each row of x by itself, so one token still cannot move another.
        level = 4 if self.target.device == "cpu" else 0
        return self.op(
            "ms.MatMulNBits",
            x,
            steps,
            scales,
            K=width,
            N=height,
            bits=8,
            block_size=INT8_BLOCK,
            accuracy_level=level,
        )

    def _w8a8_product(self, x: str, name: str, height: int, width: int, blocks: Blocks) -> str:
        rotation = self._rotation(width)
        if (x, rotation) not in self._quantized:
            self._quantized[x, rotation] = self._quantized_rows(x, width, rotation)
        rows, row_scales = self._quantized[x, rotation]
        # Written in this order, so the matrix is quantized once and only its scales are kept.
        scales: list[Floats] = []

        def write_steps() -> Iterator[NDArray[np.int8]]:
            steps, found = w8a8.quantized_columns(name, blocks(), height, width, rotation)
            scales[:] = [found]
            yield steps

        weight = self._weight(name, np.int8, (width, height), write_steps)
        weight_scales = self._weight(name, np.float32, (height,), lambda: scales)
        zero = self._inline("zero_point", np.array(w8a8.ZERO_POINT, np.uint8))
        return self.op("ms.MatMulIntegerToFloat", rows, weight, row_scales, weight_scales, zero)

    def _rotation(self, width: int) -> w8a8.Rotation:
        return w8a8.Rotation.widest(width)

    def _rotated(self, x: str, width: int, rotation: w8a8.Rotation) -> str:
        block, parts = rotation
        x = self.op("MatMul", self.reshape(x, -1, block), self._inline(f"mix{block}", w8a8.hadamard(block).T))
        if parts > 1:
            across = self._inline(f"mix_parts{parts}", w8a8.hadamard(parts))
            x = self.op("MatMul", across, self.reshape(x, -1, parts, width // parts))
        return self.reshape(x, -1, width)

    def _quantized_rows(self, x: str, width: int, rotation: w8a8.Rotation) -> tuple[str, str]:
        """x rotated and as bytes, and its scales. Each row has its own, so no token moves another."""
        x = self._rotated(x, width, rotation)
        sizes = self.op("Abs", x)
        # ReduceMax can miss a NaN, which as a byte would pass for a number. The sum keeps it.
        largest = self.op("Min", *(self.op(kind, sizes, self.ints(1)) for kind in ("ReduceMax", "ReduceSum")))
        # A row of zeros gets the scale 0, which makes its product 0 whatever bytes it becomes.
        scales = self.op("Mul", largest, self._inline("step", np.array(1 / w8a8.LARGEST_STEP, np.float32)))
        zero = numpy_helper.from_array(np.array([w8a8.ZERO_POINT], np.uint8))
        zeros = self.op("ConstantOfShape", self.op("Shape", scales), value=zero)
        return self.op("QuantizeLinear", x, scales, zeros, axis=1, block_size=width), scales


def _described(name: str, dtype: Any, shape: Shape) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
