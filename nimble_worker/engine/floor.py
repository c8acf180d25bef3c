"""The floor: a graph's weight matrices multiplied by a job's tokens, and nothing else."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from nimble_worker.engine.devices import Device
from nimble_worker.engine.runner import RunnerSpec
from nimble_worker.engine.runtime import Runtime
from nimble_worker.engine.session import Interrupt, Tensor
from nimble_worker.graph.inspection import read_graph
from nimble_worker.prompts.plan import Plan


class Floor:
    """Every layer counts for every token, the cached prefix's included; the prefix counts once."""

    def __init__(self, spec: RunnerSpec, device: Device, threads: int) -> None:
        self._spec, model = spec, read_graph(spec.path)
        self._inputs = _keep_products(model)
        self._session = Runtime(spec.path, device, threads, graph=model).session()

    def prepare(self, plan: Plan) -> Callable[[], None]:
        """What to time. Its inputs are on the device already."""
        activations = [self._activations(rows) for rows in self._spec.product_rows(plan)]

        def multiply() -> None:
            for held in activations:
                self._session.run({}, Interrupt(), held=held)

        return multiply

    def _activations(self, rows: Mapping[str, int]) -> dict[str, Tensor]:
        normal = np.random.default_rng(0).standard_normal

        def noise(shape: tuple[int, int], dtype: Any) -> Tensor:
            values = normal(shape)
            return self._session.on_device((np.abs(values) if dtype == np.uint8 else values).astype(dtype))

        return {
            name: noise((rows[group], width), dtype) for name, (group, width, dtype) in self._inputs.items()
        }


def _keep_products(model: onnx.ModelProto) -> dict[str, tuple[str, int, Any]]:
    """Rewrites the graph. Returns each new input's tokens, width and type."""
    graph = model.graph
    weights = {tensor.name: tensor for tensor in graph.initializer}
    makers = {output: node for node in graph.node for output in node.output}
    inputs: dict[str, tuple[str, int, Any]] = {}
    nodes: list[onnx.NodeProto] = []

    def op(kind: str, *operands: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(kind, operands, [f"floor{len(nodes)}"], **attributes))
        return str(nodes[-1].output[0])

    def after(previous: str, value: str, *shape: int) -> str:
        """Chained by shape alone, so that the products run in turn and each result is freed."""
        zero = op("Mul", op("Shape", previous, end=1), op("Constant", value_ints=[0]))
        return op("Reshape", value, op("Add", zero, op("Constant", value_ints=shape)))

    previous = None
    for product in (node for node in graph.node if node.doc_string):
        group, width = product.doc_string.split()
        # The last operand is the matrix, int8's scales or w8a8's zero point: it has the input's type.
        stored = weights.get(product.input[-1])
        name = f"{group}.{width}"
        inputs[name] = (
            group,
            int(width),
            helper.tensor_dtype_to_np_dtype(stored.data_type) if stored else np.float32,
        )
        product.input[0] = after(previous or name, name, -1, int(width))
        if product.op_type == "MatMulIntegerToFloat":
            product.input[2] = op("Constant", value_float=1.0)
        elif stored is None:
            narrow = weights[makers[makers[product.input[1]].input[0]].input[0]]
            product.input[1] = op(
                "Cast", after(product.input[0], narrow.name, *narrow.dims), to=TensorProto.FLOAT
            )
        nodes.append(product)
        previous = product.output[0]
    first_row = op("Gather", str(previous), op("Constant", value_ints=[0]))
    nodes.append(helper.make_node("Cast", [first_row], ["logits"], to=TensorProto.FLOAT))
    used = {operand for node in nodes for operand in node.input}
    values = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), [group, width])
        for name, (group, width, dtype) in inputs.items()
    ]
    output = helper.make_tensor_value_info("logits", TensorProto.FLOAT, None)
    kept = [tensor for name, tensor in weights.items() if name in used]
    graph.CopyFrom(helper.make_graph(nodes, "floor", values, [output], kept))
    return inputs
