"""Holds the entailment layout to transformers, which tokenizes and frames each pair for itself."""

from contextlib import closing

import numpy as np
import torch
import transformers

from nimble_worker.checkpoints.files import ignore_progress
from nimble_worker.core.job import job_from
from nimble_worker.core.settings import model_settings
from nimble_worker.worker.pipeline import Pipeline
from tests.tiny_entailment import HYPOTHESES, JOB


@torch.inference_mode()
def reference(name):
    """The log-odds that the job's state entails each hypothesis."""
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    (column,) = (column for column, label in model.config.id2label.items() if label.lower() == "entailment")
    rows = torch.cat(
        [model(**tokenizer(JOB["state"], each, return_tensors="pt")).logits for each in HYPOTHESES]
    )
    return rows.double().softmax(dim=1)[:, column].logit().numpy()


def entailment_case(name):
    with closing(Pipeline(model_settings(model=name, precision="fp32"), ignore_progress)) as pipeline:
        answers = pipeline.enqueue(job_from(JOB)).result().answers.values()
    found = [logit for answer in answers for logit in answer.logits.values()]
    yield "fp32, against the reference", np.abs(found - reference(name)).max()
