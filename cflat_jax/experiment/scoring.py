"""Tests a method after each task, without running a frozen network on an image twice."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from cflat_jax.data.batches import Batch
from cflat_jax.data.stream import Task, TaskStream
from cflat_jax.experiment.calibration import calibrated
from cflat_jax.experiment.metrics import best_classes, class_scores, percent, score_later_stage
from cflat_jax.methods.core.base import Method, Scores
from cflat_jax.storage.results import Stage
from cflat_jax.training.inference import Reader

_CALIBRATING_IMAGES = 5000
"""All scores of all images would not fit in memory for a large benchmark."""
Scored: TypeAlias = Iterable[tuple[np.ndarray, Scores]]
"""Batches of labels, each with its images' scores."""


class _Verdicts(NamedTuple):
    """What one way of predicting makes of some images."""

    labels: np.ndarray
    best: np.ndarray
    """Each image's best classes, in order."""
    sampled_labels: np.ndarray
    sampled_scores: np.ndarray


@dataclasses.dataclass
class Scorer:
    method: Method
    stream: TaskStream
    reader: Reader
    task_is_known: bool
    room: int
    """Bytes of the host's memory that are left for frozen networks' outputs."""
    _kept: dict[tuple[int, Hashable], Any] = dataclasses.field(default_factory=dict)

    def __call__(self, state: Any, task: Task) -> tuple[Stage, Stage | None]:
        """Returns the classifier's accuracy, and the nearest mean's."""
        stream = self.stream
        seen = stream.tasks[: task.number + 1]
        if stream.is_cross_validated:
            count = len(stream.train) + sum(stream.earlier_counts.values())
            scored = self.method.cross_validated(state)
        else:
            count = len(stream.test.between(0, task.stop))
            scored = self._tested(state, task, count)
        ways, choices = self._verdicts(scored, seen, count)
        stages = [self._stage(verdicts, seen) for verdicts in ways]

        if task == stream.tasks[-1] and choices:
            use = [percent(column) for column in np.concatenate(choices).T]
            stages[0] = stages[0].model_copy(update={"prompt_use": use})
        # New classes, unlike new domains, have no outputs before they are learned.
        if task != stream.tasks[-1] and stream.domains:
            stages = self._with_next_domain(stages, state, seen)
        return stages[0], stages[1] if len(stages) > 1 else None

    def _tested(self, state: Any, task: Task, count: int) -> Iterator[tuple[np.ndarray, Scores]]:
        """Scores the first `count` test images, since the split is sorted by label."""
        size = self.reader.batch_size
        starts = itertools.count(0, size)

        def score(batch: Batch) -> Scores:
            start = next(starts)
            is_seen = np.arange(len(batch.valid)) < count - start
            method = dataclasses.replace(self.method, once=functools.partial(self._once, start))
            return method.predict(state, batch._replace(valid=batch.valid & is_seen), task)

        # With images of later tasks as the last batch's padding, each batch holds the same images
        # at every stage.
        padded = min(math.ceil(count / size) * size, len(self.stream.test))
        for indices, scores in self.reader.each(score, np.arange(padded)):
            real = np.flatnonzero(indices < count)
            of_real = jax.tree.map(functools.partial(np.take, indices=real, axis=0), scores)
            yield self.stream.test.labels[indices[real]], of_real

    def _verdicts(
        self, scored: Scored, seen: Sequence[Task], count: int
    ) -> tuple[list[_Verdicts], list[Any]]:
        """Returns the classifier's, then any nearest mean's; and each batch's `Scores.choices`."""
        stride = 1 + count // _CALIBRATING_IMAGES
        batches = []
        choices = []
        for labels, scores in scored:
            ways = (way for way in (scores.classifier, scores.nearest_mean) if way is not None)
            batches.append([self._of_batch(labels, way, seen, stride) for way in ways])
            choices += [] if scores.choices is None else [scores.choices]
        if not batches:
            nothing = np.zeros((0, seen[-1].stop))
            return [self._of_batch(np.zeros(0, int), nothing, seen, stride)], []
        return jax.tree.map(lambda *parts: np.concatenate(parts), *batches), choices

    def _of_batch(
        self, labels: np.ndarray, scores: Any, seen: Sequence[Task], stride: int
    ) -> _Verdicts:
        known = labels if self.task_is_known else None
        by_class = class_scores(scores, seen, self.stream.classes, known)
        sample = np.arange(0, len(labels), stride)
        return _Verdicts(labels, best_classes(by_class), labels[sample], by_class[sample])

    def _stage(self, verdicts: _Verdicts, seen: Sequence[Task]) -> Stage:
        stream = self.stream
        stage = score_later_stage(verdicts.best, verdicts.labels, seen, stream)
        if len(stream.untested):  # It would fit only the classes that have test images.
            return stage
        calibration = calibrated(verdicts.sampled_scores, stream.classes[verdicts.sampled_labels])
        return stage.model_copy(update={"calibration": calibration})

    def _with_next_domain(
        self, stages: list[Stage], state: Any, seen: Sequence[Task]
    ) -> list[Stage]:
        test = self.stream.test
        upcoming = self.stream.tasks[len(seen)]
        images = test.between(upcoming.start, upcoming.stop)
        if not len(images):
            return stages
        batches = self.reader.each(lambda b: self.method.predict(state, b, seen[-1]), images)
        scored = ((test.labels[indices], scores) for indices, scores in batches)
        measured = []
        for stage, way in zip(stages, self._verdicts(scored, seen, len(images))[0], strict=False):
            accuracy = percent(way.best[:, 0] == self.stream.classes[way.labels])
            measured.append(stage.model_copy(update={"next_task": accuracy}))
        return measured

    def _once(self, start: int, name: Hashable, compute: Callable[[], Any]) -> Any:
        if (start, name) in self._kept:
            return self._kept[start, name]
        output = self.reader.feed.devices.gather(compute())
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(output))
        if size <= self.room:
            self._kept[start, name] = output
            self.room -= size
        return output
