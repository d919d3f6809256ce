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
from cflat_jax.data.inputs import Vectors
from cflat_jax.data.stream import Task, TaskStream
from cflat_jax.experiment.calibration import HeldOut, calibrated, lengths_of
from cflat_jax.experiment.metrics import best_classes, class_scores, percent, score_later_stage
from cflat_jax.methods.core.abilities import CrossValidates, its
from cflat_jax.methods.core.bank import WithBank, bank_of
from cflat_jax.methods.core.base import Method, Scores
from cflat_jax.models.identity import Identity
from cflat_jax.storage.results import Stage
from cflat_jax.training.features import Features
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
    own_scores: np.ndarray
    """Each image's score for its true class."""
    sampled_labels: np.ndarray
    sampled_scores: np.ndarray


@dataclasses.dataclass
class Scorer:
    method: Method
    stream: TaskStream
    reader: Reader
    features: Features
    task_is_known: bool
    room: int
    """Bytes of the host's memory that are left for frozen networks' outputs."""
    _kept: dict[tuple[int, Hashable], Any] = dataclasses.field(default_factory=dict)

    def __call__(self, state: object, task: Task) -> tuple[Stage, Stage | None]:
        """Returns the classifier's accuracy, and the nearest mean's."""
        stream = self.stream
        seen = stream.tasks[: task.number + 1]
        scored: Scored
        if stream.is_cross_validated:
            count = len(stream.train) + sum(stream.earlier_counts.values())
            scored = its(self.method, CrossValidates).cross_validated(state)
        else:
            count = len(stream.test.between(0, task.stop))
            scored = self._by_features(state, np.arange(count)) or self._tested(state, task, count)
        ways, choices = self._verdicts(scored, seen, count)
        stages = [self._stage(verdicts, seen, state) for verdicts in ways]

        if task == stream.tasks[-1] and choices:
            use = [percent(column) for column in np.concatenate(choices).T]
            stages[0] = stages[0].model_copy(update={"prompt_use": use})
        # New classes, unlike new domains, have no outputs before they are learned.
        if task != stream.tasks[-1] and stream.domains:
            stages = self._with_next_domain(stages, state, seen)
        return stages[0], stages[1] if len(stages) > 1 else None

    def _by_features(self, state: object, indices: np.ndarray) -> Scored | None:
        """Scores test images by their features, if those are all that the method looks at."""
        method = self.method
        if not isinstance(method, WithBank) or type(method).predict is not WithBank.predict:
            return None
        network = functools.partial(method.represent, state)
        self.features.of(self.reader, network, self._whole_batches(indices.max(initial=-1) + 1))
        rows = self.features.of(self.reader, network, indices)
        size = self.reader.batch_size

        def scored(start: int) -> tuple[np.ndarray, Scores]:
            labels = self.stream.test.labels[indices[start : start + size]]
            # Every batch has the same shape, so that one program serves all.
            batch = np.resize(rows[start : start + size], (size, len(rows[0])))
            scores = self.reader.feed.devices.gather(method.scores(state, batch))
            return labels, jax.tree.map(lambda way: way[: len(labels)], scores)

        return map(scored, range(0, len(indices), size))

    def _tested(self, state: object, task: Task, count: int) -> Iterator[tuple[np.ndarray, Scores]]:
        """Scores the first `count` test images, since the split is sorted by label."""
        size = self.reader.batch_size
        starts = itertools.count(0, size)

        def score(batch: Batch) -> Scores:
            start = next(starts)
            is_seen = np.arange(len(batch.valid)) < count - start
            method = dataclasses.replace(self.method, once=functools.partial(self._once, start))
            return method.predict(state, batch._replace(valid=batch.valid & is_seen), task)

        for indices, scores in self.reader.each(score, self._whole_batches(count)):
            real = np.flatnonzero(indices < count)
            of_real = jax.tree.map(functools.partial(np.take, indices=real, axis=0), scores)
            yield self.stream.test.labels[indices[real]], of_real

    def _whole_batches(self, count: int) -> np.ndarray:
        """Returns the first test images, with those of later tasks as the last batch's padding.

        So each batch holds the same images at every stage, and no pass is spent on mere padding.
        """
        size = self.reader.batch_size
        return np.arange(min(math.ceil(count / size) * size, len(self.stream.test)))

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
        # The next domain may bring a class that has no column yet.
        truth = np.minimum(self.stream.classes[labels], by_class.shape[1] - 1)
        own = by_class[np.arange(len(labels)), truth]
        return _Verdicts(labels, best_classes(by_class), own, labels[sample], by_class[sample])

    def _stage(self, verdicts: _Verdicts, seen: Sequence[Task], state: object) -> Stage:
        stream = self.stream
        stage = score_later_stage(verdicts.best, verdicts.labels, seen, stream)
        if len(stream.untested):  # It would fit only the classes that have test images.
            return stage
        # A saved model has a column for each class, in the order in which the labels name them.
        living = stream.classes[: seen[-1].stop]
        columns = np.array([*dict.fromkeys(living[living >= 0].tolist())])
        column_of = (living[:, None] == columns).argmax(1)
        held = HeldOut(
            truth=column_of[verdicts.labels],
            own_scores=verdicts.own_scores,
            sampled_truth=column_of[verdicts.sampled_labels],
            sampled_scores=verdicts.sampled_scores[:, columns],
        )
        return stage.model_copy(update={"calibration": calibrated(held, self._lengths(state))})

    def _lengths(self, state: object) -> np.ndarray | None:
        """Returns those of the examples at hand, if they are vectors."""
        if not isinstance(self.reader.feed.pipeline, Vectors):
            return None
        splits = self.stream.train, self.stream.test
        rows = [split.image(index) for split in splits for index in range(len(split))]
        if isinstance(self.method, WithBank) and isinstance(self.method.backbone, Identity):
            rows += list(bank_of(state).features)
        return lengths_of(np.array(rows)) if rows else None

    def _with_next_domain(
        self, stages: list[Stage], state: object, seen: Sequence[Task]
    ) -> list[Stage]:
        test = self.stream.test
        upcoming = self.stream.tasks[len(seen)]
        images = test.between(upcoming.start, upcoming.stop)
        if not len(images):
            return stages
        batches = self.reader.each(lambda b: self.method.predict(state, b, seen[-1]), images)
        scored = self._by_features(state, images) or ((test.labels[i], s) for i, s in batches)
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
