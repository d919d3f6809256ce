"""Accuracy, forgetting and transfer, in percent."""

import math
from collections.abc import Sequence

import numpy as np

from cflat_jax.data.stream import Task, TaskStream
from cflat_jax.storage.results import Accuracy, By, Stage


def class_scores(
    scores: np.ndarray,
    seen: Sequence[Task],
    classes: np.ndarray,
    true_labels: np.ndarray | None = None,
) -> np.ndarray:
    """Turns scores by label into scores by class, of the classes that have been seen.

    `classes` gives each label's class, or -1. With domains, a class scores as its best label.
    With `true_labels`, the classes outside each image's own task score minus infinity.
    """
    stop = seen[-1].stop
    scores = scores[:, :stop]
    if true_labels is not None:
        task_of = np.repeat(np.arange(len(seen)), [task.stop - task.start for task in seen])
        scores = np.where(task_of[true_labels, None] == task_of, scores, -np.inf)
    by_class = np.full((classes[:stop].max() + 1, len(scores)), -np.inf)
    living = np.flatnonzero(classes[:stop] >= 0)
    np.maximum.at(by_class, classes[living], scores.T[living])
    return by_class.T


def best_classes(scores: np.ndarray) -> np.ndarray:
    """Returns up to five classes for each image, with the best first."""
    return np.argsort(-scores, axis=1, kind="stable")[:, :5].copy()


def score_stage(
    best: np.ndarray, labels: np.ndarray, seen: Sequence[Task], classes: np.ndarray
) -> Stage:
    truth = classes[labels]
    hits = best == truth[:, None]
    correct = hits[:, 0]
    return Stage(
        pooled=percent(correct),
        by_task=[percent(correct[(task.start <= labels) & (labels < task.stop)]) for task in seen],
        by_class=[percent(correct[truth == c]) for c in range(classes[: seen[-1].stop].max() + 1)],
        top5=percent(hits.any(1)),
    )


def score_later_stage(
    best: np.ndarray, labels: np.ndarray, seen: Sequence[Task], stream: TaskStream
) -> Stage:
    """A figure over tasks whose test images are not all there would flatter, so it is NaN."""
    stage = score_stage(best, labels, seen, stream.classes)
    untested = stream.untested
    old_tasks = 1 if stream.is_few_shot else stream.earlier_tasks
    if not old_tasks:
        return stage
    correct = best[:, 0] == stream.classes[labels]
    is_old = labels < seen[old_tasks - 1].stop
    lacks = [((task.start <= untested) & (untested < task.stop)).any() for task in seen]
    return stage.model_copy(
        update={
            "by_task": np.where(lacks, math.nan, stage.by_task).tolist(),
            "old": percent(correct[is_old]),
            "new": percent(correct[~is_old]),
        }
        | dict.fromkeys(("pooled", "top5", "old") if any(lacks) else (), math.nan)
    )


def better_way(classifier: Stage, nearest_mean: Stage | None, is_cross_validated: bool) -> By:
    """Every class counts alike, or the large ones would decide at the cost of the small.

    Cross-validation cannot measure a class of one image, which the classifier serves better.
    """
    if nearest_mean is None:
        return "classifier"
    gains = np.subtract(nearest_mean.by_class, classifier.by_class)
    total = gains.sum() if is_cross_validated else np.nansum(gains)
    return "nearest-mean" if total > 0 else "classifier"


def percent(correct: np.ndarray) -> float:
    return round(100 * float(correct.mean()), 2) if len(correct) else math.nan


def summarise(stages: Sequence[Stage], online_tests: Sequence[tuple[int, float]] = ()) -> Accuracy:
    """`online_tests` are the images that had arrived at each, and its accuracy."""
    pooled = [s.pooled for s in stages]
    matrix = [s.by_task for s in stages]
    last = stages[-1]
    # A task's best accuracy may be its last, so that no drop is negative.
    columns = ([row[i] for row in matrix[i:]] for i in range(len(matrix) - 1))
    # A task that only added images to known classes was never tested, and has nothing to forget.
    drops = [np.nanmax(column) - column[-1] for column in columns if not math.isnan(column[0])]
    unchanged = math.nan if math.isnan(last.pooled) else 0.0
    gains = [stage.next_task - 100 / len(stage.by_class or [0]) for stage in stages[:-1]]
    online = [accuracy for _, accuracy in online_tests]
    optional = {
        "anytime": round(float(np.mean(online)), 2) if online else math.nan,
        "old_accuracy": last.old,
        "new_accuracy": last.new,
        "top5": last.top5,
        "forward_transfer": round(float(np.mean(gains)), 2) if gains else math.nan,
    }
    return Accuracy(
        avg=round(float(np.mean(pooled)), 2),
        last=pooled[-1],
        forgetting=round(float(np.mean(drops)), 2) if drops else unchanged,
        stage_accuracy=pooled,
        accuracy_matrix=matrix,
        online_tests=list(online_tests),
        class_accuracy=last.by_class,
        **{name: value for name, value in optional.items() if not math.isnan(value)},
    )
