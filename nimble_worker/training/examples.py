"""Labelled embeddings as the matrices that a fit reads, and their folds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nimble_worker.core.job import Question
from nimble_worker.evaluation.graded import FOLDS, Flags, Integers, grouped
from nimble_worker.tasks.head import Matrix, option_spans


@dataclass(frozen=True)
class Block:
    """Questions that share their settings: a choice, a score, or all nouls that the same rows answer."""

    questions: list[Question]
    # Of their options, among those of all questions.
    columns: Integers


@dataclass(frozen=True)
class Examples:
    """The rows, and after them the options' names."""

    embeddings: Matrix
    # A column for each option: 1 where it is the label.
    targets: Matrix
    # Negative for a name.
    groups: Integers
    blocks: list[Block]

    @classmethod
    def of(
        cls,
        embeddings: Matrix,
        questions: Sequence[Question],
        labels: Integers,
        groups: Integers,
        names: Mapping[tuple[str, int], Matrix],
    ) -> "Examples":
        spans, count = option_spans(questions), len(labels)
        targets = np.zeros((count + len(names), spans[-1].stop), np.float32)
        starts = {question.id: span.start for question, span in zip(questions, spans, strict=True)}
        for question, span, column in zip(questions, spans, labels.T, strict=True):
            targets[:count, span] = column[:, None] == np.arange(len(question.options))
        together = grouped(
            range(len(questions)),
            lambda n: (labels[:, n] < 0).tobytes() if questions[n].kind == "noul" else n,
        )
        blocks = [
            Block([questions[n] for n in numbers], np.r_[tuple(spans[n] for n in numbers)])
            for numbers in together.values()
        ]
        block_of = {question.id: block for block in blocks for question in block.questions}
        for row, (name, option) in zip(targets[count:], sorted(names), strict=True):
            # A tag's name is an example of that tag, and of none of the others.
            row[[starts[other.id] for other in block_of[name].questions if other.id != name]] = 1
            row[starts[name] + option] = 1
        return cls(
            np.vstack([embeddings, *(names[key] for key in sorted(names))], dtype=np.float32),
            targets,
            np.concatenate([np.unique(groups, return_inverse=True)[1], -1 - np.arange(len(names))]),
            blocks,
        )

    def only(self, rows: Flags) -> "Examples":
        return replace(
            self, embeddings=self.embeddings[rows], targets=self.targets[rows], groups=self.groups[rows]
        )

    def labelled(self, block: Block) -> Flags:
        return np.asarray(self.targets[:, block.columns].any(axis=1))

    def distinct(self) -> Integers:
        """The first row of each group."""
        groups, rows = np.unique(self.groups, return_index=True)
        return rows[groups >= 0]

    def strata(self, rows: Integers) -> Integers:
        """The column of each row's rarest label."""
        targets = self.targets[rows]
        return np.asarray((targets / (1 + targets.sum(axis=0))).argmax(axis=1))

    def folds(self) -> Integers:
        """Each label's groups are dealt out evenly. A name is in no fold, so it is never held out."""
        rows = self.distinct()
        order = np.lexsort((np.random.RandomState(0).permutation(len(rows)), self.strata(rows)))
        return np.where(self.groups < 0, -1, (np.argsort(order) % FOLDS)[self.groups.clip(0)])
