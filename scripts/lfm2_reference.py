"""Records transformers' logits for the tiny LFM2 checkpoints: a part of `make reference`.

The reference runs a row per question in fp32, in a single pass. It is given each prompt as text and
each image as a file, and tokenizes, resizes and tiles them itself.
"""

import io
import json
import tempfile
from pathlib import Path

import peft
import torch
import transformers
from PIL import Image

from nimble_worker.checkpoints.sources import require, weight_files
from nimble_worker.core.settings import model_settings
from nimble_worker.store.recipe import recipe_for
from nimble_worker.store.resolve import open_layout
from tests import lfm2_jobs


class ChatReference:
    def __init__(self, model, adapter=None, device="cpu"):
        settings = model_settings(model=model, adapter=adapter)
        recipe, self.layout = recipe_for(settings), open_layout(settings)
        folder = weight_files(recipe.files.weights)[0].parent
        loader = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
        self.model, loading = loader.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
        if any(loading.values()):
            raise ValueError(f"transformers does not read {folder} as it is stored: {loading}")
        for source in recipe.files.adapters:
            require(source, "adapter_model.safetensors")
            trained = require(source, "adapter_config.json").parent
            self.model = peft.PeftModel.from_pretrained(self.model, trained).merge_and_unload()
        self.model.to(device)
        self.processor = transformers.AutoProcessor.from_pretrained(folder)
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)

    @torch.inference_mode()
    def logits(self, job):
        opened = [Image.open(io.BytesIO(image.data)) for image in job.images]
        images = {"images": [opened]} if opened else {}
        found = {}
        for question, (prompt, tokens) in zip(job.questions, self.layout.prompts(job), strict=True):
            inputs = self.processor(
                text=[prompt], **images, add_special_tokens=False, truncation=False, return_tensors="pt"
            )
            if tuple(inputs["input_ids"][0].tolist()) != tokens:
                raise ValueError(f"the processor gives other tokens than the layout for {question.id}")
            inputs.pop("token_type_ids", None)
            row = self.model(**inputs.to(self.model.device), logits_to_keep=1, use_cache=False).logits[0, -1]
            codes = self.tokenizer.convert_tokens_to_ids(list(self.layout.codes[: len(question.options)]))
            found[question.id] = [round(logit, 6) for logit in row[codes].tolist()]
        return found


def record():
    recorded = {"made with": {module.__name__: module.__version__ for module in (torch, transformers)}}
    with tempfile.TemporaryDirectory() as scratch:
        for name, (write, cases) in lfm2_jobs.CHECKPOINTS.items():
            reference = ChatReference(write(Path(scratch) / name))
            recorded[name] = {case: reference.logits(lfm2_jobs.job_of(case)) for case in cases}
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(value)}" for name, value in recorded.items())
    lfm2_jobs.FIXTURE.write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    record()
