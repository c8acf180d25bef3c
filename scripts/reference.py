"""Compares nimble-worker with transformers and peft, or records their logits for the tests.

    make reference                                                   # rewrites the tests' fixture
    make compare ARGS='--model nimble --device cuda --jobs my.jsonl'  # real weights, on your GPU

The reference runs a row per question in fp32. It is given the prompts as text and tokenizes them
itself. Nimble in fp32 needs 40 GB; on a smaller card, add --reference-device cpu.
"""

import argparse
import json
import math
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import peft
import torch
import transformers

from nimble_worker import Classifier, ScoringError
from nimble_worker.checkpoints.sources import require, weight_files
from nimble_worker.core.images import local_images
from nimble_worker.core.job import job_from
from nimble_worker.core.settings import model_settings
from nimble_worker.prompts.nimble import nimble_contract
from nimble_worker.store.recipe import recipe_for
from nimble_worker.store.resolve import open_layout
from scripts.lfm2_reference import ChatReference
from tests import reference_jobs, tiny_models

FIXTURE = Path(tiny_models.__file__).with_name("fixtures") / "reference.json"


class Reference:
    def __init__(self, model, adapter=None, device="cpu"):
        settings = model_settings(model=model, adapter=adapter)
        recipe = recipe_for(settings)
        self.layout = open_layout(settings)
        self.tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(recipe.tokenizer_file()))
        weight_files(recipe.files.weights)
        self.model = load_model(require(recipe.files.weights, "config.json").parent, device)
        self.is_t5 = self.model.config.is_encoder_decoder
        for source in recipe.files.adapters:
            require(source, "adapter_model.safetensors")
            folder = require(source, "adapter_config.json").parent
            self.model = peft.PeftModel.from_pretrained(self.model, folder).merge_and_unload()

    @torch.inference_mode()
    def logits(self, job):
        read = self._likelihoods if self.is_t5 else self._code_logits
        prompts = [text for text, _ in self.layout.prompts(job)]
        return {
            question.id: read(text, question) for question, text in zip(job.questions, prompts, strict=True)
        }

    def _code_logits(self, prompt, question):
        codes = nimble_contract().codes.strings[: len(question.options)]
        row = self.model(input_ids=self._ids(prompt), logits_to_keep=1, use_cache=False).logits[0, -1]
        return [row[self._ids(code).item()].item() for code in codes]

    def _likelihoods(self, prompt, question):
        replies = {
            "noul": ["no", "yes"],
            "choice": prompt.partition("OPTIONS: - ")[2].split(" - "),
            "score": [option.description for option in question.options],
        }[question.kind]
        encoded = self.model.get_encoder()(self._ids(prompt + "</s>"))
        totals = []
        for reply in replies:
            labels = self._ids(reply + "</s>")
            totals.append(-self.model(encoder_outputs=encoded, labels=labels).loss.item() * labels.numel())
        return totals

    def _ids(self, text):
        encoded = self.tokenizer(text, add_special_tokens=False, truncation=False, return_tensors="pt")
        return encoded.input_ids.to(self.model.device)


def load_model(folder, device):
    config = transformers.AutoConfig.from_pretrained(folder)
    loader = getattr(transformers, config.architectures[0])
    return loader.from_pretrained(folder, dtype=torch.float32).to(device).eval()


