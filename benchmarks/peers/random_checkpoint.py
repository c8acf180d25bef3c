"""Saves a Qwen3.5 text model with random weights. Arguments: a folder, its config as JSON, and a device."""

import json
import sys

import torch
import transformers

torch.manual_seed(0)
with torch.device(sys.argv[3]):
    config = transformers.Qwen3_5TextConfig(**json.loads(sys.argv[2]))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
model.save_pretrained(sys.argv[1], max_shard_size="100GB")
