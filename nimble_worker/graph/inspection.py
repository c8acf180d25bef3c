"""Reading a finished graph, without its weights."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from nimble_worker.core.errors import CorruptModelError


def read_graph(path: Path) -> ModelProto:
    try:
        model = onnx.load(path, load_external_data=False)
    except DecodeError as error:
        raise CorruptModelError(f"{path} is not an ONNX model: {error}") from error
    if not model.graph.node:
        raise CorruptModelError(f"{path} holds no graph; copy or pull it again")
    return model


def find_node(graph: GraphProto, kind: str) -> NodeProto | None:
    return next((node for node in graph.node if node.op_type == kind), None)


def attribute(node: NodeProto, name: str) -> int:
    return int(next(found.i for found in node.attribute if found.name == name))


def initializer(graph: GraphProto, name: str) -> TensorProto:
    return next(tensor for tensor in graph.initializer if tensor.name == name)


def input_shape(graph: GraphProto, prefix: str, suffix: str = "") -> list[int]:
    """That of the first input so named, with 0 for a free dimension; empty if there is none."""
    named = (value for value in graph.input if value.name.startswith(prefix) and value.name.endswith(suffix))
    return next(([size.dim_value for size in value.type.tensor_type.shape.dim] for value in named), [])
