import json
from contextlib import closing

import numpy as np

from nimble_worker.checkpoints.files import ignore_progress
from nimble_worker.core.job import Job
from nimble_worker.core.settings import model_settings
from nimble_worker.store.resolve import open_layout, open_model
from nimble_worker.worker.pipeline import Pipeline
from tests.tiny_encoders import FIXTURE, TEXTS

REFERENCE = json.loads(FIXTURE.read_text())


def opened(folder, **settings):
    return closing(Pipeline(model_settings(model=str(folder), **{"threads": 1} | settings), ignore_progress))


def answer(pipeline, state):
    return pipeline.enqueue(Job(state, (), logits=True)).result()


def outputs(folder, texts=TEXTS, **settings):
    """A classifier's logits, or a bare encoder's vectors."""
    with opened(folder, **settings) as pipeline:
        if not pipeline.questions:
            return np.array([pipeline.embed(Job(text, ())).result() for text in texts])
        return np.array([[*answer(pipeline, text).answers["label"].logits.values()] for text in texts])


def built(folder, **settings):
    return open_model(model_settings(model=str(folder), **settings), "cpu", ignore_progress)


def layout_of(folder, **settings):
    return open_layout(model_settings(model=str(folder), **settings))


def windows(layout, state):
    return [tree.prefix for tree in layout.plan(Job(state, ())).trees]
