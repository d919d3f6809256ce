"""Accuracy and forgetting, in percent."""

from collections.abc import Sequence

import numpy as np

from cflat_jax.data.stream import Task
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
    return Stage(pooled=_percent(correct), by_task=[_percent(part) for part in by_task])


def _percent(correct: np.ndarray) -> float:
    return round(100 * float(correct.mean()), 2)


def summarise(stages: Sequence[Stage]) -> Accuracy:
    pooled, matrix = [s.pooled for s in stages], [s.by_task for s in stages]
    # A task's best accuracy may be its last, so that no drop is negative.
    drops = [max(row[i] for row in matrix[i:]) - matrix[-1][i] for i in range(len(matrix) - 1)]
    return Accuracy(
        avg=round(float(np.mean(pooled)), 2),
        last=pooled[-1],
        forgetting=round(float(np.mean(drops)), 2) if drops else 0.0,
        stage_accuracy=pooled,
        accuracy_matrix=matrix,
    )