def record_fixtures(_):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        qwen = tiny_models.write_qwen(folder / "qwen")
        patterned = {"use_rslora": True, "alpha_pattern": {"down_proj": 2, "layers.0.mlp.up_proj": 16}}
        ticket = {"ticket": reference_jobs.TICKET}
        cases = {
            "tiny-llama": (tiny_models.write_llama(folder / "llama"), None, reference_jobs.JOBS),
            "tiny-qwen": (qwen, None, ticket),
            "quiet-qwen": (tiny_models.write_qwen(folder / "quiet", key_loudness=1e-3), None, ticket),
            "tiny-qwen+lora": (qwen, tiny_models.write_qwen_adapter(folder / "lora"), reference_jobs.JOBS),
            "tiny-qwen+rslora": (qwen, tiny_models.write_qwen_adapter(folder / "rs", **patterned), ticket),
            "tiny-t5": (tiny_models.write_t5(folder / "t5"), None, reference_jobs.JOBS),
        }
        for name in ("HuggingFaceTB/SmolLM2-135M-Instruct", "flan-t5-base"):
            cases[name] = (name, None, reference_jobs.PRETRAINED_JOBS)
        recorded = {
            "made with": {module.__name__: module.__version__ for module in (torch, transformers, peft)}
        }
        for case, (model, adapter, jobs) in cases.items():
            reference = Reference(model, adapter)
            recorded[case] = {
                name: {
                    key: [round(x, 6) for x in row] for key, row in reference.logits(job_from(job)).items()
                }
                for name, job in jobs.items()
            }
    lines = ",\n".join(f"{json.dumps(case)}: {json.dumps(value)}" for case, value in recorded.items())
    FIXTURE.write_text(f"{{\n{lines}\n}}\n")


def compare(options):
    jobs = list(reference_jobs.PRETRAINED_JOBS.values())
    if options.jobs:
        with options.jobs.open(encoding="utf-8-sig") as lines:
            jobs = [json.loads(line) for line in lines if line.strip()]
    jobs = [job_from(document, local_images(options.image)) for document in jobs]
    # One after the other, so that the device never has to hold both.
    flags = {"adapter": options.adapter, "device": options.device, "precision": options.precision}
    with Classifier(options.model, gpu_tuning=options.gpu_tuning, **flags) as classifier:
        ours = [our_logits(classifier, job) for job in jobs]
    on_gpu = classifier.fingerprint.device.startswith("cuda")
    is_chat = classifier.fingerprint.layout.startswith("chat")
    reference = (ChatReference if is_chat else Reference)(
        options.model, options.adapter, options.reference_device or ("cuda" if on_gpu else "cpu")
    )
    gaps, flipped = [], 0
    for job, answered in zip(jobs, ours, strict=True):
        for key, expected in reference.logits(job).items() if answered else ():
            found = answered[key]
            gaps.append(max(abs(a - b) for a, b in zip(found, expected, strict=True)))
            flipped += found.index(max(found)) != expected.index(max(expected))
    report = {
        "fingerprint": classifier.fingerprint.model_dump(),
        "decisions compared": len(gaps),
        "largest logit gap": max(gaps, default=None),
        "mean logit gap": math.fsum(gaps) / len(gaps) if gaps else None,
        "flipped decisions": flipped,
        "jobs that failed with NaN or on the device": ours.count(None),
        "decisions with NaN in the reference": sum(map(math.isnan, gaps)),
    }
    print(json.dumps(report, indent=2))
    sys.exit(None in ours or not all(gap <= options.tolerance for gap in gaps))


def our_logits(classifier, job):
    try:
        result = classifier.submit(replace(job, logits=True)).result()
    except ScoringError as error:
        print(error, file=sys.stderr)
        return None
    return {key: list(answer.logits.values()) for key, answer in result.answers.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    commands.add_parser("fixtures").set_defaults(run=record_fixtures)
    comparing = commands.add_parser("compare")
    comparing.set_defaults(run=compare)
    for flag in ("--model", "--adapter", "--gpu-tuning", "--reference-device"):
        comparing.add_argument(flag)
    for flag in ("--device", "--precision"):
        comparing.add_argument(flag, default="auto")
    comparing.add_argument("--jobs", type=Path, help="JSON Lines, a job a line; default: the tests' jobs")
    comparing.add_argument("--image", action="append", default=[], help="a file to add to every job")
    comparing.add_argument("--tolerance", type=float, default=0.05, help="exit 1 on a larger logit gap")
    arguments = parser.parse_args()
    arguments.run(arguments)
