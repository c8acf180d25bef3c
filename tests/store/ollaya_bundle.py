"""Writes the tiny Llama as a bundle of Ollaya's form, with none of our graph code.

Like a real one, its graph uses standard operators on whole rows, and holds no weights: each points
into the untouched safetensors file.
"""

import json
import shutil
import struct
from importlib.resources import files

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from nimble_worker.families.llama import Llama
from tests.tiny_models import HIDDEN, LLAMA_CONFIG


def write_bundle(folder, checkpoint, blob):
    """`blob` is where the weights really lie; the bundle holds a link to it."""
    folder.mkdir()
    shutil.copy(checkpoint / "model.safetensors", blob)
    (folder / "model.safetensors").symlink_to(blob)
    shutil.copy(checkpoint / "tokenizer.json", folder)
    decision = json.loads(files("nimble_worker.prompts").joinpath("nimble.json").read_text())
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    decision["codes"]["ids"] = [vocabulary[code] for code in decision["codes"]["strings"]]
    decision |= {"contract": {"seq_multiple": 64}, "upstream": {"repo": "test/lora", "base": "test/llama"}}
    (folder / "decision.json").write_text(json.dumps(decision))
    onnx.save(_graph(blob.read_bytes(), decision["codes"]["ids"]), folder / "model.onnx")
    return folder


def _graph(safetensors, code_ids):
    (header_size,) = struct.unpack("<Q", safetensors[:8])
    header, nodes, initializers = json.loads(safetensors[8 : 8 + header_size]), [], {}

    def op(kind, *inputs, **attributes):
        nodes.append(helper.make_node(kind, inputs, [f"n{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def constant(values, dtype=np.int64):
        return op("Constant", value=numpy_helper.from_array(np.array(values, dtype)))

    def weight(name):
        start, end = header[name]["data_offsets"]
        tensor = TensorProto(name=name, data_type=TensorProto.BFLOAT16, dims=header[name]["shape"])
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in {
            "location": "model.safetensors",
            "offset": 8 + header_size + start,
            "length": end - start,
        }.items():
            tensor.external_data.add(key=key, value=str(value))
        initializers[name] = tensor
        return op("Cast", name, to=TensorProto.FLOAT)

    def linear(x, name):
        product = op("MatMul", x, op("Transpose", weight(f"{name}.weight")))
        return op("Add", product, weight(f"{name}.bias")) if f"{name}.bias" in header else product

    def norm(x, name):
        return op("RMSNormalization", x, weight(f"{name}.weight"), epsilon=LLAMA_CONFIG["rms_norm_eps"])

    # This reshape fails unless the rows are padded as the contract says.
    ids = op("Reshape", op("Reshape", "input_ids", constant([0, -1, 64])), constant([0, -1]))
    positions = op("CumSum", op("Add", op("Mul", ids, constant(0)), constant(1)), constant(1), exclusive=1)
    angles = np.outer(np.arange(8192), Llama(**LLAMA_CONFIG).rope_parameters.frequencies(16))
    tables = [constant(np.cos(angles), np.float32), constant(np.sin(angles), np.float32), positions]
    embedding = weight("model.embed_tokens.weight")
    x = op("Gather", embedding, ids)
    for at in ("model.layers.0", "model.layers.1"):
        q, k, v = (linear(norm(x, f"{at}.input_layernorm"), f"{at}.self_attn.{part}_proj") for part in "qkv")
        q, k = op("RotaryEmbedding", q, *tables, num_heads=4), op("RotaryEmbedding", k, *tables, num_heads=2)
        attended = op("Attention", q, k, v, is_causal=1, q_num_heads=4, kv_num_heads=2)
        x = op("Add", x, linear(attended, f"{at}.self_attn.o_proj"))
        gate, up = (
            linear(norm(x, f"{at}.post_attention_layernorm"), f"{at}.mlp.{p}_proj") for p in ("gate", "up")
        )
        x = op("Add", x, linear(op("Mul", op("Mul", gate, op("Sigmoid", gate)), up), f"{at}.mlp.down_proj"))
    last = op("GatherND", norm(x, "model.norm"), op("Reshape", "last_pos", constant([-1, 1])), batch_dims=1)
    head = op("Gather", embedding, constant(code_ids))
    nodes.append(
        helper.make_node(
            "Gemm", [op("Reshape", last, constant([-1, HIDDEN])), head], ["cand_logits"], transB=1
        )
    )
    value = helper.make_tensor_value_info
    inputs = [
        value("input_ids", TensorProto.INT64, ["rows", "seq"]),
        value("last_pos", TensorProto.INT64, ["rows"]),
    ]
    outputs = [value("cand_logits", TensorProto.FLOAT, ["rows", 255])]
    graph = helper.make_graph(nodes, "bundle", inputs, outputs, list(initializers.values()))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=10)
