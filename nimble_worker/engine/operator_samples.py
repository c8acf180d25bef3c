"""One small node for each standard operator in a graph that we did not build, and so cannot shrink."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

_SIDE = 32
# From this opset on, every form below is valid, if the operator exists at all.
_OLDEST_OPSET = 14

_FLOATS = {
    "x": (2, _SIDE, _SIDE),
    "y": (2, _SIDE, _SIDE),
    "positive": (2, _SIDE, _SIDE),
    "matrix": (_SIDE, _SIDE),
    "gain": (_SIDE,),
    "taps": (_SIDE, 1, 4),
    "angles": (2, _SIDE, _SIDE // 4),
}
_OTHERS: dict[str, NDArray[Any]] = {
    "mask": np.arange(_SIDE) % 3 == 0,
    "other_mask": np.arange(_SIDE) % 2 == 0,
    "axis": np.array(1, np.int64),
    "rows": np.array([[1], [0]], np.int64),
    "places": np.arange(2 * _SIDE, dtype=np.int64).reshape(2, 1, _SIDE) % _SIDE,
    "starts": np.array([1, 3], np.int64),
    "ends": np.array([2, 20], np.int64),
    "shape": np.array([2, _SIDE, _SIDE], np.int64),
    "parts": np.array([_SIDE - 5, 5], np.int64),
    "repeats": np.array([2], np.int64),
    "pads": np.array([0, 3, 0, 0, 0, 1], np.int64),
}


def _each(operators: str, call: str) -> dict[str, str]:
    return dict.fromkeys(operators.split(), call)


# Each operator's attributes and inputs, in ONNX's own text syntax.
_CALLS = {
    **_each("Abs Cos Erf Exp Gelu Neg Relu Sigmoid Sin Softplus Tanh", "(x)"),
    **_each("LogSoftmax Softmax Transpose Trilu", "(x)"),
    **_each("Log Reciprocal Sqrt", "(positive)"),
    **_each("Add MatMul Max Min Mul Sub Sum", "(x, y)"),
    **_each("Equal Greater GreaterOrEqual Less LessOrEqual", "(places, axis)"),
    **_each("And Or", "(mask, other_mask)"),
    **_each("ReduceL2 ReduceMax ReduceMean ReduceSum", "(gain)"),
    **_each("LayerNormalization RMSNormalization", "(x, gain)"),
    "Attention": "<is_causal = 1, q_num_heads = 2, kv_num_heads = 2>(x, y, positive)",
    "Concat": "<axis = 1>(x, y)",
    "Conv": f"<group = {_SIDE}>(x, taps)",
    "CumSum": "(x, axis)",
    "Div": "(x, positive)",
    "Einsum": '<equation = "bij,bkj->bik">(x, y)',
    "Expand": "(gain, shape)",
    "Gather": "(x, rows)",
    "GatherElements": "<axis = 1>(x, places)",
    "GatherND": "(x, rows)",
    "Gemm": "<transB = 1>(matrix, matrix)",
    "Not": "(mask)",
    "Pad": "(x, pads)",
    "Pow": "(positive, x)",
    "RotaryEmbedding": "<num_heads = 2>(x, angles, angles)",
    "ScatterND": "(x, rows, y)",
    "Slice": "(x, starts, ends)",
    "Split": "<axis = 1>(x, parts)",
    "Tile": "(gain, repeats)",
    "Where": "(mask, x, y)",
}
# They change no value on the device. Every sample in fp16 has a Cast.
_WITHOUT_ARITHMETIC = {
    *("Cast", "CastLike", "Constant", "ConstantOfShape", "Flatten", "Identity", "Range", "Reshape"),
    *("Shape", "Size", "Squeeze", "Unsqueeze", "If", "Loop", "Scan"),
}


@dataclass(frozen=True)
class OperatorSamples:
    """`untested` are the graph's operators that have no sample."""

    operators: tuple[str, ...]
    untested: tuple[str, ...]
    opset: int
    has_fp16: bool

    @classmethod
    def of(cls, model: ModelProto) -> "OperatorSamples":
        nodes = [*_nodes_in(model.graph), *(node for body in model.functions for node in _nodes_in(body))]
        used = {f"{node.domain}.{node.op_type}".removeprefix("ai.onnx").lstrip(".") for node in nodes}
        used -= {f"{function.domain}.{function.name}" for function in model.functions}
        types = {a.i for node in nodes if node.op_type == "Cast" for a in node.attribute if a.name == "to"}
        types |= {tensor.data_type for tensor in model.graph.initializer}
        opsets = [opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx")]
        return cls(
            # With one sample at least, a device that computes nothing fails on any graph.
            operators=tuple(sorted(used & _CALLS.keys() | {"MatMul"})),
            untested=tuple(sorted(used - _CALLS.keys() - _WITHOUT_ARITHMETIC)),
            opset=max([_OLDEST_OPSET, *opsets]),
            has_fp16=TensorProto.FLOAT16 in types,
        )

    def graph(self, element: int) -> ModelProto:
        """Computes in the type `element`. Each output is fp32, and has its operator's name."""
        nodes = [helper.make_node("Cast", [f"fp32_{name}"], [name], to=element) for name in _FLOATS]
        for operator in self.operators:
            results = f"result_{operator}" + ", rest" * (operator == "Split")
            nodes.append(onnx.parser.parse_node(f"{results} = {operator}{_CALLS[operator]}"))
            nodes.append(helper.make_node("Cast", nodes[-1].output[:1], [operator], to=TensorProto.FLOAT))
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in self.feed().items()
        ]
        outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in self.operators]
        graph = helper.make_graph(nodes, "operator samples", inputs, outputs)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)

    def feed(self) -> dict[str, NDArray[Any]]:
        """Inputs rather than constants, which ONNX Runtime would fold on the CPU. fp16 holds them exactly."""
        random = np.random.RandomState(0)
        floats = {name: random.uniform(-2, 2, shape) for name, shape in _FLOATS.items()}
        floats["positive"] = np.abs(floats["positive"]) + 0.5
        # Far from zero, so that its sum is too.
        floats["gain"] += 2
        exact = {
            f"fp32_{name}": array.astype(np.float16).astype(np.float32) for name, array in floats.items()
        }
        return exact | _OTHERS


def _nodes_in(body: GraphProto | onnx.FunctionProto) -> Iterator[NodeProto]:
    for node in body.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _nodes_in(attribute.g)
