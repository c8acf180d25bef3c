"""llama.cpp's server as a peer, with its prefix reuse on. Arguments: a Llama folder, and JSON options."""

import json
import math
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import gguf
from safetensors.torch import load_file
from serving import serve

folder, options = Path(sys.argv[1]), json.loads(sys.argv[2])


def write_gguf(path, kind):
    config, tokenizer = (
        json.loads((folder / f"{name}.json").read_text()) for name in ("config", "tokenizer")
    )
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get))
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half_head = config["hidden_size"] // config["num_attention_heads"] // 2
    for name, tensor in load_file(folder / "model.safetensors").items():
        values = tensor.float().numpy()
        if "q_proj" in name or "k_proj" in name:
            # llama.cpp rotates neighbouring channels, where the checkpoint pairs a head's two halves.
            values = values.reshape(-1, 2, half_head, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        stored = gguf.GGMLQuantizationType[kind if values.ndim == 2 else "F32"]
        writer.add_tensor(names.get_name(name, (".weight",)), gguf.quantize(values, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def post(route, body=None):
    request = urllib.request.Request(f"http://127.0.0.1:{port}/{route}", body and json.dumps(body).encode())
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.load(response)


def score(prefix, branches):
    """It gives no logits, so the codes are all raised alike and their probabilities read instead."""
    codes, rows = options["codes"], []
    reading = {
        "logit_bias": [[code, 50] for code in codes],
        "n_probs": len(codes),
        "post_sampling_probs": True,
    }
    sampling = {"n_predict": 1, "samplers": ["top_k"], "top_k": len(codes)}
    for branch in branches:
        reply = post("completion", {"prompt": prefix + branch, "cache_prompt": True, **reading, **sampling})
        assert not rows or reply["timings"]["cache_n"] >= len(prefix), "the prefix was computed again"
        shares = {token["id"]: token["prob"] for token in reply["completion_probabilities"][0]["top_probs"]}
        rows.append([math.log(shares[code]) for code in codes])
    return rows


with socket.create_server(("127.0.0.1", 0)) as probe:
    port = probe.getsockname()[1]
with tempfile.TemporaryDirectory() as scratch:
    write_gguf(f"{scratch}/model.gguf", options["type"])
    flags = f"--host 127.0.0.1 --port {port} --threads {options['threads']} --parallel 1 --ctx-size 8192"
    # Its second cache, of whole earlier prompts, only costs time when every job is new.
    command = [options["server"], "--model", f"{scratch}/model.gguf", *flags.split(), "--cache-ram", "0"]
    with subprocess.Popen([*command, *options.get("flags", ())], stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                try:
                    build = post("props")["build_info"]
                    break
                except urllib.error.URLError:
                    time.sleep(0.2)
            else:
                sys.exit(f"llama-server exited with {server.returncode}")
            serve(score, f"llama.cpp {build}")
        finally:
            server.terminate()
