"""What `train` reports: an evaluation of held-out answers, and the labels that look wrong.

As JSON, it is a stored format.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from nimble_worker.core.answers import confidence_from
from nimble_worker.evaluation.evaluation import Evaluation, evaluate_questions
from nimble_worker.evaluation.graded import Graded, GradedAnswer, Source
from nimble_worker.evaluation.runs import Run
from nimble_worker.training.fitting import HeldOut
from nimble_worker.training.labelling import NO_LABEL, Labelling

# How many times as likely as its label another option must be, for a row to be worth a second look.
_SUSPECT_ODDS = 5
# The recall of its label, and the precision of the answer, under which the head is the likelier culprit.
_TRUSTED = 0.75


class Suspect(GradedAnswer):
    question: str
    label_probability: float


class Training(Evaluation):
    encoder: str
    head: str
    suspects: list[Suspect]


def report_of(
    run: Run, sources: Sequence[Source], labelling: Labelling, held_out: HeldOut, encoder: str, target: float
) -> Training:
    suspects: list[Suspect] = []
    unfamiliar = held_out.unfamiliar.tolist()

    def answers() -> Iterator[tuple[str, list[Graded]]]:
        for question, labels in zip(labelling.questions, labelling.labels.T, strict=True):
            rows, graded = held_out.probabilities[question.id], []
            for index in np.flatnonzero(labels != NO_LABEL).tolist():
                shares = rows[index]
                confidence = confidence_from(question.kind, shares.tolist())
                # No figure reads the logits.
                graded.append(
                    Graded(
                        sources[index],
                        question,
                        int(labels[index]),
                        shares,
                        shares,
                        confidence,
                        unfamiliar[index],
                    )
                )
            suspects.extend(_suspects(graded))
            yield question.id, graded

    evaluation = evaluate_questions(replace(run, unfamiliar=fmean(unfamiliar)), answers(), target)
    return Training(
        **dict(evaluation),
        encoder=encoder,
        head=held_out.summary,
        suspects=sorted(suspects, key=lambda each: (each.label_probability, each.file, each.row)),
    )


def _suspects(answers: Sequence[Graded]) -> Iterator[Suspect]:
    rows, decisions = Counter(each.label for each in answers), Counter(each.decision for each in answers)
    right = Counter(each.label for each in answers if each.right)
    for answer in (each for each in answers if not each.right):
        # One is added, so that a few lucky rows earn no trust.
        recall = right[answer.label] / (rows[answer.label] + 1)
        precision = right[answer.decision] / (decisions[answer.decision] + 1)
        own, other = answer.probabilities[answer.label], answer.probabilities[answer.decision]
        if other > max(0.5, _SUSPECT_ODDS * own) and min(recall, precision) >= _TRUSTED:
            yield Suspect(**dict(GradedAnswer.of(answer)), question=answer.question.id, label_probability=own)
