"""A whole training: embed each distinct row once, fit the head, and grade it."""

import json
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from nimble_worker.core.errors import NimbleError, SettingsError
from nimble_worker.core.job import Question
from nimble_worker.evaluation.graded import grouped
from nimble_worker.evaluation.runs import Failure, RowCounts, Run, counted, nothing_scored, warning_kind
from nimble_worker.store.built import DIGEST_CHARACTERS
from nimble_worker.tasks.folder import questions_digest
from nimble_worker.tasks.head import FittedHead, Matrix
from nimble_worker.training.encoder import Encoder
from nimble_worker.training.fitting import fit_head
from nimble_worker.training.labelling import Labelling, label_examples, places, with_near_duplicates
from nimble_worker.training.reading import Dataset
from nimble_worker.training.report import Training, report_of


def labelling_of(dataset: Dataset, given: Sequence[Question]) -> Labelling:
    """Raises SettingsError for labels that cannot be learnt. It needs no model."""
    dataset.failures.sort(key=lambda failure: (failure.file, failure.row))
    if dataset.failures and not dataset.examples:
        raise nothing_scored(dataset.failures[0])
    if not dataset.examples:
        raise SettingsError(f"no row of {', '.join(jobs.table.name for jobs in dataset.files)} has a label")
    try:
        return label_examples(dataset.examples, dataset.names, given)
    except SettingsError as error:
        if not dataset.failures:
            raise
        # No report follows to list them, and they may be the cause.
        first, rows = dataset.failures[0], counted(len(dataset.failures), "row")
        raise SettingsError(
            f"{error}\nThat is without {rows} that could not be read; "
            f"{first.file}, row {first.row}: {first.message}"
        ) from None


def embed_examples(dataset: Dataset, encoder: Encoder, on_row: Callable[[], None]) -> Matrix:
    """A row for each example. Those that the encoder refuses move to the dataset's failures."""
    examples, embeddings = dataset.examples, np.empty((0, 0), np.float32)
    copies, is_read = grouped(range(len(examples)), lambda i: examples[i].key), np.ones(len(examples), bool)
    for key, vector, warnings in encoder.embed_all(dataset.distinct_jobs()):
        for index in copies[key]:
            if isinstance(vector, NimbleError):
                source, is_read[index] = examples[index].source, False
                dataset.failures.append(Failure.of(source.file, source.row, vector))
            else:
                if not embeddings.size:
                    embeddings = np.empty((len(examples), len(vector)), np.float32)
                embeddings[index] = vector
                dataset.warnings += [(warning, examples[index].source) for warning in warnings]
            on_row()
    dataset.examples = [example for example, kept in zip(examples, is_read, strict=True) if kept]
    return embeddings[is_read] if is_read.any() and not is_read.all() else embeddings


def fit_and_grade(
    name: str,
    dataset: Dataset,
    labelling: Labelling,
    encoder: Encoder,
    embeddings: Matrix,
    target: float,
    on_progress: Callable[[float], None],
) -> tuple[FittedHead, Training]:
    labelling = with_near_duplicates(labelling, dataset.examples, embeddings)
    questions, unlabelled = labelling.questions, dataset.unlabelled
    names = encoder.embed_names(questions)
    head, held_out = fit_head(embeddings, questions, labelling.labels, labelling.groups, names, on_progress)
    digests = {"head": head.digest, "task": questions_digest(head.questions)}
    counts = RowCounts(scored=len(embeddings), unlabelled=len(unlabelled), failed=len(dataset.failures))
    notes = [f"{counted(len(unlabelled), 'row')} without a label, left out ({places(unlabelled)})."]
    notes = notes * bool(unlabelled) + labelling.notes
    for alike in grouped(dataset.warnings, lambda each: warning_kind(each[0])).values():
        rows = places(source for _, source in alike)
        notes.append(f"{counted(len(alike), 'warning')} like this: {alike[0][0]} ({rows}).")
    notes += _column_notes(list(dataset.files[0].text_columns))
    fingerprint = encoder.fingerprint.model_copy(
        update={key: digest[:DIGEST_CHARACTERS] for key, digest in digests.items()}
    )
    run = Run(name, fingerprint, (), counts, dataset.failures, notes, labelling.tags)
    # A copy is no new evidence for a safe threshold.
    groups = zip(dataset.examples, labelling.groups.tolist(), strict=True)
    sources = [replace(example.source, text_hash=f"{group:016x}") for example, group in groups]
    return head, report_of(run, sources, labelling, held_out, encoder.name, target)


def _column_notes(columns: Sequence[str]) -> Iterator[str]:
    if len(columns) > 1:
        flags = " ".join(f"--text-column {shlex.quote(column)}" for column in columns)
        state = json.dumps(dict.fromkeys(columns, "..."), ensure_ascii=False)
        yield (
            f"The model does not remember its columns. Give batch, eval and calibrate {flags}, "
            f"and give a job the state {state}. The figures hold only for that."
        )
