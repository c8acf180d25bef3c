"""Flide as a peer. Arguments: the checkpoint's folder, and a JSON object of options."""

import json
import sys

import flide
import torch
from flide import formats
from safetensors import safe_open
from serving import serve

folder, options = sys.argv[1], json.loads(sys.argv[2])


@formats.register("code-logits")
class CodeLogits(formats.Format):
    """Token ids come ready made, so a format has only its head to give."""

    def __init__(self, _folder):
        pass

    def load_heads(self, backbone):
        with safe_open(f"{folder}/model.safetensors", "pt") as weights:
            head = weights.get_tensor("lm_head.weight")[options["codes"]].to(backbone.device, torch.float32)
        return {"codes": lambda hidden: hidden.float() @ head.T}


invariant = options["batch_invariant"]
device = {"cuda": "cuda:0"}.get(options["device"], options["device"])
engine = flide.Engine(folder, format="code-logits", device=device, batch_invariant=invariant)


def score(prefix, branches):
    # The modes are those that its own single-request path picks.
    plan = formats.Plan(prefix, branches, (formats.Read("codes"),))
    (outputs,), _ = engine.forward([plan], "batch" if invariant else "graphs")
    return [reads[0][0] for reads in outputs]


serve(score, f"flide {flide.__version__}, torch {torch.__version__}")
