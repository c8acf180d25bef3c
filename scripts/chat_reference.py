"""Records transformers' tokens and logits for decoders under their own chat templates.

Only the user's message is ours: transformers renders the template around it, and tokenizes the whole.
"""

import json
import tempfile
from pathlib import Path

import torch
import transformers

from nimble_worker.core.job import job_from
from nimble_worker.core.settings import model_settings
from nimble_worker.prompts.chat import SYSTEM_PROMPT, ChatLayout, Frame
from nimble_worker.prompts.tokenizer import FileTokenizer
from nimble_worker.store.recipe import recipe_for
from tests.chat_models import CHAT_JOBS, FIXTURE, PRETRAINED, WRITERS


@torch.inference_mode()
def reference(name):
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, output_loading_info=True
    )
    if any(loading.values()):
        raise ValueError(f"transformers does not read {name} as it is stored: {loading}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ours = FileTokenizer(recipe_for(model_settings(model=name)).tokenizer_file())
    unframed = ChatLayout(ours, Frame("", ""), 8192)
    tokens, logits = {}, {}
    for title, document in CHAT_JOBS.items():
        job = job_from(document)
        for question, (message, _) in zip(job.questions, unframed.prompts(job), strict=True):
            turns = [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": message}]
            ids = tokenizer.apply_chat_template(
                turns, add_generation_prompt=True, enable_thinking=False, return_tensors="pt"
            )["input_ids"]
            row = model(input_ids=ids, logits_to_keep=1, use_cache=False).logits[0, -1]
            # Llama 2 was trained on `[/INST] A`.
            space = "\u2581" if tokenizer.chat_template.endswith("[/INST]") else ""
            letters = unframed.codes[: len(question.options)]
            codes = tokenizer.convert_tokens_to_ids([space + letter for letter in letters])
            logits.setdefault(title, {})[question.id] = [round(logit, 6) for logit in row[codes].tolist()]
            tokens.setdefault(title, []).append(ids[0].tolist())
    return {"tokens": tokens["ticket"], "logits": logits}


if __name__ == "__main__":
    recorded = {"made with": {module.__name__: module.__version__ for module in (torch, transformers)}}
    recorded[PRETRAINED] = reference(PRETRAINED)
    with tempfile.TemporaryDirectory() as scratch:
        for case, write in WRITERS.items():
            recorded[case] = reference(str(write(Path(scratch, case))))
    lines = ",\n".join(f"{json.dumps(case)}: {json.dumps(value)}" for case, value in recorded.items())
    FIXTURE.write_text(f"{{\n{lines}\n}}\n")
