"""Accuracy and forgetting, in percent."""

import math
from collections.abc import Sequence

import numpy as np

from cflat_jax.data.stream import Task, TaskStream
from cflat_jax.results import Accuracy, Stage


def best_labels(
    scores: np.ndarray, seen: Sequence[Task], true_labels: np.ndarray | None = None
) -> np.ndarray:
    """Among the classes seen; with `true_labels`, among those of each image's own task."""
    scores = scores[:, : seen[-1].stop]
    if true_labels is not None:
        task_of = np.repeat(np.arange(len(seen)), [task.stop - task.start for task in seen])
        scores = np.where(task_of[true_labels, None] == task_of, scores, -np.inf)
    return scores.argmax(1)


def score_stage(
    predicted: np.ndarray, labels: np.ndarray, seen: Sequence[Task], classes: np.ndarray
) -> Stage:
    """A prediction is right if its label stands for the right class, in whichever domain."""
    correct = classes[predicted] == classes[labels]
    by_task = [correct[(task.start <= labels) & (labels < task.stop)] for task in seen]
    return Stage(pooled=percent(correct), by_task=[percent(part) for part in by_task])


def score_later_stage(
    predicted: np.ndarray, labels: np.ndarray, seen: Sequence[Task], stream: TaskStream
) -> Stage:
    """A figure over tasks whose test images are not all there would flatter, so it is NaN."""
    stage, untested = score_stage(predicted, labels, seen, stream.classes), stream.untested
    if not stream.earlier_tasks:
        return stage
    correct = stream.classes[predicted] == stream.classes[labels]
    is_old = labels < seen[stream.earlier_tasks].start
    lacks = [((task.start <= untested) & (untested < task.stop)).any() for task in seen]
    return Stage(
        pooled=math.nan if any(lacks) else stage.pooled,
        by_task=np.where(lacks, math.nan, stage.by_task).tolist(),
        old=percent(correct[is_old]),
        new=percent(correct[~is_old]),
    )


def percent(correct: np.ndarray) -> float:
    return round(100 * float(correct.mean()), 2) if len(correct) else math.nan


def summarise(stages: Sequence[Stage]) -> Accuracy:
    pooled, matrix = [s.pooled for s in stages], [s.by_task for s in stages]
    # A task's best accuracy may be its last, so that no drop is negative.
    columns = ([row[i] for row in matrix[i:]] for i in range(len(matrix) - 1))
    # A task that only added images to known classes was never tested, and has nothing to forget.
    drops = [np.nanmax(column) - column[-1] for column in columns if not math.isnan(column[0])]
    ends = (None if math.isnan(value) else value for value in (stages[-1].old, stages[-1].new))
    return Accuracy(
        avg=round(float(np.mean(pooled)), 2),
        last=pooled[-1],
        forgetting=round(float(np.mean(drops)), 2) if drops else 0.0,
        stage_accuracy=pooled,
        accuracy_matrix=matrix,
        **dict(zip(("old_accuracy", "new_accuracy"), ends, strict=True)),
    )
