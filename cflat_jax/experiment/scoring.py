"""Tests a method after each task, without running a frozen network on an image twice."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from cflat_jax.data.batches import Batch
from cflat_jax.data.stream import Task, TaskStream
from cflat_jax.experiment.metrics import best_classes, percent, score_later_stage
from cflat_jax.methods.core.base import Method, Scores
from cflat_jax.storage.results import Stage
from cflat_jax.training.inference import Reader


class _Predictions(NamedTuple):
    """Each field has a row for each image."""

    classifier: np.ndarray
    """The best classes, in order."""
    nearest_mean: np.ndarray | None = None
    choices: np.ndarray | None = None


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
        labels = stream.test.labels[stream.test.between(0, task.stop)]
        found = self._of_seen_classes(state, seen, len(labels))
        ways = [best for best in (found.classifier, found.nearest_mean) if best is not None]
        stages = [score_later_stage(best, labels, seen, stream) for best in ways]

        if task == stream.tasks[-1] and found.choices is not None:
            use = [percent(column) for column in found.choices.T]
            stages[0] = stages[0].model_copy(update={"prompt_use": use})
        # New classes, unlike new domains, have no outputs before they are learned.
        if task != stream.tasks[-1] and stream.domains:
            stages = self._with_next_domain(stages, state, seen)
        return stages[0], stages[1] if len(stages) > 1 else None

    def _of_seen_classes(self, state: Any, seen: Sequence[Task], count: int) -> _Predictions:
        """Predicts the first `count` test images, since the split is sorted by label."""
        size = self.reader.batch_size
        starts = itertools.count(0, size)

        def score(batch: Batch) -> Scores:
            start = next(starts)
            is_seen = np.arange(len(batch.valid)) < count - start
            method = dataclasses.replace(self.method, once=functools.partial(self._once, start))
            return method.predict(state, batch._replace(valid=batch.valid & is_seen), seen[-1])

        # With images of later tasks as the last batch's padding, each batch holds the same images
        # at every stage.
        padded = min(math.ceil(count / size) * size, len(self.stream.test))
        found = self._predictions(score, np.arange(padded), seen)
        return jax.tree.map(lambda rows: rows[:count], found)

    def _with_next_domain(
        self, stages: list[Stage], state: Any, seen: Sequence[Task]
    ) -> list[Stage]:
        test = self.stream.test
        upcoming = self.stream.tasks[len(seen)]
        images = test.between(upcoming.start, upcoming.stop)
        truth = self.stream.classes[test.labels[images]]
        found = self._predictions(lambda b: self.method.predict(state, b, seen[-1]), images, seen)
        measured = []
        for stage, best in zip(stages, found, strict=False):
            accuracy = math.nan if best is None else percent(best[:, 0] == truth)
            measured.append(stage.model_copy(update={"next_task": accuracy}))
        return measured

    def _predictions(
        self, score: Callable[[Batch], Scores], images: np.ndarray, seen: Sequence[Task]
    ) -> _Predictions:
        batches = [
            _Predictions(
                self._best(scores.classifier, indices, seen),
                self._best(scores.nearest_mean, indices, seen),
                scores.choices,
            )
            for indices, scores in self.reader.each(score, images)
        ]
        if not batches:
            return _Predictions(np.zeros((0, 1), int))
        return jax.tree.map(lambda *parts: np.concatenate(parts), *batches)

    def _best(self, scores: np.ndarray | None, indices: np.ndarray, seen: Sequence[Task]) -> Any:
        if scores is None:
            return None
        known = None
        if self.task_is_known:  # Padding from later tasks is cut off afterwards.
            known = np.minimum(self.stream.test.labels[indices], seen[-1].stop - 1)
        return best_classes(scores, seen, self.stream.classes, known)

    def _once(self, start: int, name: Hashable, compute: Callable[[], Any]) -> Any:
        if (start, name) in self._kept:
            return self._kept[start, name]
        output = self.reader.feed.devices.gather(compute())
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(output))
        if size <= self.room:
            self._kept[start, name] = output
            self.room -= size
        return output
